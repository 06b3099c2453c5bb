"""Times BLIP, ViLT and VisualBERT beside `transformers`, at the released sizes and with random weights.

    python -m benchmarks.fusion_speed [--rounds 3] [--only blip_retrieval]

Both start from PIL pictures and strings, in float32, and take turns in one process. The first call of each, which for
us compiles, is timed apart. Where `transformers` would encode a picture again for each text, it is also timed with the
picture encoded once by hand.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import siglip_jax
from benchmarks.measuring import print_table

WORDS = "a brown dog runs through the deep snow with red ball in its mouth".split()  # noqa: SIM905
TEXTS = [" ".join(WORDS[start:] + WORDS[: start // 2]) for start in range(8)]
PICTURES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)).resize((640, 480))
    for seed in range(4)
]
NEW_TOKENS = 20
TENSORS = {"padding": True, "return_tensors": "pt"}
# What is timed, our way of doing it, and theirs. Both give the same array.
Case = tuple[str, Callable[[], Any], Callable[[], Any]]


def tokenizer() -> Any:
    names = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({name: number for number, name in enumerate(names)})


def both(name: str, config: Any, processor: Any) -> tuple[Any, Any]:
    theirs = getattr(transformers, name)(config).eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        processor.save_pretrained(folder)
        return siglip_jax.load(folder), theirs


def blip(name: str) -> tuple[Any, Any, Any]:
    config = transformers.BlipConfig(text_config={"num_attention_heads": 12}, vision_config={"initializer_range": 0.02})
    processor = transformers.BlipProcessor(transformers.BlipImageProcessor(), tokenizer())
    return *both(name, config, processor), processor


def blip_retrieval() -> Iterator[Case]:
    ours, theirs, processor = blip("BlipForImageTextRetrieval")

    def embed_texts() -> Any:
        hidden = theirs.text_encoder(**processor(text=TEXTS, **TENSORS)).last_hidden_state
        return torch.nn.functional.normalize(theirs.text_proj(hidden[:, 0]))

    def match_by_hand() -> Any:
        tokens = theirs.vision_model(**processor(images=PICTURES[0], return_tensors="pt")).last_hidden_state
        inputs = processor(text=TEXTS, **TENSORS)
        hidden = theirs.text_encoder(**inputs, encoder_hidden_states=tokens.expand(len(TEXTS), -1, -1))
        return theirs.itm_head(hidden.last_hidden_state[:, 0]).softmax(1)[:, 1]

    yield "BLIP: embed 8 texts", lambda: ours.encode_texts(TEXTS), embed_texts
    yield (
        "BLIP: match 1 picture, 1 text",
        lambda: ours.match(PICTURES[0], TEXTS[0]),
        lambda: theirs(**processor(images=PICTURES[0], text=TEXTS[0], **TENSORS)).itm_score.softmax(1)[:, 1],
    )
    yield "BLIP: match 1 picture, 8 texts", lambda: ours.match(PICTURES[0], TEXTS), match_by_hand


def blip_captioning() -> Iterator[Case]:
    ours, theirs, processor = blip("BlipForConditionalGeneration")
    for pictures in (PICTURES[:1], PICTURES[:2]):
        yield (
            f"BLIP: caption {len(pictures)}, {NEW_TOKENS} tokens each",
            lambda own=pictures: [a.ids for (a,) in ours.generate_batch(own, max_new_tokens=NEW_TOKENS)],
            lambda own=pictures: theirs.generate(
                **processor(images=own, return_tensors="pt"), max_new_tokens=NEW_TOKENS
            )[:, 1:],
        )


def vilt() -> Iterator[Case]:
    processor = transformers.ViltProcessor(transformers.ViltImageProcessor(), tokenizer())
    ours, theirs = both("ViltForImageAndTextRetrieval", transformers.ViltConfig(), processor)
    for images, texts in ((1, 1), (4, 1), (1, 4)):
        pairs = {"images": PICTURES[:images] * texts, "text": TEXTS[:texts] * images}
        yield (
            f"ViLT: match {images} x {texts}",
            lambda images=images, texts=texts: ours.match(PICTURES[:images], TEXTS[:texts]),
            lambda pairs=pairs: theirs(**processor(**pairs, **TENSORS)).logits.sigmoid(),
        )


def visual_bert() -> Iterator[Case]:
    config, words = transformers.VisualBertConfig(visual_embedding_dim=2048, num_labels=3129), tokenizer()
    ours, theirs = both("VisualBertForQuestionAnswering", config, words)
    features = np.random.default_rng(0).random((8, 36, 2048), np.float32)
    for count in (1, 8):
        yield (
            f"VisualBERT: answer {count}, 36 regions each",
            lambda n=count: [best.logit for (best,) in ours.answer(features[:n], TEXTS[:n], top=1)],
            lambda n=count: theirs(**words(TEXTS[:n], **TENSORS), visual_embeds=torch.tensor(features[:n])).logits.amax(
                1
            ),
        )


def timed(work: Callable[[], Any]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    result = np.asarray(work()).ravel()
    return time.perf_counter() - start, result


def rows(cases: Iterator[Case], rounds: int) -> Iterator[list[str]]:
    for name, *sides in cases:
        (first, ours), (_, theirs) = map(timed, sides)
        times = zip(*([timed(side)[0] for side in sides] for _ in range(rounds)), strict=True)
        we, they = map(statistics.median, times)
        yield [
            name,
            f"{we:.3f}",
            f"{they:.3f}",
            f"{they / we:.2f}",
            f"{first:.1f}",
            f"{np.abs(ours - theirs).max():.0e}",
        ]


def main() -> None:
    families = {family.__name__: family for family in (blip_retrieval, blip_captioning, vilt, visual_bert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=families, action="append")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    def all_rows() -> Iterator[list[str]]:
        for name in args.only or families:
            with torch.inference_mode():
                yield from rows(families[name](), args.rounds)
            gc.collect()

    header = "work", "ours (s)", "transformers (s)", "speed-up", "our first call (s)", "largest difference"
    print_table(header, all_rows())


if __name__ == "__main__":
    main()
