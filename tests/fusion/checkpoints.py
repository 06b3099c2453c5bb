"""Small BLIP, ViLT and VisualBERT models with random weights, saved by `transformers`."""

import numpy as np
from PIL import Image

WORDS = "a the red green blue yellow dot left right top photo of what is it cat dog ? , . ##s ##ing".split()  # noqa: SIM905
VOCABULARY = {
    token: number for number, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "[DEC]"])
}
TEXTS = ["A red dot, LEFT.", "what is it?", "", "Café cats 猫", "the photo of a dog " * 4, "dog " * 100, "blue"]
PICTURES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)).resize(size, Image.BICUBIC)
    for seed, size in enumerate([(301, 200), (97, 260), (64, 64)])
]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 40, "pad_token_id": 0}
LABELS = {"id2label": dict(enumerate(["yes", "no", "red", "two", "a cat"]))}


def _tokenizer():
    import transformers

    return transformers.BertTokenizer(VOCABULARY, model_max_length=TEXT["max_position_embeddings"])


def _saved(folder, name, config, processor):
    """Every weight is random, norms and biases too, and large enough for each to show in the outputs."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, name)(config).eval().requires_grad_(False)
    for own, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and own.endswith("weight")
        # Small biases and large embeddings, or a caption would be one token over and over.
        deviation = 0.03 if own.endswith("bias") else 0.1 if "output.dense" in own else 0.25
        weight.copy_(is_gain + deviation * torch.randn_like(weight))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def blip(folder, name, **changes):
    import transformers

    text = TEXT | {"bos_token_id": VOCABULARY["[DEC]"], "sep_token_id": VOCABULARY["[SEP]"]} | changes
    vision = SIZES | {"hidden_size": 24, "image_size": 32, "patch_size": 8}
    config = transformers.BlipConfig(text_config=text, vision_config=vision, image_text_hidden_size=16, **changes)
    images = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    return _saved(folder, name, config, transformers.BlipProcessor(images, _tokenizer()))


def vilt(folder, name):
    import transformers

    config = transformers.ViltConfig(**TEXT, **LABELS, image_size=32, patch_size=8)
    images = transformers.ViltImageProcessorPil(size={"shortest_edge": 48}, size_divisor=8)
    return _saved(folder, name, config, transformers.ViltProcessor(images, _tokenizer()))


def visual_bert(folder, name):
    import transformers

    return _saved(folder, name, transformers.VisualBertConfig(**TEXT, **LABELS, visual_embedding_dim=10), _tokenizer())
