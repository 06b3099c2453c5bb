"""Zero-shot classification, and the choice among captions."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from siglip_jax.data.images import ImageLike
from siglip_jax.data.labels import check_cleaned, checked_templates, cleaned, fill_templates, first_clash
from siglip_jax.data.records import short_hash
from siglip_jax.data.sampling import chunks
from siglip_jax.errors import UserError
from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings, check_finite
from siglip_jax.inference.fusion import count_reranked, sigmoid
from siglip_jax.inference.generate import generate
from siglip_jax.inference.loading import as_dual_encoder, as_reranker, check_can_rerank, opened
from siglip_jax.inference.model import unit_vectors
from siglip_jax.storage.models import ModelLike, check_family

# Varied candidates, short enough for a text tower to read whole.
RESCORING: dict[str, Any] = {"samples": 8, "temperature": 0.8, "max_new_tokens": 40}
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Match:
    """How well one label or caption fits an image."""

    text: str
    logit: float
    # That it fits, judged alone. A model trained with InfoNCE has no such probability.
    sigmoid: float | None
    # That it is the one, given that one of the candidates is.
    softmax: float
    # That it fits, if a fusion model has reranked it.
    probability: float | None = None


def encode_classes(model: DualEncoderModel, names: Sequence[str], templates: Sequence[str]) -> Embeddings:
    """The mean of each class's unit-length prompts, made unit length again."""
    means, forms, spellings = [], list[bytes](), list[str]()
    for chunk in chunks(names, max(4096 // len(templates), 1)):
        prompts = [prompt for name in chunk for prompt in fill_templates(name, templates)]
        means.append(unit_vectors(model.encode_texts(prompts).reshape(len(chunk), len(templates), -1).mean(axis=1)))
        assert model.tokenizer
        forms += map(short_hash, model.tokenizer(prompts).reshape(len(chunk), -1))
        spellings += map(cleaned, chunk)
    if clash := first_clash(spellings, forms):
        log.warning(
            "The labels %r and %r tie: this model's tokenizer makes one text of their prompts, by dropping characters "
            "that it does not know or by cutting them short. A shorter template may help.",
            *clash,
        )
    return np.concatenate(means)


def _ranked(
    model: DualEncoderModel, images: Embeddings, texts: Sequence[str], embeddings: Embeddings, top: int | None = None
) -> list[list[Match]]:
    images, embeddings = check_finite(images), check_finite(embeddings)
    scale, bias, has_bias = model.scale, model.bias, model.description.architecture.has_bias

    def matches(cosines: np.ndarray) -> list[Match]:
        logits = scale * cosines.astype(np.float64) + bias
        alone, among = sigmoid(logits), np.exp(logits - np.logaddexp.reduce(logits))
        return [
            Match(texts[j], float(logits[j]), float(alone[j]) if has_bias else None, float(among[j]))
            for j in np.argsort(-logits, kind="stable")[:top]
        ]

    return [matches(row) for start in range(0, len(images), 64) for row in images[start : start + 64] @ embeddings.T]


def _candidates(texts: Iterable[str], what: str) -> list[str]:
    if isinstance(texts, str):
        raise UserError(f"Give the {what} as a list, not as one string.")
    # A repeated candidate would split its softmax share.
    if not (distinct := list(dict.fromkeys(filter(None, (str(text).strip() for text in texts))))):
        raise UserError(f"There are no {what} to choose from.")
    return distinct


def classify(
    model: ModelLike,
    images: Iterable[ImageLike] | ImageLike,
    labels: Iterable[str],
    *,
    templates: Iterable[str] = (),
    top: int | None = None,
) -> list[list[Match]]:
    """For each image, the labels from the best to the worst, or just the `top` best."""
    if top is not None and top < 1:
        raise UserError(f"top is at least 1, not {top}.")
    labels, templates = _candidates(labels, "labels"), checked_templates(templates)
    check_cleaned(labels)
    # A MODEL's towers are loaded in turn, so only one is in memory at a time.
    found = opened(model)
    classes = encode_classes(as_dual_encoder(found, ["text"]), labels, templates)
    model = as_dual_encoder(found, ["image"])
    return _ranked(model, model.encode_images(images), labels, classes, top)


def rescore(
    model: ModelLike,
    image: ImageLike,
    captions: Iterable[str] = (),
    *,
    rerank: ModelLike | None = None,
    rerank_top: int | None = None,
    generator: ModelLike | None = None,
    prompt: str | None = None,
    crops: bool | None = None,
    **sampling: Any,
) -> list[Match]:
    """The candidate captions of one image, from the best to the worst. They are read as written, with no template.

    `rerank`, a fusion model, reorders the best `rerank_top` of them.
    A `generator`, a vision-language model, adds its samples to them. The keywords after it are those of `generate`.
    """
    if generator is None and (prompt is not None or crops is not None or sampling):
        raise UserError("A prompt and the sampling options go with --generator VLM.")
    captions = _candidates(captions, "captions") if captions or generator is None else []
    check_family(found := opened(model), "dual_encoder")
    count, reranker = count_reranked(rerank, rerank_top), None if rerank is None else opened(rerank)
    if reranker:
        check_can_rerank(reranker)
    if generator is not None:
        answers = generate(generator, [image], prompt, crops=crops, **RESCORING | sampling)
        written = (answer.text if answer.finished else _whole_sentences(answer.text) for answer in answers)
        captions = _candidates([*captions, *written], "captions")
    embedding = as_dual_encoder(found, ["image"]).encode_images([image])
    judge: Any = as_dual_encoder(found, ["text"])
    matches = _ranked(judge, embedding, captions, judge.encode_texts(captions))[0]
    if reranker:
        judge, first = as_reranker(reranker), matches[:count]
        (logits,) = judge.match_logits([image], [match.text for match in first]).astype(np.float64)
        matches[:count] = [
            dataclasses.replace(first[j], probability=float(sigmoid(logits[j])))
            for j in np.argsort(-logits, kind="stable")
        ]
    if len(best := judge.tokenizer([match.text for match in matches[:2]])) == 2 and (best[0] == best[1]).all():
        log.warning("The model reads %r and %r as one text, so neither is better.", matches[0].text, matches[1].text)
    return matches


def _whole_sentences(text: str) -> str:
    """Of a text that the token limit has cut, if it has any."""
    match = re.match(r".*[.!?](?=\s|$)", text, re.DOTALL)
    return match[0] if match else text
