"""Random starting weights, with big_vision's distributions.

They are drawn on the host, one array at a time. So they depend on the seed and the array's name alone, whatever the
devices and the version of JAX, and nothing has to be compiled for them.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from siglip_jax import cluster, trees


def initial_value(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    module, _, leaf = name.rpartition("/")
    if leaf == "scale":
        return np.ones(shape, np.float32)
    if leaf in ("excess", "gates"):
        return np.zeros(shape, np.float32)
    if leaf == "latents":
        # Small, so that from the start they hold mostly what they have read of the image.
        return rng.standard_normal(shape, np.float32) * np.float32(0.02)
    if leaf == "bias":
        return rng.standard_normal(shape, np.float32) * np.float32(1e-6 if "/mlp/" in module else 0)
    if leaf == "probe" or "/attention/" in module or "/mlp/" in module:
        return (2 * rng.random(shape, np.float32) - 1) * np.float32(math.sqrt(6 / sum(shape[-2:])))  # Xavier's rule.
    # A kernel by its inputs; tokens and positions by their width.
    return rng.standard_normal(shape, np.float32) * np.float32(shape[-2 if leaf == "kernel" else -1] ** -0.5)


def initial_params(target: trees.Tree, seed: int, scalars: dict[str, float] | None = None) -> trees.Tree:
    """Arrays of the shapes in `target`. One that has a sharding there is made sharded."""

    def make(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        value = (
            np.array(scalars[name], np.float32)
            if scalars and name in scalars
            else initial_value(name, like.shape, seed)
        )
        return cluster.from_whole(value, like.sharding) if like.sharding else jnp.asarray(value)

    return trees.from_names({name: make(name, like) for name, like in trees.by_name(target).items()})
