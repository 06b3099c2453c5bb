"""Times generation and tuning beside `transformers` on a CPU, in turns, after checking that both compute the same.

python -m benchmarks.vlm_speed [CASE ...] [--rounds 3]

The models have the released widths and random weights. They have fewer layers, and PaliGemma a smaller vocabulary, so
that the whole takes minutes. Each time runs from PIL images and text; loading and compiling are left out.
"""

import argparse
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers

import siglip_jax
from benchmarks.contestants.inputs import photos
from benchmarks.measuring import print_table
from siglip_jax.allocator import reuse_freed_memory
from siglip_jax.config.loading import resolve, with_code
from siglip_jax.data.sources.python_rows import PythonRows
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.sharding import row_sharding
from siglip_jax.tasks.registry import make_task
from siglip_jax.tasks.run import local_hardware
from siglip_jax.training.hooks import Hooks
from siglip_jax.training.step import Trainer

SMOLVLM2, NEW_TOKENS, RANK = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 32, 8
TURNS = ["What is in this picture?", "A dog that is running along a beach.", "What colour is it?", "It is brown."]
GEMMAS = {
    1: {"model_type": "gemma", "hidden_size": 2048, "intermediate_size": 16_384, "num_key_value_heads": 1},
    2: {"model_type": "gemma2", "hidden_size": 2304},
}
# Ours and theirs. Each gives numbers that must agree.
Pair = tuple[Callable[[], Any], Callable[[], Any]]
_folder = tempfile.TemporaryDirectory()


def _saved(model: Any, processor: Any) -> tuple[str, Any, Any]:
    folder = tempfile.mkdtemp(dir=_folder.name)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, model.eval(), processor


@functools.cache
def smolvlm() -> tuple[str, Any, Any]:
    """A sixth of the layers: 2 in the tower, and 5 in the decoder."""
    config = transformers.AutoConfig.from_pretrained(SMOLVLM2)
    config.vision_config.num_hidden_layers, config.text_config.num_hidden_layers = 2, 5
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM2, padding_side="left")
    # SmolVLM2's own processor needs torchvision, for video. For pictures it does what this one does.
    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(SMOLVLM2, do_image_splitting=False)
    processor = transformers.Idefics3Processor(pixels, tokenizer, 64, tokenizer.chat_template)
    model = transformers.SmolVLMForConditionalGeneration(config).float()
    model.generation_config = transformers.GenerationConfig.from_pretrained(SMOLVLM2)
    return _saved(model, processor)


def messages(photo: Any, turns: int) -> list[dict[str, Any]]:
    said = [
        {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": TURNS[n]}]} for n in range(turns)
    ]
    said[0]["content"].insert(0, {"type": "image", "image": photo})
    return said


def tokenized(processor: Any, conversations: list[Any], *, ask: bool) -> Any:
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    return processor.apply_chat_template(conversations, add_generation_prompt=ask, **options)


def generation(folder: str, model: Any, inputs: Callable[[], Any], images: list[Any], prompts: list[Any]) -> Pair:
    loaded = siglip_jax.load(folder)

    def theirs() -> Any:
        given = inputs()
        given.pop("labels", None)
        written = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True)
        return written[:, -NEW_TOKENS:].tolist()

    return lambda: [own.ids for (own,) in loaded.generate_batch(images, prompts, max_new_tokens=NEW_TOKENS)], theirs


def answering(count: int, turns: int) -> Pair:
    (folder, model, processor), images = smolvlm(), photos(count)
    asked = [messages(photo, turns) for photo in images]
    return generation(folder, model, lambda: tokenized(processor, asked, ask=True), images, asked)


def paligemma(version: int) -> Pair:
    """2 of the tower's 27 layers, and 1 of Gemma's 18 or 2 of Gemma 2's 26. It borrows SmolVLM2's tokenizer."""
    pixels = transformers.SiglipImageProcessorPil(size={"height": 224, "width": 224})
    pixels.image_seq_length = 256
    processor = transformers.PaliGemmaProcessor(pixels, transformers.AutoTokenizer.from_pretrained(SMOLVLM2))
    tower = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 14}
    text = {"num_hidden_layers": version, "num_attention_heads": 8, "vocab_size": len(processor.tokenizer)}
    config = transformers.PaliGemmaConfig(
        vision_config=tower | {"num_hidden_layers": 2, "num_attention_heads": 16, "vision_use_head": False},
        text_config=GEMMAS[version] | text,
        image_token_index=processor.image_token_id,
        projection_dim=GEMMAS[version]["hidden_size"],
    )
    folder, model, _ = _saved(transformers.PaliGemmaForConditionalGeneration(config), processor)
    images = photos(1)
    inputs = functools.partial(processor, images=images, text="<image>caption en", return_tensors="pt")
    return generation(folder, model, inputs, images, ["caption en"])


class Adapted(torch.nn.Module):
    """LoRA, with no more than its two products."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.layer, self.down = layer, torch.nn.Linear(layer.in_features, RANK, bias=False)
        self.up = torch.nn.Linear(RANK, layer.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + self.up(self.down(x))


def our_step(folder: str, rows: list[dict[str, Any]], rank: int | None) -> Callable[[], Any]:
    # Less than an epoch, so that the tower runs in every step, as theirs does.
    changes = {"init_from": folder, "data.holdout": 0, "epochs": 0.5, "batch_size": len(rows), "lora.rank": rank}
    config = with_code(resolve("finetune_vlm", changes))
    data = TrainingSet(config.data, source=PythonRows(rows))
    task = make_task(config, data)
    trainer = Trainer(config, task, Hooks(), 10, local_hardware())
    (state, fixed), maker = trainer.start(task.initial_params(trainer.mesh)), task.examples(data, None, None)

    def step() -> Any:
        nonlocal state
        batch = jax.device_put(maker(range(len(rows))).arrays, row_sharding(trainer.mesh))
        state, metrics = trainer.step(state, fixed, batch, np.zeros((1, 3), np.int32), np.float32(2e-5), np.int32(1))
        return jax.block_until_ready((state, metrics))[1]["loss"]

    return step


def tuning(rank: int | None) -> Pair:
    (folder, model, processor), images = smolvlm(), photos(4)
    conversations, model = [messages(photo, 4) for photo in images], copy.deepcopy(model).train()
    model.requires_grad_(not rank).model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(True)
    for parent in list(model.model.text_model.layers.modules()) if rank else ():
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, Adapted(child))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-5, (0.9, 0.95), weight_decay=0, fused=True)
    # All rows have the same text. An answer ends with its stop token, before the newline.
    ends = [tokenized(processor, [conversations[0][:n]], ask=n % 2 == 1)["input_ids"].shape[1] for n in (1, 2, 3, 4)]
    answers = torch.tensor([*range(ends[0], ends[1] - 1), *range(ends[2], ends[3] - 1)])

    def theirs() -> Any:
        inputs = tokenized(processor, conversations, ask=False)
        logits = model(**inputs, logits_to_keep=answers - 1, use_cache=False).logits
        (
            loss := torch.nn.functional.cross_entropy(logits.flatten(0, 1), inputs["input_ids"][:, answers].ravel())
        ).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    rows = [{"image": photo, "messages": own} for photo, own in zip(images, conversations, strict=True)]
    return our_step(folder, rows, rank), theirs


CASES: dict[str, tuple[str, Callable[[], Pair]]] = {
    "turns": ("SmolVLM2 answers a second question", functools.partial(answering, 1, 3)),
    "batch": ("SmolVLM2 captions 8 images", functools.partial(answering, 8, 1)),
    "whole": ("A step on 4 conversations, whole decoder", functools.partial(tuning, None)),
    "lora": ("A step on 4 conversations, LoRA", functools.partial(tuning, RANK)),
    "paligemma": ("PaliGemma captions an image", functools.partial(paligemma, 1)),
    "paligemma2": ("PaliGemma 2 captions an image", functools.partial(paligemma, 2)),
}


def timed(pair: Pair, rounds: int) -> list[float]:
    """The median seconds of each. The first call compiles, and is only compared."""
    np.testing.assert_allclose(*(work() for work in pair), rtol=1e-5)
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for work, own in zip(pair, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    reuse_freed_memory()  # As the command line does. It holds for both libraries.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def row(case: str) -> list[str]:
        torch.manual_seed(0)
        title, make = CASES[case]
        ours, theirs = timed(make(), args.rounds)
        return [title, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"]

    print_table(["", "siglip-jax, s", "transformers, s", "speed-up"], map(row, args.cases or CASES))


if __name__ == "__main__":
    main()
