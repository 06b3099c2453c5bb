"""Tunes a vision-language model on conversations, by the cross-entropy of their answers."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from siglip_jax import cluster
from siglip_jax.capacity.language import chat_stacks
from siglip_jax.config.schema import AugmentConfig, CorruptConfig
from siglip_jax.data.chat import CaptionTokenizer
from siglip_jax.data.conversation_rows import ConversationMaker, Sizes, largest
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.records import Record, Source, find_problems, short_hash
from siglip_jax.data.sampling import sample
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.data.views import Cropping
from siglip_jax.errors import UserError
from siglip_jax.evaluation.answers import AnswerScorer, encoder_for, require_answers
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.compute import Compute
from siglip_jax.models.language.answers import answer_scores
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.tasks.base import Origin
from siglip_jax.tasks.caption.base import VlmTask, tower_tokens
from siglip_jax.tasks.freezing import configured_freezing
from siglip_jax.training.freezing import Freezing
from siglip_jax.training.hooks import Batch, Context, ExampleTerm, Term
from siglip_jax.trees import Tree

# The records of each source that are measured.
MEASURED = 4096
log = logging.getLogger(__name__)


class Conversations(VlmTask):
    """It trains whatever the config's `freeze` leaves, where "text" is the decoder."""

    def setup(self, origin: Origin) -> None:
        config = self.config
        if config.data.corrupt != CorruptConfig() or config.freeze.text_layers:
            raise UserError("The chat task reads neither data.corrupt nor freeze.text_layers. Unset them.")
        if config.chat.crops and config.data.augment != AugmentConfig():
            raise UserError("data.augment would change each crop of a picture in its own way. Unset it, or chat.crops.")
        super().setup(origin)
        self._encoder = encoder_for(self.description, self._chat, crops=config.chat.crops)
        self._measured, self._problems = list[Sizes](), list[str]()
        self.sizes = self._sizes(origin.data)
        self._frozen_tower = "image" not in self.freezing().split(self.shapes())[0]
        self._keeps_tokens = (
            self._frozen_tower and not config.chat.crops and self._can_keep_tokens(origin.data, self.sizes.views)
        )

    def _cropping(self, start: Cropping) -> Cropping:
        return dataclasses.replace(start, by_default=self.config.chat.crops)

    def _sizes(self, data: TrainingSet | None) -> Sizes:
        """They depend on the data and the config alone, so a resume finds the same."""
        settings, encoder, parts = self.config.chat, self._encoder, data.parts if data else ()
        context = self.description.architecture.decoder.context_length
        if (settings.length or 0) > context:
            raise UserError(f"chat.length={settings.length} is more than the model's context of {context:,} tokens.")
        for part in parts:
            for record in sample(part.source, MEASURED):
                try:
                    self._measured += map(encoder.measure, encoder.conversations(part, record))
                except BrokenExample as error:
                    self._problems.append(f"{record.name}: {error}")
        needed = largest(self._measured, context)
        views = (
            len(encoder.most_views) * settings.images if settings.images else max(needed.views, len(encoder.most_views))
        )
        length = settings.length or min(encoder.usual_limit(views), needed.length if self._measured else context)
        # Logits are made for the answers alone, if the most that a row has is known.
        is_known = self._measured and all(part.source.size <= MEASURED for part in parts)
        return Sizes(length, min(needed.answers, length) if is_known else length, views)

    def check(self, data: TrainingSet) -> None:
        for part in data.parts:
            require_answers(part)
        if len(self._problems) > self.config.data.max_broken * (len(self._problems) + len(self._measured)):
            raise UserError(
                f"The model cannot read {len(self._problems):,} conversations, such as {self._problems[0]}."
            )
        lengths = np.array([own.length for own in self._measured] or [0])
        if cluster.is_leader():
            log.log(
                logging.WARNING if (cut := np.mean(lengths > self.sizes.length)) else logging.INFO,
                "%s",
                f"Rows have chat.length={self.sizes.length} tokens. Conversations have {lengths.mean():,.0f} on "
                f"average and up to {lengths.max():,}" + f", so {cut:.1%} are cut short" * bool(cut) + ".",
            )

    def module(self, compute: Compute) -> Vlm:
        return Vlm(self.description.architecture, compute, frozen_tower=self._frozen_tower)

    def freezing(self) -> Freezing:
        settings = self.config.freeze
        return configured_freezing(settings, self.shapes(), also=["decoder"] * ("text" in settings.towers))

    def outputs(self, batch: Batch, context: Context) -> dict[str, Any]:
        vlm: Any = context.module.bind({"params": context.params})
        out = {} if self._keeps_tokens else {"pixels": self.preprocessing.normalise(batch["image"])}
        projected = vlm.project(batch["image"] if self._keeps_tokens else vlm.features_of_rows(out["pixels"]))
        return out | {
            "image_tokens": projected,
            "answer_losses": answer_scores(vlm, projected, batch).losses.sum(axis=1),
        }

    def terms(self) -> Sequence[Term]:
        return [
            ExampleTerm(
                "answer", lambda out, _: out["answer_losses"], count=lambda batch: (batch["answers"] >= 0).sum(1)
            )
        ]

    def costs(self, trained: Tree) -> dict[str, Any]:
        architecture, sizes = self.description.architecture, self.sizes._asdict()
        return {"stacks": chat_stacks(architecture, trained, runs_tower=not self._keeps_tokens, **sizes)}

    def identity(self) -> tuple[Any, ...]:
        return type(self), self.description, self.sizes, self._frozen_tower, self._keeps_tokens

    def example(self) -> Batch:
        example, (length, answers, views) = super().example(), self.sizes
        one = self.description.architecture.feature_shape if self._keeps_tokens else example["image"].shape
        example["image"] = jax.ShapeDtypeStruct((views, *one), jnp.float32 if self._keeps_tokens else jnp.uint8)
        shapes = dict.fromkeys(("text", "text_views"), (length,)) | {"prefix": ()}
        shapes |= dict.fromkeys(("answers", "answer_positions"), (answers,))
        return example | {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}

    def readers(self, data: TrainingSet) -> tuple[CaptionTokenizer, str]:
        return CaptionTokenizer(self._chat, self.sizes.length), super().readers(data)[1]

    def examples(self, data: TrainingSet, context: Context, between_batches: Callable[[], None]) -> ConversationMaker:
        features, image = None, self.example()["image"]
        if self._keeps_tokens:
            features = self._features(data, self.model(context, between_batches))
        maker = ConversationMaker(
            *(data, self.config.seed, None, None),
            fields=self._fields,
            encoder=self._encoder,
            sizes=self.sizes,
            like=np.zeros(image.shape, image.dtype),
            features=features,
        )
        maker.caches_pixels = self._keeps_tokens
        return maker

    def _features(self, data: TrainingSet, model: VisionLanguageModel) -> dict[bytes, np.ndarray]:
        """Runs the tower once on each picture. A broken one is left to be met and counted in its turn."""
        pictures: dict[bytes, Record] = {}
        for record in (own for part in data.parts for own in part.source if not part.is_held_out(own)):
            with contextlib.suppress(BrokenExample):
                for image, content in zip((record.image, *record.more_images), record.pictures(), strict=False):
                    pictures.setdefault(short_hash(content), Record(record.name, image))
        problems = find_problems(pictures.values())
        usable = {key: own for (key, own), problem in zip(pictures.items(), problems, strict=True) if not problem}
        tokens = tower_tokens(
            model, list(usable.values()), lambda own: self._encoder.views(own.content(), own.name)[0].pixels
        )
        return dict(zip(usable, tokens, strict=True))

    def scorer(self, source: Source, data: TrainingSet | None) -> AnswerScorer:
        return AnswerScorer(
            source, length=self.config.chat.length, crops=self.config.chat.crops, frozen_tower=self._frozen_tower
        )
