"""Cross-entropies over many outputs, such as a vocabulary. The logits are made a chunk at a time, and made again for
the gradient, so batch x length x outputs is never held."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Integer

from siglip_jax.sharding import gathered, look_up

_MAX_CHUNK, _MIN_CHUNKS = 4096, 4


class Logits(NamedTuple):
    """Stands for `features @ table.T + bias`. The product is in the type of the features."""

    features: Float[Array, "batch *tokens width"]
    table: Float[Array, "outputs width"]
    bias: Float[Array, " outputs"]

    def whole(self) -> Float[Array, "batch *tokens outputs"]:
        precision = "highest" if self.features.dtype == jnp.float32 else None
        rows, table = self.features.reshape(-1, self.features.shape[-1]), self.table.astype(self.features.dtype)
        products = jnp.einsum("rw,ow->ro", rows, table, precision=precision, preferred_element_type=jnp.float32)
        return products.reshape(*self.features.shape[:-1], -1) + self.bias


def count_chunks(outputs: int) -> int:
    return max(-(-outputs // _MAX_CHUNK), _MIN_CHUNKS)


def _over_chunks(function: Callable[..., Any], *logits: Logits, mesh: Mesh | None) -> Any:
    """`function` reduces the last axis of a chunk of each. Its results get a first axis of chunks."""
    outputs = len(logits[0].table)
    count = count_chunks(outputs)
    padding = -outputs % count

    def chunks(own: Logits) -> tuple[Array, Array]:
        table = jnp.pad(gathered(own.table, mesh), ((0, padding), (0, 0))).reshape(count, -1, own.table.shape[1])
        return table, jnp.pad(own.bias, (0, padding), constant_values=-1e30).reshape(count, -1)

    def one(chunk: list[tuple[Array, Array]]) -> Any:
        return function(*(Logits(own.features, *part).whole() for own, part in zip(logits, chunk, strict=True)))

    return jax.lax.map(jax.checkpoint(one, prevent_cse=False), list(map(chunks, logits)))


def _normaliser(logits: Array) -> Array:
    return jax.nn.logsumexp(logits, axis=-1)


def token_losses(
    logits: Logits, targets: Integer[Array, "batch tokens"], *, smoothing: float = 0, mesh: Mesh | None = None
) -> Float[Array, "batch tokens"]:
    """The cross-entropy of each target. A negative one gives zero."""
    ids, table = jnp.maximum(targets, 0), gathered(logits.table, mesh)
    rows, bias = look_up(table, ids, mesh), look_up(logits.bias[:, None], ids, mesh)[..., 0]
    if smoothing:
        rows, bias = rows + smoothing * (table.mean(axis=0) - rows), bias + smoothing * (logits.bias.mean() - bias)
    right = jnp.sum(logits.features * rows.astype(logits.features.dtype).astype(jnp.float32), axis=-1) + bias
    return jnp.where(targets >= 0, jax.nn.logsumexp(_over_chunks(_normaliser, logits, mesh=mesh), axis=0) - right, 0)


def soft_losses(student: Logits, teacher: Logits, *, mesh: Mesh | None = None) -> Float[Array, "batch tokens"]:
    """The cross-entropy of the student's softmax against the teacher's, whose tokens may be one for all."""

    def one(own: Array, taught: Array) -> tuple[Array, Array, Array]:
        return _normaliser(own), _normaliser(taught), jnp.sum(jax.nn.softmax(taught) * own, axis=-1)

    own, taught, expected = _over_chunks(one, student, jax.lax.stop_gradient(teacher), mesh=mesh)
    return jax.nn.logsumexp(own, axis=0) - jnp.sum(jax.nn.softmax(taught, axis=0) * expected, axis=0)
