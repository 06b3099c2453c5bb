"""Recall in both directions, with any number of captions to an image."""

import dataclasses
import logging
from collections.abc import Hashable, Iterator

import numpy as np

from siglip_jax.data.records import Record, Source
from siglip_jax.data.tokenizer import check_captions_survive
from siglip_jax.errors import UserError
from siglip_jax.evaluation import shares
from siglip_jax.evaluation.details import NO_DETAILS, Details, closest
from siglip_jax.evaluation.ranks import match_ranks
from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings

_KS = (1, 5, 10)
RETRIEVAL_METRICS = tuple(f"{way}_recall@{k}" for way in ("image_to_text", "text_to_image") for k in _KS)
log = logging.getLogger(__name__)


@dataclasses.dataclass
class EmbeddedPairs:
    names: list[str]
    images: Embeddings
    captions: list[str]
    texts: Embeddings
    # The image of each caption, and the group of each image. An image without a group has one to itself.
    owners: np.ndarray
    groups: np.ndarray


def embed_pairs(model: DualEncoderModel, source: Source) -> EmbeddedPairs:
    if not source.has_captions:
        raise source.missing("caption")
    source = shares.shared_out(model, source)
    numbers: dict[Hashable, int] = {}
    group_numbers: dict[Hashable, int] = {}
    names, groups, captions, owners = list[str](), list[int](), list[str](), list[int]()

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
                groups.append(group_numbers.setdefault(record.group or number, len(group_numbers)))
                yield record

    images = shares.encode(model, source, distinct_images())
    return EmbeddedPairs(names, images, captions, model.encode_texts(captions), np.array(owners), np.array(groups))


def retrieval_scores(model: DualEncoderModel, source: Source, details: Details = NO_DETAILS) -> dict[str, float]:
    pairs = embed_pairs(model, source)
    assert model.tokenizer
    check_captions_survive(model.tokenizer, pairs.captions[:: len(pairs.captions) // 1000 + 1], source.location.where)
    if not pairs.groups.any():
        log.warning("%s has a single image or group, so every recall is 1.", source.location.where)
    ranks = match_ranks(pairs.images, pairs.groups, pairs.texts, pairs.groups[pairs.owners], model.mesh)
    if details.mistakes:
        choices = closest(pairs.images, pairs.groups, pairs.texts, pairs.groups[pairs.owners])
        details.draw_mistakes(source, pairs.names, choices, pairs.captions)
    recalls = [way.recall(k) for way in ranks for k in _KS]
    return dict(zip(RETRIEVAL_METRICS, recalls, strict=True)) | {
        "num_images": len(pairs.images),
        "num_texts": len(pairs.texts),
    }
