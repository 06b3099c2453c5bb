"""The sizes of a dual encoder's inputs in one stage of a run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from siglip_jax.config.stages import Form
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.images import Preprocessing
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Architecture
from siglip_jax.training.hooks import Batch


@dataclasses.dataclass(frozen=True)
class Sizes:
    # The towers that run, as if they had been made for these sizes.
    towers: dict[str, Any]
    dropped_patches: int

    @classmethod
    def of(cls, architecture: Architecture, stage: Form, *, reads_pixels: bool) -> "Sizes":
        image, text = architecture.image if reads_pixels else None, architecture.text
        if (stage.resolution or stage.drop_patches) and not image:
            raise UserError("This run trains on embeddings, so it has no resolution to lower and no patches to drop.")
        if stage.max_patches and not (image and image.max_patches):
            raise UserError("A budget of patches is for a NaFlex image tower. Set model.image.max_patches too.")
        if image and image.max_patches:
            if stage.resolution:
                raise UserError("A NaFlex tower has no resolution to lower. Give the stage max_patches in its place.")
            image = dataclasses.replace(image, max_patches=stage.max_patches or image.max_patches)
        if image and stage.resolution:
            if not image.patch_size <= stage.resolution <= image.resolution:
                raise UserError(
                    f"A stage's resolution is from one patch ({image.patch_size}) to model.image.resolution "
                    f"({image.resolution}), not {stage.resolution}."
                )
            image = dataclasses.replace(image, resolution=stage.resolution)
        if stage.text_length:
            if not text or stage.text_length > text.length:
                limit = f"model.text.length={text.length}" if text else "this model, which has no text tower"
                raise UserError(f"A stage's text_length={stage.text_length} is too long for {limit}.")
            text = dataclasses.replace(text, length=stage.text_length)
        patches = image.patches if image else 1
        towers = {name: tower for name, tower in (("image", image), ("text", text)) if tower}
        return cls(towers, min(round(patches * (stage.drop_patches or 0)), patches - 1))

    @property
    def _patches(self) -> tuple[int, int] | None:
        """(Kept, all), if any are dropped."""
        count = self.dropped_patches and self.towers["image"].patches
        return (count - self.dropped_patches, count) if count else None

    def _preprocessing(self, full: Preprocessing) -> Preprocessing:
        image = self.towers["image"]
        return full.at_resolution(image.resolution).with_budget(image.max_patches, image.patch_size)

    def example(self, full: Batch, preprocessing: Preprocessing | None) -> Batch:
        """The shapes of a row, from those at the `full` size."""
        example = dict(full)
        for view in {"image", "view"} & full.keys() if "image" in self.towers else ():
            assert preprocessing
            example[view] = jax.ShapeDtypeStruct(self._preprocessing(preprocessing).shape, jnp.uint8)
            if self._patches:
                example[f"{view}_patches"] = jax.ShapeDtypeStruct(self._patches[:1], jnp.int32)
        if "text" in full:
            example["text"] = jax.ShapeDtypeStruct((self.towers["text"].length,), jnp.int32)
        return example

    def maker(self, full: ExampleMaker) -> ExampleMaker:
        image, text = self.towers.get("image"), self.towers.get("text")
        preprocessing, tokenizer = full.preprocessing, full.tokenize
        if image and preprocessing:
            preprocessing = self._preprocessing(preprocessing)
        if text and tokenizer and text.length < tokenizer.length:  # type: ignore[attr-defined]
            tokenizer = tokenizer.shortened(text.length)  # type: ignore[attr-defined]
        return dataclasses.replace(full, preprocessing=preprocessing, tokenize=tokenizer, patches=self._patches)
