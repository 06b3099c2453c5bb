"""The mean cross-entropy of a batch's caption tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from siglip_jax.capacity.costs import Passes
from siglip_jax.capacity.language import caption_stacks
from siglip_jax.models.compute import Compute
from siglip_jax.models.language.captions import Prefix, caption_losses
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.storage.stored_model import VlmDescription
from siglip_jax.training.microbatches import sum_over_microbatches
from siglip_jax.training.objective import Batch
from siglip_jax.trees import Tree, merge


@dataclasses.dataclass(frozen=True)
class Captioning:
    description: VlmDescription
    prefix: Prefix
    length: int
    # The batch holds the frozen tower's tokens in place of pixels.
    precomputed: bool = False

    def shapes(self) -> Tree:
        return Vlm(self.description.architecture).shapes()

    def always_frozen(self) -> tuple[str, ...]:
        return "image", "decoder"

    def example(self) -> Batch:
        architecture, key = self.description.architecture, jax.ShapeDtypeStruct((2,), jnp.uint32)
        image = (
            (architecture.feature_shape, jnp.float32)
            if self.precomputed
            else ((architecture.image.resolution,) * 2 + (3,), jnp.uint8)
        )
        text = jax.ShapeDtypeStruct((self.length,), jnp.int32)
        return {"image": jax.ShapeDtypeStruct(*image), "text": text, "image_keys": key, "text_keys": key}

    def costs(self, trained: Tree) -> dict[str, Any]:
        tower, *rest = caption_stacks(self.description.architecture, len(self.prefix.ids), self.length)
        return {"stacks": tuple(rest) if self.precomputed else (tower, *rest)}

    def loss(self, trained: Tree, frozen: Tree, batch: Batch, compute: Compute, passes: Passes) -> Float[Array, ""]:
        vlm = Vlm(self.description.architecture, compute)

        def total(trained: Tree, rows: tuple[Array, Array]) -> Array:
            features, captions = rows
            if not self.precomputed:
                features = vlm.features(frozen, self.description.preprocessing.normalise(features))
            return caption_losses(vlm, merge(trained, frozen), self.prefix, features, captions).sum()

        rows = batch["image"], batch["text"]
        summed = sum_over_microbatches(total, trained, rows, passes.microbatches, compute.mesh)
        # Over the whole batch: a mean of the microbatches' means would depend on how the batch is cut.
        return summed / jnp.sum(batch["text"] >= 0)
