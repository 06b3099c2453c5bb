"""What a task minimises, as a pure function. It needs no data, so `siglip plan` can lower it."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from siglip_jax import sharding
from siglip_jax.capacity.costs import Passes, Stack
from siglip_jax.config.schema import LossConfig
from siglip_jax.losses import infonce_loss, sigmoid_loss
from siglip_jax.losses.sigmoid import sigmoid_loss_of_rows
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.towers import unit_length
from siglip_jax.storage.stored_model import Description
from siglip_jax.tiling import default_tile_size
from siglip_jax.training.freezing import backward_depth
from siglip_jax.training.microbatches import in_microbatches, sum_over_microbatches
from siglip_jax.trees import Tree, merge

Batch = dict[str, Any]


class Objective(Protocol):
    def __hash__(self) -> int: ...

    def shapes(self) -> Tree: ...

    def always_frozen(self) -> tuple[str, ...]:
        """Top-level parts of the parameters that this objective never trains."""

    def example(self) -> Batch:
        """The shapes of one row of a batch."""

    def costs(self, trained: Tree) -> dict[str, Any]:
        """The fields of a `Workload` that depend on the model."""

    def loss(self, trained: Tree, frozen: Tree, batch: Batch, compute: Compute, passes: Passes) -> Float[Array, ""]: ...


@dataclasses.dataclass(frozen=True)
class Contrastive:
    """Images against their texts; or, without a text tower, against a second view of themselves."""

    description: Description
    settings: LossConfig
    # The batch holds image embeddings in place of pixels.
    precomputed: bool = False

    @property
    def _sides(self) -> dict[str, str | None]:
        """The tower that reads each input."""
        other = {"text": "text"} if self.description.architecture.text else {"view": "image"}
        return {"image": None if self.precomputed else "image", **other}

    def shapes(self) -> Tree:
        return DualEncoder(self.description.architecture).shapes()

    def always_frozen(self) -> tuple[str, ...]:
        return ("image",) if self.precomputed else ()

    def example(self) -> Batch:
        architecture, key = self.description.architecture, jax.ShapeDtypeStruct((2,), jnp.uint32)
        example = {"image_keys": key, "image": jax.ShapeDtypeStruct((architecture.embed_dim,), jnp.float32)}
        if architecture.image and not self.precomputed:
            example["image"] = jax.ShapeDtypeStruct((architecture.image.resolution,) * 2 + (3,), jnp.uint8)
        if architecture.text:
            return example | {"text": jax.ShapeDtypeStruct((architecture.text.length,), jnp.int32), "text_keys": key}
        return example | {"view": example["image"]}

    def costs(self, trained: Tree) -> dict[str, Any]:
        architecture = self.description.architecture
        stacks = tuple(
            Stack.of(
                architecture.towers[name],
                architecture.embed_dim,
                trained_depth=backward_depth(trained.get(name, {}), architecture.towers[name].depth),
                is_trained=name in trained,
            )
            for name in filter(None, self._sides.values())
        )
        return {
            "stacks": stacks,
            "embed_dim": architecture.embed_dim,
            "loss_sweeps": 1 + (self.settings.name == "infonce"),
        }

    def loss(self, trained: Tree, frozen: Tree, batch: Batch, compute: Compute, passes: Passes) -> Float[Array, ""]:
        encoder, mesh, params = (
            DualEncoder(self.description.architecture, compute),
            compute.mesh,
            merge(trained, frozen),
        )
        options = self._loss_options(batch, compute)

        def encode(params: Tree, tower: str, inputs: Array) -> Array:
            if tower == "image" and self.description.preprocessing:
                inputs = self.description.preprocessing.normalise(inputs)
            return encoder.encode(tower, params[tower], inputs)

        def embed_all(side: str) -> Array:
            if not (tower := self._sides[side]):
                return unit_length(batch[side])
            return in_microbatches(functools.partial(encode, params, tower), batch[side], passes.microbatches, mesh)

        def scalars(params: Tree) -> tuple[Any, Any]:
            return jnp.exp(params["log_scale"]), params.get("bias", 0.0)

        if passes.run_once is None:
            (images, others), (scale, bias) = map(embed_all, self._sides), scalars(params)
            if self.settings.name == "sigmoid":
                return sigmoid_loss(images, others, scale, bias, mesh, **options)
            return infonce_loss(images, others, scale, mesh, **options)

        side, tower = [(side, tower) for side, tower in self._sides.items() if tower][passes.run_once]
        (others,) = map(embed_all, self._sides.keys() - {side})

        def share(varied: tuple[Tree, Array], rows: tuple[Array, Array]) -> Array:
            params, (inputs, numbers) = merge(varied[0], frozen), rows
            embeddings = encode(params, tower, inputs)
            return sigmoid_loss_of_rows(embeddings, numbers, varied[1], *scalars(params), mesh, **options)

        own = {part: trained[part] for part in (tower, "log_scale", "bias") if part in trained}
        rows = batch[side], jnp.arange(len(others))
        return sum_over_microbatches(share, (own, others), rows, passes.microbatches, mesh)

    def _loss_options(self, batch: Batch, compute: Compute) -> dict[str, Any]:
        keys = {key: batch.get(key) for key in ("image_keys", "text_keys")} if self.settings.mask_duplicates else {}
        platform = sharding.platform_of(compute.mesh) if compute.mesh else None
        tile_size = self.settings.tile_size or default_tile_size(platform)
        return keys | {"precision": self.settings.precision, "tile_size": tile_size}
