"""Starting weights, with big_vision's distributions.

Each is an ordinary Flax initialiser. It can also draw on the host, as training does: those values depend on the seed
and the parameter's name alone, whatever the devices and the version of JAX, and nothing is compiled for them.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from siglip_jax import cluster, trees
from siglip_jax.models.compute import Compute


@dataclasses.dataclass(frozen=True)
class Initializer:
    distribution: Literal["constant", "normal", "uniform"]
    # From the shape: the constant, the standard deviation, or the bound. Layers may be stacked along a first axis.
    scale: Callable[[Sequence[int]], float]

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        if self.distribution == "constant":
            return jnp.full(shape, self.scale(shape), dtype)
        if self.distribution == "normal":
            return self.scale(shape) * jax.random.normal(key, shape, dtype)
        return self.scale(shape) * jax.random.uniform(key, shape, dtype, -1, 1)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        if self.distribution == "constant":
            return np.full(shape, self.scale(shape), np.float32)
        is_normal = self.distribution == "normal"
        values = rng.standard_normal(shape, np.float32) if is_normal else 2 * rng.random(shape, np.float32) - 1
        return values * np.float32(self.scale(shape))


def constant(value: float) -> Initializer:
    return Initializer("constant", lambda _: value)


def normal(deviation: float) -> Initializer:
    return Initializer("normal", lambda _: deviation)


ZEROS, ONES = constant(0), constant(1)
XAVIER = Initializer("uniform", lambda shape: math.sqrt(6 / sum(shape[-2:])))
BY_INPUTS = Initializer("normal", lambda shape: shape[-2] ** -0.5)
BY_WIDTH = Initializer("normal", lambda shape: shape[-1] ** -0.5)


class Annotated(nn.LogicallyPartitioned):
    """Flax's box for logical axis names, which here also keeps the initialiser."""

    initializer: Initializer = struct.field(pytree_node=False, default=ZEROS)


def with_axes(initializer: Initializer, axes: tuple[str | None, ...], compute: Compute) -> Callable[..., Any]:
    if not compute.annotate:
        return initializer
    return lambda *arguments: Annotated(initializer(*arguments), axes, initializer=initializer)


def draw_array(initializer: Initializer, seed: int, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    value = initializer.draw(np.random.default_rng([seed, zlib.crc32(name.encode())]), like.shape)
    return cluster.from_whole(value, like.sharding) if like.sharding else jnp.asarray(value)


def draw_params(annotated: trees.Tree, seed: int, target: trees.Tree | None = None) -> trees.Tree:
    """Random values for `target`, any part of the `annotated` shapes. An array with a sharding is made sharded."""
    boxes = trees.by_name(annotated)
    wanted = trees.by_name(nn.meta.unbox(annotated) if target is None else target)
    return trees.from_names(
        {name: draw_array(boxes[name].initializer, seed, name, like) for name, like in wanted.items()}
    )
