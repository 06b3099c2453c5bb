"""Trains the projector between a frozen image tower and a frozen language model, by the cross-entropy of captions."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from siglip_jax.capacity.language import caption_stacks
from siglip_jax.data.augment import Augmenter
from siglip_jax.data.chat import CaptionTokenizer
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.images import decode
from siglip_jax.data.records import Record, Selection, Source, find_problems
from siglip_jax.data.training_set import Part, TrainingSet
from siglip_jax.data.views import Cropping
from siglip_jax.evaluation.captions import CaptionScorer, caption_prefix, needs_pictures
from siglip_jax.evaluation.suite import Suite
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.compute import Compute
from siglip_jax.models.language.captions import caption_losses
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.tasks.base import Origin
from siglip_jax.tasks.caption.base import VlmTask, tower_tokens
from siglip_jax.tasks.freezing import configured_freezing
from siglip_jax.training.freezing import Freezing
from siglip_jax.training.hooks import Batch, Context, ExampleTerm, Term
from siglip_jax.trees import Tree


class Caption(VlmTask):
    def setup(self, origin: Origin) -> None:
        super().setup(origin)
        length = self.config.caption.length
        self.tokenizer = CaptionTokenizer(self._chat, length)
        self._prefix = caption_prefix(self.description.architecture, self._chat, length)
        self._keeps_tokens = self._can_keep_tokens(origin.data)

    def _cropping(self, start: Cropping) -> Cropping:
        # Training fits a picture to the tower without padding, so the trained model must too.
        return Cropping() if start.kind == "padded" else start

    def module(self, compute: Compute) -> Vlm:
        return Vlm(self.description.architecture, compute, frozen_tower=True)

    def freezing(self) -> Freezing:
        return configured_freezing(self.config.freeze, self.shapes(), also=("image", "decoder"))

    def outputs(self, batch: Batch, context: Context) -> dict[str, Any]:
        vlm: Any = context.module.bind({"params": context.params})
        out = {} if self._keeps_tokens else {"pixels": self.preprocessing.normalise(batch["image"])}
        features = batch["image"] if self._keeps_tokens else vlm.features(out["pixels"])
        losses = caption_losses(vlm, self._prefix, features, batch["text"])
        return out | {"image_tokens": vlm.project(features[:, None])[:, 0], "caption_losses": losses}

    def terms(self) -> Sequence[Term]:
        return [
            ExampleTerm(
                "caption", lambda out, _: out["caption_losses"], count=lambda batch: (batch["text"] >= 0).sum(1)
            )
        ]

    def costs(self, trained: Tree) -> dict[str, Any]:
        tower, *rest = caption_stacks(self.description.architecture, len(self._prefix.ids), self.text_length)
        return {"stacks": tuple(rest) if self._keeps_tokens else (tower, *rest)}

    def identity(self) -> tuple[Any, ...]:
        return type(self), self.description, self._prefix, self.text_length, self._keeps_tokens

    def example(self) -> Batch:
        tokens = jax.ShapeDtypeStruct(self.description.architecture.feature_shape, jnp.float32)
        return super().example() | ({"image": tokens} if self._keeps_tokens else {})

    @property
    def _vocab_size(self) -> int:
        return self.description.architecture.decoder.vocab_size

    def check(self, data: TrainingSet) -> None:
        super().check(data)
        if data.parts[0].source.embedding_dim:
            raise needs_pictures(data.parts[0].source)

    def examples(self, data: TrainingSet, context: Context, between_batches: Callable[[], None]) -> ExampleMaker:
        if self._keeps_tokens:
            data = copy.copy(data)
            data.parts = [self._with_tokens(part, self.model(context, between_batches)) for part in data.parts]
        maker = super().examples(data, context, between_batches)
        maker.caches_pixels |= self._keeps_tokens
        return maker

    def _with_tokens(self, part: Part, model: VisionLanguageModel) -> Part:
        """Runs the tower once on each picture. A broken one stays as it is, to be met and counted in its turn."""

        def pixels(record: Record) -> np.ndarray:
            side, fit = Augmenter(self.config.data.augment, self.preprocessing).needed_side, self.preprocessing.fit
            return np.asarray(decode(record.content(), record.name, at_least=side, then=fit))

        records = list(part.source)
        rows_of_image: dict[Hashable, list[int]] = {}
        for row, problem in enumerate(find_problems(records)):
            if not problem and not part.is_held_out(records[row]):
                rows_of_image.setdefault(part.source.identity(records[row]) or row, []).append(row)
        features = tower_tokens(model, [records[rows[0]] for rows in rows_of_image.values()], pixels)
        for rows, tokens in zip(rows_of_image.values(), features, strict=True):
            for row in rows:
                records[row] = dataclasses.replace(records[row], image=tokens)
        return dataclasses.replace(part, source=Selection(part.source, records))

    def scorer(self, source: Source, data: TrainingSet | None) -> CaptionScorer:
        return CaptionScorer(source, self.text_length)

    def show_results(self, model: VisionLanguageModel, suite: Suite, folder: epath.Path) -> None:
        from siglip_jax.tasks.figures import draw_captions  # Matplotlib is slow to import.

        if isinstance(scorer := next(iter(suite.scorers.values()), None), CaptionScorer):
            draw_captions(model, scorer.records, self.text_length, folder / "captions.png")
