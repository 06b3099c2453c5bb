"""Puts the terms together, with the model, the examples and the costs that they need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from siglip_jax.capacity.costs import Stack, chunk_bytes
from siglip_jax.config.stages import Form
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.sampling import sample
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import CaptionerTower
from siglip_jax.models.compute import Compute
from siglip_jax.models.self_distillation import SelfDistilling
from siglip_jax.tasks.base import Origin
from siglip_jax.tasks.contrastive import ImageText
from siglip_jax.tasks.siglip2.decoding import decoder_terms
from siglip_jax.tasks.siglip2.examples import Regions, Views
from siglip_jax.tasks.siglip2.self_distillation import SelfDistillation
from siglip_jax.training.hooks import Batch, Context, State, Term
from siglip_jax.trees import Tree

_SAMPLED_RECORDS = 256
# Longer phrases are cut short.
_PHRASE_TOKENS = 16


class Siglip2(ImageText):
    reads_settings = (*ImageText.reads_settings, "siglip2")

    def setup(self, origin: Origin) -> None:
        if origin.embedding_dim:
            raise UserError("The siglip2 task reads a picture's tokens, so it cannot train on precomputed embeddings.")
        super().setup(dataclasses.replace(origin, data=None))  # Its terms read pixels, so no frozen features are kept.
        if not origin.resumed:
            architecture = dataclasses.replace(self.description.architecture, captioner=self._new_captioner(origin))
            self.description = dataclasses.replace(self.description, architecture=architecture)
        settings, preprocessing = self.config.siglip2, self.description.preprocessing
        assert preprocessing
        self._distillation = SelfDistillation(settings, preprocessing)
        self.late_from = settings.distill_from if self._distillation.weights else None
        self._views = Views(self.config.seed, settings, self.description.architecture.image, preprocessing)

    def _new_captioner(self, origin: Origin) -> CaptionerTower | None:
        """A plan reads no data, and counts on boxes."""
        settings, augment = self.config.siglip2, self.config.data.augment
        records = (
            record
            for part in (origin.data.parts if origin.data else ())
            for record in sample(part.source, _SAMPLED_RECORDS)
        )
        has_boxes = bool(settings.box_weight) and (not origin.data or any(record.boxes for record in records))
        if not (settings.caption_weight or has_boxes):
            return None
        moves = augment.min_crop_area < 1 or augment.flip or augment.rotation or augment.shear or augment.translation
        if has_boxes and origin.data and (moves or getattr(self.description.preprocessing, "shorter_side", None)):
            raise UserError(
                "Boxes do not follow a picture that is cropped, flipped or warped. "
                "Switch that off, in data.augment or model.style; or set siglip2.box_weight=0."
            )
        if self.tokenizer and self.tokenizer.eos_id is None:
            raise UserError("The decoder needs a tokenizer that ends every text with an EOS token.")
        text = dataclasses.replace(
            self.description.architecture.text, eos_id=self.tokenizer.eos_id if self.tokenizer else 1
        )
        return CaptionerTower.beside(text, depth=settings.decoder_depth, bins=settings.box_bins * has_boxes)

    @property
    def _captioner(self) -> CaptionerTower | None:
        return self.description.architecture.captioner

    @property
    def _phrase_length(self) -> int:
        return min(_PHRASE_TOKENS, self.text_length) if self._captioner and self._captioner.bins else 0

    def _with_heads(self, **fields: Any) -> SelfDistilling:
        settings = self.config.siglip2
        widths = settings.head_width, settings.head_width, settings.head_dim
        return SelfDistilling(
            **fields, heads=tuple(self._distillation.weights), head_widths=widths, prototypes=settings.prototypes
        )

    def module(self, compute: Compute) -> SelfDistilling:
        plain = super().module(compute)
        return self._with_heads(**{own.name: getattr(plain, own.name) for own in dataclasses.fields(plain)})

    def shapes(self) -> Tree:
        return self._with_heads(architecture=self.description.architecture).shapes()

    def outputs(self, batch: Batch, context: Context) -> dict[str, Any]:
        return super().outputs(batch, context) | self._distillation.outputs(batch, context)

    def terms(self) -> Sequence[Term]:
        decoder = decoder_terms(self.config.siglip2, self._captioner) if self._captioner else []
        return [*super().terms(), *decoder, *self._distillation.terms()]

    def states(self) -> Sequence[State]:
        return [self._distillation.state()] if self._distillation.weights else []

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), self.config.siglip2

    def example(self) -> Batch:
        shapes: dict[str, Any] = (
            {"phrase": ((self._phrase_length,), jnp.int32), "box": ((4,), jnp.float32)} if self._phrase_length else {}
        )
        shapes |= self._views.shapes if self.stage.is_late else {}
        return super().example() | {name: jax.ShapeDtypeStruct(*like) for name, like in shapes.items()}

    def _maker(self, whole: ExampleMaker, form: Form) -> ExampleMaker:
        regions = (
            [Regions(self.config.seed, self.tokenizer.shortened(self._phrase_length))] if self._phrase_length else []
        )
        return dataclasses.replace(super()._maker(whole, form), extras=[*regions, *[self._views] * form.is_late])

    def costs(self, trained: Tree) -> dict[str, Any]:
        own, settings, sizes = super().costs(trained), self.config.siglip2, self._sizes
        stacks, image = list(own["stacks"]), own["stacks"][0]
        lengths = [sizes.towers["text"].length] * bool(settings.caption_weight) + [self._phrase_length + 4] * 2 * bool(
            self._phrase_length
        )
        stacks += [Stack.of_captioner(self._captioner, length, image) for length in lengths if self._captioner]
        if self.stage.is_late:
            tower = dataclasses.replace(self.description.architecture.image, max_patches=None)
            head = 2 * (
                settings.head_width * (tower.width + settings.head_width + settings.head_dim)
                + settings.head_dim * settings.prototypes
            )

            def view(side: int, features: int, is_trained: bool = True) -> Stack:
                learns = {"trained_depth": image.trained_depth * is_trained, "is_trained": is_trained}
                stack = Stack.of(dataclasses.replace(tower, resolution=side), tower.width, **learns)
                extra = {
                    "output_flops": stack.output_flops + features * head,
                    "output_bytes": features * chunk_bytes(settings.prototypes),
                }
                return dataclasses.replace(stack, **extra)

            masked = self._views.masked * bool(settings.masked_weight)
            stacks += [
                view(tower.resolution, 1 + masked, is_trained=False),
                *[view(tower.resolution, masked)] * bool(masked),
            ]
            stacks += [view(self._views.local_side, 1)] * self._views.local_views
        return own | {"stacks": tuple(stacks)}
