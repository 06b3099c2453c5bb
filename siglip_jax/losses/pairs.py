"""What both losses share: which pairs are negatives, and how a batch is spread over a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Integer

from siglip_jax.sharding import replicated, row_sharding
from siglip_jax.tiling import Ring, default_tile_size

# Two rows that agree on every word of any one key are not each other's negatives.
Keys = tuple[Integer[Array, "rows words"], ...]


@dataclasses.dataclass(frozen=True)
class Method:
    """The choices that are fixed when a loss is compiled."""

    ring: Ring
    precision: str

    def dot(self, left: Array, right: Array) -> Array:
        usual = functools.partial(jnp.dot, precision=self.precision)
        if self.precision != "high":
            return usual(left, right)
        # On a TPU "high" is three bfloat16 products. On a GPU it would be TF32, which is 80 times less exact.
        in_three_passes = functools.partial(jnp.dot, precision="BF16_BF16_F32_X3")
        return jax.lax.platform_dependent(left, right, cuda=in_three_passes, default=usual)


def are_negatives(row_keys: Keys, column_keys: Keys) -> Bool[Array, "rows columns"]:
    def differ(rows: Array, columns: Array) -> Array:
        words = (rows[:, word, None] != columns[None, :, word] for word in range(rows.shape[1]))
        return functools.reduce(jnp.logical_or, words)

    return functools.reduce(jnp.logical_and, map(differ, row_keys, column_keys))


def batch_loss(
    mean_loss: Callable[..., Float[Array, ""]],
    images: ArrayLike,
    texts: ArrayLike,
    scalars: tuple[ArrayLike, ...],
    keys: tuple[ArrayLike | None, ...],
    *,
    mesh: Mesh | None,
    precision: str,
    tile_size: int | None,
    numbers: Array | None = None,
) -> Float[Array, ""]:
    """Runs `mean_loss(method, images, texts, keys, *scalars)` on each device's rows, and averages.

    With `numbers`, the images are those rows alone, a run of each device's. `mean_loss` is told the `first` of them.
    """
    shape = np.shape(images if numbers is None else texts)
    if len(shape) != 2 or shape != np.shape(texts) or not shape[0]:
        raise ValueError(f"Both embeddings must have one shape (B, d) with B > 0, not {shape} and {np.shape(texts)}.")
    if mesh is not None and shape[0] % mesh.size:
        raise ValueError(f"A batch of {shape[0]} rows cannot be split evenly over the mesh's {mesh.size} devices.")
    words = tuple(_key_words(key, shape[0]) for key in keys if key is not None)
    ring = Ring.on(mesh, tile_size or default_tile_size())
    return _batch_loss(mean_loss, Method(ring, precision), mesh, (images, texts, words, numbers), scalars)


def _key_words(key: Any, rows: int) -> Any:
    if not isinstance(key, jax.Array):
        key = np.ascontiguousarray(key)
    if key.ndim not in (1, 2) or len(key) != rows or not jnp.issubdtype(key.dtype, jnp.integer):
        raise ValueError(f"Keys must be integers of shape ({rows},) or ({rows}, words), not {key.dtype}{key.shape}.")
    key = key.reshape(rows, -1)
    # JAX would drop the upper half of a 64-bit hash.
    return key.view(np.uint32) if key.dtype.itemsize == 8 else key


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _batch_loss(mean_loss: Callable[..., Array], method: Method, mesh: Mesh | None, rows: Any, scalars: Any) -> Array:
    dtype = jnp.promote_types(rows[0].dtype, jnp.float32)

    def on_one_device(rows: Any, scalars: Any) -> Array:
        images, texts, keys, numbers = rows
        # A row's own number is one more key: it takes the diagonal out of the negatives.
        keys = (method.ring.row_numbers(len(texts))[:, None], *keys)
        scalars = [jnp.asarray(scalar, dtype).reshape(()) for scalar in scalars]
        offset = {} if numbers is None else {"first": numbers[0] % len(texts)}
        return mean_loss(method, images.astype(dtype), texts.astype(dtype), keys, *scalars, **offset)

    if mesh is None:
        return on_one_device(rows, scalars)
    if AxisType.Explicit in mesh.axis_types:
        rows = jax.sharding.reshard(rows, row_sharding(mesh))
        scalars = jax.sharding.reshard(scalars, replicated(mesh))
    split = P(mesh.axis_names)

    def mean_over_devices(rows: Any, scalars: Any) -> Array:
        return jax.lax.pmean(on_one_device(rows, scalars), mesh.axis_names)

    return jax.shard_map(mean_over_devices, mesh=mesh, in_specs=(split, P()), out_specs=P(), check_vma=False)(
        rows, scalars
    )
