"""Zero-shot classification, and the choice among captions."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.special

from siglip_jax import files
from siglip_jax.data.images import ImageLike
from siglip_jax.data.labels import checked_templates, fill_templates
from siglip_jax.errors import UserError
from siglip_jax.inference.generate import generate
from siglip_jax.inference.loading import AnyModel, as_model
from siglip_jax.inference.model import Embeddings, Model, unit_vectors

# Varied candidates, short enough for a text tower to read whole.
RESCORING: dict[str, Any] = {"samples": 8, "temperature": 0.8, "max_new_tokens": 40}


@dataclasses.dataclass(frozen=True)
class Match:
    """How well one label or caption fits an image."""

    text: str
    logit: float
    # That it fits, judged alone. A model trained with InfoNCE has no such probability.
    sigmoid: float | None
    # That it is the one, given that one of the candidates is.
    softmax: float


def encode_classes(model: Model, names: Sequence[str], templates: Sequence[str]) -> Embeddings:
    """The mean of each class's unit-length prompts, made unit length again."""
    prompts = [prompt for name in names for prompt in fill_templates(name, templates)]
    means = model.encode_texts(prompts).reshape(len(names), len(templates), -1).mean(axis=1)
    return unit_vectors(means)


def _ranked(model: Model, images: Embeddings, texts: Sequence[str], embeddings: Embeddings) -> list[list[Match]]:
    logits = model.scale * (images @ embeddings.T).astype(np.float64) + model.bias
    alone, among = scipy.special.expit(logits), scipy.special.softmax(logits, axis=1)
    has_bias = model.description.architecture.has_bias
    return [
        [
            Match(texts[j], float(row[j]), float(alone[i, j]) if has_bias else None, float(among[i, j]))
            for j in np.argsort(-row, kind="stable")
        ]
        for i, row in enumerate(logits)
    ]


def _candidates(texts: Iterable[str], what: str) -> list[str]:
    if isinstance(texts, str):
        raise UserError(f"Give the {what} as a list, not as one string.")
    # A repeated candidate would split its softmax share.
    if not (distinct := list(dict.fromkeys(filter(None, (str(text).strip() for text in texts))))):
        raise UserError(f"There are no {what} to choose from.")
    return distinct


def classify(
    model: Model | files.PathLike,
    images: Iterable[ImageLike] | ImageLike,
    labels: Iterable[str],
    *,
    templates: Iterable[str] = (),
) -> list[list[Match]]:
    """For each image, the labels from the best to the worst."""
    labels, templates = _candidates(labels, "labels"), checked_templates(templates)
    model = as_model(model)
    return _ranked(model, model.encode_images(images), labels, encode_classes(model, labels, templates))


def rescore(
    model: Model | files.PathLike,
    image: ImageLike,
    captions: Iterable[str] = (),
    *,
    generator: AnyModel | None = None,
    prompt: str | None = None,
    crops: bool | None = None,
    **sampling: Any,
) -> list[Match]:
    """The candidate captions of one image, from the best to the worst. They are read as written, with no template.

    A `generator`, a vision-language model, adds its samples to them. The keywords after it are those of `generate`.
    """
    if generator is None and (prompt is not None or crops is not None or sampling):
        raise UserError("A prompt and the sampling options go with --generator VLM.")
    captions = _candidates(captions, "captions") if captions or generator is None else []
    model = as_model(model)
    if generator is not None:
        answers = generate(generator, [image], prompt, crops=crops, **RESCORING | sampling)
        written = (answer.text if answer.finished else _whole_sentences(answer.text) for answer in answers)
        captions = _candidates([*captions, *written], "captions")
    return _ranked(model, model.encode_images([image]), captions, model.encode_texts(captions))[0]


def _whole_sentences(text: str) -> str:
    """Of a text that the token limit has cut, if it has any."""
    match = re.match(r".*[.!?](?=\s|$)", text, re.DOTALL)
    return match[0] if match else text
