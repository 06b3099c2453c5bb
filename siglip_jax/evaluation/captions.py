"""How well a vision-language model predicts captions: with their own images, and with others."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from siglip_jax import sharding
from siglip_jax.data.chat import CaptionTokenizer, Chat
from siglip_jax.data.conversation_rows import ONE_VIEW
from siglip_jax.data.records import Record, Source
from siglip_jax.data.training_set import Part
from siglip_jax.errors import UserError
from siglip_jax.evaluation.suite import Scores, checked_records
from siglip_jax.inference.passes import in_passes
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.language.architecture import VlmArchitecture
from siglip_jax.models.language.captions import Prefix, caption_losses
from siglip_jax.models.language.vlm import Vlm

CAPTION_METRICS = ("caption_loss", "shuffled_caption_loss")
MAX_KEPT_BYTES = 2**30


def caption_prefix(architecture: VlmArchitecture, chat: Chat, length: int) -> Prefix:
    prompt = chat.prompt(chat.format.default_prompt, [ONE_VIEW], architecture.tokens_per_view)
    if not len(prompt.ids) or prompt.view.max() < 0:
        raise UserError("The caption prompt needs a token after its image.")
    if len(prompt.ids) + length > architecture.decoder.context_length:
        raise UserError(
            f"The prompt's {len(prompt.ids):,} tokens and a caption's {length:,} do not fit the language model's "
            f"context of {architecture.decoder.context_length:,}. Lower caption.length, or raise caption.merge."
        )
    return Prefix(tuple(prompt.ids.tolist()), tuple(prompt.view.tolist()))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _losses(vlm: Vlm, prefix: Prefix, params: Any, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
    assert vlm.compute.mesh
    losses = caption_losses(vlm.bind({"params": params}), prefix, *rows)
    return jax.lax.with_sharding_constraint(losses, sharding.replicated(vlm.compute.mesh))


class CaptionScorer:
    """For models with one image tower, whose tokens it keeps if they are few."""

    metrics, headline_metrics = CAPTION_METRICS, CAPTION_METRICS[:1]

    def __init__(self, source: Source, length: int) -> None:
        self.source, part = source, Part(source)
        if source.embedding_dim or not (source.has_captions or part.prompts):
            raise needs_pictures(source) if source.embedding_dim else source.missing("caption")
        images: dict[Hashable, Record] = {}
        for row, record in enumerate(source):
            if record.problem or not (captions := tuple(part.captions(record))):
                problem = record.problem or "has no caption"
                raise UserError(f"{record.name} in {source.location.where}: {problem}. Mend or remove it.")
            key = source.identity(record) or row
            images[key] = dataclasses.replace(
                record, captions=(images[key].captions if key in images else ()) + captions
            )
        if len(images) < 2:
            raise UserError(f"{source.location.where} has one image, so there is no other to shuffle it with.")
        records = list(images.values())
        self.records = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
        self._length, self._kept = length, list[np.ndarray]()

    def check(self) -> None:
        checked_records(self.source, None)

    def _features(self, model: VisionLanguageModel) -> Iterable[np.ndarray]:
        """Of the last image, and then of all."""
        records = [self.records[-1], *self.records]
        features = model.features(records, lambda own: model.views(own.content(), own.name, crops=False)[0].pixels)
        if 4 * len(records) * math.prod(model.description.architecture.feature_shape) > MAX_KEPT_BYTES:
            return features
        self._kept = self._kept or list(features)
        return self._kept

    def __call__(self, model: VisionLanguageModel) -> Scores:
        """Losses are means over caption tokens, in nats."""
        architecture, tokenize = model.description.architecture, CaptionTokenizer(model.chat, self._length)
        tokens = [tokenize(record.captions) for record in self.records]
        length = max(int((own >= 0).sum(axis=1).max()) for own in tokens)
        prefix = caption_prefix(architecture, model.chat, length)

        def rows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            features = iter(self._features(model))
            other = next(features)
            for own, captions in zip(features, tokens, strict=True):
                model.between_batches()
                yield from ((image, caption[:length]) for caption in captions for image in (own, other))
                other = own

        def stacked(chunk: Sequence[Any]) -> Any:
            return tuple(map(np.stack, zip(*chunk, strict=True)))

        score = functools.partial(_losses, Vlm(architecture, model.compute), prefix, model.params)
        size = int(np.clip(1024 // (len(prefix.ids) + length), 1, 16))
        losses = np.concatenate(list(in_passes(score, rows(), stacked, model.mesh, size)), dtype=np.float64)
        means = losses.reshape(-1, 2).sum(axis=0) / sum(int((own >= 0).sum()) for own in tokens)
        counts = {"num_images": len(tokens), "num_texts": sum(map(len, tokens))}
        return dict(zip(CAPTION_METRICS, means.tolist(), strict=True)) | counts


def needs_pictures(source: Source) -> UserError:
    return UserError(f"{source.location.where} holds pooled embeddings, but a projector reads the pictures' tokens.")
