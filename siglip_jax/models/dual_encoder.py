"""Both towers, with the temperature and bias, as pure functions of one parameter tree."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from siglip_jax import trees
from siglip_jax.models.architecture import Architecture, ImageTower
from siglip_jax.models.compute import Compute
from siglip_jax.models.initial_values import initial_params
from siglip_jax.models.towers import ImageEncoder, TextEncoder

# {"image": tower, "text": tower, "log_scale": scalar, "bias": scalar}; a model trained with InfoNCE has no bias.
Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class DualEncoder:
    architecture: Architecture
    compute: Compute = dataclasses.field(default_factory=Compute)

    def _encoder(self, name: str, frozen_layers: int = 0) -> ImageEncoder | TextEncoder:
        tower, embed_dim = self.architecture.towers[name], self.architecture.embed_dim
        if isinstance(tower, ImageTower):
            return ImageEncoder(tower, embed_dim, self.compute, frozen_layers)
        return TextEncoder(tower, embed_dim, self.compute, frozen_layers)

    def shapes(self) -> Params:
        scalars = ("log_scale", "bias") if self.architecture.has_bias else ("log_scale",)
        towers = {
            name: _tower_shapes(DualEncoder(self.architecture)._encoder(name)) for name in self.architecture.towers
        }
        return trees.merge(towers, dict.fromkeys(scalars, jax.ShapeDtypeStruct((), jnp.float32)))

    def init(self, seed: int, target: Params | None = None, *, scale: float = 10.0, bias: float = -10.0) -> Params:
        """Random weights. `target` is any part of `shapes()`; an array that has a sharding there is made sharded."""
        scalars = {"log_scale": math.log(scale), "bias": bias}
        return initial_params(self.shapes() if target is None else target, seed, scalars)

    def encode(self, name: str, tower_params: Params, inputs: Array, **options: Any) -> Float[Array, "batch dim"]:
        """One tower's unit-length embeddings, of normalised pixels or of token ids."""
        frozen = jax.tree.leaves(tower_params.get("frozen_blocks"))
        encoder = self._encoder(name, len(frozen[0]) if frozen else 0)
        with self.compute.matmul_precision():
            return jnp.asarray(encoder.apply({"params": tower_params}, inputs, **options))


@functools.lru_cache(maxsize=32)
def _tower_shapes(encoder: ImageEncoder | TextEncoder) -> Params:
    if isinstance(encoder, ImageEncoder):
        example = jax.ShapeDtypeStruct((1, encoder.tower.resolution, encoder.tower.resolution, 3), jnp.float32)
    else:
        example = jax.ShapeDtypeStruct((1, encoder.tower.length), jnp.int32)
    return jax.eval_shape(lambda inputs: encoder.init(jax.random.key(0), inputs)["params"], example)
