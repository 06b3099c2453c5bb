"""Recall in both directions, with any number of captions to an image."""

import dataclasses
import logging
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from siglip_jax import cluster
from siglip_jax.data.records import Record, Source
from siglip_jax.data.tokenizer import check_captions_survive
from siglip_jax.errors import UserError
from siglip_jax.evaluation import shares
from siglip_jax.evaluation.details import NO_DETAILS, Details, closest
from siglip_jax.evaluation.ranks import Ranks, best_candidates, match_ranks
from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings, check_finite
from siglip_jax.inference.fusion import FusionModel
from siglip_jax.progress import progress

_KS = (1, 5, 10)
RETRIEVAL_METRICS = tuple(f"{way}_recall@{k}" for way in ("image_to_text", "text_to_image") for k in _KS)
log = logging.getLogger(__name__)


class Reranker(NamedTuple):
    """A fusion model, and how many of each query's best candidates it reorders."""

    model: FusionModel
    top: int


@dataclasses.dataclass
class EmbeddedPairs:
    names: list[str]
    images: Embeddings
    captions: list[str]
    texts: Embeddings
    # The image of each caption, and the group of each image. An image without a group has one to itself.
    owners: np.ndarray
    groups: np.ndarray
    # The first of the source's rows that holds each image.
    rows: list[int]


def embed_pairs(model: DualEncoderModel, source: Source) -> EmbeddedPairs:
    if not source.has_captions:
        raise source.missing("caption")
    source = shares.shared_out(model, source)
    numbers: dict[Hashable, int] = {}
    group_numbers: dict[Hashable, int] = {}
    names, groups, captions, owners = list[str](), list[int](), list[str](), list[int]()
    rows = list[int]()

    def distinct_images() -> Iterator[Record]:
        for row, record in enumerate(source):
            if record.problem or not record.captions:
                problem = record.problem or "has no caption"
                raise UserError(f"{record.name} in {source.location.where}: {problem}. Mend or remove it.")
            number = numbers.setdefault(source.identity(record) or row, len(numbers))
            captions.extend(record.captions)
            owners.extend([number] * len(record.captions))
            if number == len(names):
                names.append(record.name)
                rows.append(row)
                groups.append(group_numbers.setdefault(record.group or number, len(group_numbers)))
                yield record

    images = shares.encode(model, source, distinct_images())
    texts = model.encode_texts(captions)
    return EmbeddedPairs(names, images, captions, texts, np.array(owners), np.array(groups), rows)


def retrieval_scores(
    model: DualEncoderModel, source: Source, details: Details = NO_DETAILS, reranker: Reranker | None = None
) -> dict[str, float]:
    """With a `reranker`, each recall is also given after reranking, as `reranked_` and its name."""
    if reranker and source.embedding_dim:
        raise UserError(f"{source.location.where} holds embeddings, and --rerank needs the pictures.")
    pairs = embed_pairs(model, source)
    assert model.tokenizer
    check_captions_survive(model.tokenizer, pairs.captions[:: len(pairs.captions) // 1000 + 1], source.location.where)
    if not pairs.groups.any():
        log.warning("%s has a single image or group, so every recall is 1.", source.location.where)
    ranks = match_ranks(pairs.images, pairs.groups, pairs.texts, pairs.groups[pairs.owners], model.mesh)
    if details.mistakes:
        choices = closest(pairs.images, pairs.groups, pairs.texts, pairs.groups[pairs.owners])
        details.draw_mistakes(source, pairs.names, choices, pairs.captions)
    scores = _recalls(ranks)
    if reranker:
        scores |= _recalls(_reranked(reranker, source, pairs, ranks), "reranked_")
    return scores | {"num_images": len(pairs.images), "num_texts": len(pairs.texts)}


def _recalls(ranks: Sequence[Ranks], prefix: str = "") -> dict[str, float]:
    recalls = [way.recall(k) for way in ranks for k in _KS]
    return {prefix + name: recall for name, recall in zip(RETRIEVAL_METRICS, recalls, strict=True)}


def _reranked(reranker: Reranker, source: Source, pairs: EmbeddedPairs, ranks: Sequence[Ranks]) -> list[Ranks]:
    """One more pass over the pictures: each is read with its best texts, and with those that have it among theirs."""
    model, count = reranker.model, len(pairs.texts)
    texts, images = best_candidates(check_finite(pairs.images), check_finite(pairs.texts), reranker.top, model.mesh)
    # A pair is known by one number, so that one that both directions want is scored once.
    wanted = np.arange(len(texts))[:, None] * count + texts, images.astype(np.int64) * count + np.arange(count)[:, None]
    numbers = np.union1d(*wanted)
    texts_by_image = np.split(numbers % count, np.searchsorted(numbers, np.arange(1, len(texts)) * count))
    rows = set(pairs.rows)
    records = (record for row, record in enumerate(source) if row in rows)
    scores = model.score_pairs(
        zip(records, texts_by_image, strict=True),
        model.token_rows(pairs.captions),
        lambda record: model.image_row(record.content(), record.name),
    )
    parts = list[np.ndarray]()
    with progress("Reranking", len(rows), visible=cluster.is_leader()) as show:
        for own in scores:
            parts.append(own)
            show(len(parts))
    logits, text_groups = np.concatenate(parts), pairs.groups[pairs.owners]
    return [
        way.reranked(logits[np.searchsorted(numbers, own)], pairs.groups[own // count] == text_groups[own % count])
        for way, own in zip(ranks, wanted, strict=True)
    ]
