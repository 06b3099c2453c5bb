"""How well a vision-language model predicts the answers in conversations."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from siglip_jax import sharding
from siglip_jax.data.chat import Chat
from siglip_jax.data.conversation_rows import ConversationEncoder, Sizes, largest, stacked_views
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.records import Source
from siglip_jax.data.sampling import chunks
from siglip_jax.data.training_set import Part
from siglip_jax.data.views import View
from siglip_jax.errors import UserError
from siglip_jax.evaluation.captions import MAX_KEPT_BYTES, needs_pictures
from siglip_jax.evaluation.suite import Scores, checked_records
from siglip_jax.inference.passes import in_passes
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.language.answers import answer_scores
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.storage.description import Description

_RECORDS_PER_DEVICE = 16
log = logging.getLogger(__name__)


def encoder_for(description: Description, chat: Chat, *, crops: bool) -> ConversationEncoder:
    assert description.preprocessing
    tokens = description.architecture.tokens_per_view
    return ConversationEncoder(chat, description.preprocessing, description.cropping, tokens, crops)


def require_answers(part: Part) -> None:
    source = part.source
    if source.embedding_dim:
        raise needs_pictures(source)
    if not (source.has_conversations or source.has_captions or part.prompts):
        raise UserError(f"{source.missing('caption')} Conversations are read from a JSON file in LLaVA's form.")


@functools.partial(jax.jit, static_argnums=0)
def _totals(vlm: Vlm, params: Any, rows: dict[str, jax.Array]) -> jax.Array:
    """For each row: its loss, its answer tokens, and whether all of them are the likeliest."""
    assert vlm.compute.mesh
    bound = vlm.bind({"params": params})
    losses, are_right = answer_scores(bound, bound.project(rows["image"]), rows)
    totals = jnp.stack([losses.sum(axis=1), (rows["answers"] >= 0).sum(axis=1), are_right.all(axis=1)], axis=1)
    return jax.lax.with_sharding_constraint(totals, sharding.replicated(vlm.compute.mesh))


class AnswerScorer:
    """Conversations are cut at `length`, as in training. A `frozen_tower`'s tokens are kept if they are few."""

    metrics, headline_metrics = ("answer_loss", "exact_match"), ("answer_loss",)

    def __init__(
        self, source: Source, *, length: int | None = None, crops: bool = False, frozen_tower: bool = False
    ) -> None:
        self.source, self._part = source, Part(source)
        self._length, self._crops, self._frozen_tower = length, crops, frozen_tower
        require_answers(self._part)
        self._kept: list[dict[str, np.ndarray]] = []

    def check(self) -> None:
        checked_records(self.source, "label" if self._part.prompts else "caption")

    def _sizes(self, encoder: ConversationEncoder, context: int) -> Sizes:
        measured = []
        for record in self.source:
            if record.problem or not (conversations := encoder.conversations(self._part, record)):
                raise BrokenExample(f"{record.name}: {record.problem or 'has no caption'}")
            with contextlib.suppress(BrokenExample):  # `_rows` names it.
                measured += list(map(encoder.measure, conversations))
        return largest(measured, min(context, self._length or encoder.usual_limit(largest(measured, context).views)))

    def _rows(self, model: VisionLanguageModel, encoder: ConversationEncoder, sizes: Sizes) -> Iterator[Any]:
        like = np.zeros((sizes.views, *model.description.architecture.feature_shape), np.float32)
        for records in chunks(self.source, _RECORDS_PER_DEVICE * model.mesh.size):
            images = [[encoder.views(picture, record.name) for picture in record.pictures()] for record in records]
            views: list[View] = [view for own in images for picture in own for view in picture]
            features = model.features(views, lambda view: view.pixels)
            for record, own in zip(records, images, strict=True):
                model.between_batches()
                tokens, image = [next(features) for picture in own for _ in picture], None
                for turns in encoder.conversations(self._part, record):
                    try:
                        row = encoder.row(record.name, turns, own, sizes)
                    except BrokenExample as error:  # The data is sound, and only this model cannot read it.
                        log.warning("Left out of the scores: %s", error)
                        continue
                    yield row | {"image": (image := stacked_views(tokens, like) if image is None else image)}

    def __call__(self, model: VisionLanguageModel) -> Scores:
        """The loss is a mean over answer tokens, in nats. A conversation matches if all of its answers do."""
        architecture, where = model.description.architecture, self.source.location.where
        encoder = encoder_for(model.description, model.chat, crops=self._crops)

        def stacked(chunk: Sequence[Any]) -> Any:
            return jax.tree.map(lambda *rows: np.stack(rows), *chunk)

        def score(rows: dict[str, jax.Array]) -> jax.Array:
            model.between_batches()
            return _totals(Vlm(architecture, model.compute), model.params, rows)

        try:
            sizes = self._sizes(encoder, architecture.decoder.context_length)
            rows: Any = self._rows(model, encoder, sizes)
            size = 4 * self.source.size * sizes.views * math.prod(architecture.feature_shape)
            if self._frozen_tower and size <= MAX_KEPT_BYTES:
                rows = self._kept = self._kept or list(rows)
            at_once = int(np.clip(1024 // sizes.length, 1, _RECORDS_PER_DEVICE))
            passes = list(in_passes(score, rows, stacked, model.mesh, at_once))
        except BrokenExample as error:
            raise UserError(f"In the evaluation data {where}, {error}. Mend or remove it.") from None
        if not passes:
            raise UserError(f"The model can read none of the conversations in {where}.")
        totals = np.concatenate(passes, dtype=np.float64)
        loss, tokens, matches = totals.sum(axis=0).tolist()
        return {"answer_loss": loss / tokens, "exact_match": matches / len(totals), "num_conversations": len(totals)}
