"""The same work as a user of `transformers` would write it."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.interfaces.inputs import GENERATOR, LABELS, MODEL, QUESTION, Inputs

Work = Callable[[Inputs], Any]
torch.set_grad_enabled(False)


def _processor(model: str) -> Any:
    # Torchvision's resize, the default where it is installed, gives slightly different pixels.
    return transformers.AutoProcessor.from_pretrained(model, backend="pil")


def _images(given: Inputs) -> list[Image.Image]:
    return [Image.open(photo).convert("RGB") for photo in given.photos]


def classify() -> Work:
    pipeline = transformers.pipeline("zero-shot-image-classification", model=MODEL)
    options = {"candidate_labels": LABELS, "hypothesis_template": "a photo of a {}.", "batch_size": 16}
    return lambda given: [own[0]["score"] for own in pipeline(given.photos, **options)]


def rescore() -> Work:
    pipeline = transformers.pipeline("zero-shot-image-classification", model=MODEL)
    return lambda given: [
        own["score"] for own in pipeline(given.photos[0], candidate_labels=given.captions, hypothesis_template="{}")
    ]


def embed() -> Work:
    model = transformers.SiglipVisionModel.from_pretrained(MODEL)
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL, backend="pil")

    def work(given: Inputs) -> Any:
        vectors = torch.nn.functional.normalize(model(**processor(_images(given), return_tensors="pt")).pooler_output)
        np.save(given.beside("-embedded.npy"), vectors.numpy())
        return [len(vectors)]

    return work


def search() -> Work:
    model, tokenizer = (
        transformers.SiglipTextModel.from_pretrained(MODEL),
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    vectors = functools.cache(lambda given: np.load(given.beside(".npy"), mmap_mode="r"))

    def work(given: Inputs) -> Any:
        query = model(**tokenizer(given.captions[:1], padding="max_length", return_tensors="pt")).pooler_output
        cosines = vectors(given) @ torch.nn.functional.normalize(query)[0].numpy()
        return torch.from_numpy(cosines).topk(10).values

    return work


def _logits() -> Callable[[Inputs], torch.Tensor]:
    model, processor = transformers.AutoModel.from_pretrained(MODEL), _processor(MODEL)
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    return lambda given: model(**processor(images=_images(given), text=given.captions, **options)).logits_per_text


def eval() -> Work:
    logits = _logits()
    return lambda given: [np.mean(logits(given).argmax(1).numpy() == np.arange(len(given.photos)))]


def score() -> Work:
    logits = _logits()
    return lambda given: [len(logits(given).diag().sigmoid())]


def generate() -> Work:
    model = transformers.AutoModelForImageTextToText.from_pretrained(GENERATOR, dtype=torch.float32)
    processor, content = _processor(GENERATOR), [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def work(given: Inputs) -> Any:
        inputs = processor(text=text, images=_images(given)[:1], do_image_splitting=False, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=given.tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]

    return work


def export() -> Work:
    parts = transformers.AutoModel.from_pretrained(MODEL), _processor(MODEL)

    def work(given: Inputs) -> Any:
        folder = Path(tempfile.mkdtemp(dir=given.folder.parent))
        for part in parts:
            part.save_pretrained(folder)
        with (folder / "model.safetensors").open() as file:
            os.fsync(file.fileno())  # Ours waits for the disk too.
        return [True]

    return work
