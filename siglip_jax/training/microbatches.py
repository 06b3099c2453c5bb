"""Exact gradients with the activations of one microbatch at a time."""

from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from siglip_jax import sharding


def _cut(rows: Any, count: int, mesh: Any) -> Any:
    def cut(array: Array) -> Array:
        # A microbatch takes some rows from every device, so no row moves.
        parts = einops.rearrange(array, "(d k m) ... -> k (d m) ...", d=mesh.size if mesh else 1, k=count)
        return sharding.shard_rows(parts, mesh, axis=1)

    return jax.tree.map(cut, rows)


def in_microbatches(function: Callable[[Any], Array], rows: Any, count: int, mesh: Any) -> Array:
    """`function(rows)` for a function that treats each row alone.

    Under `grad`, the forward pass keeps only the outputs. The backward pass then runs each microbatch again and pulls
    back its slice of the outputs' gradient, so the result is exact. Where no gradient flows, nothing is run again.
    """
    if count == 1:
        return function(rows)
    outputs = jax.lax.map(jax.checkpoint(function, prevent_cse=False), _cut(rows, count, mesh))
    outputs = sharding.shard_rows(outputs, mesh, axis=1)
    return sharding.shard_rows(
        einops.rearrange(outputs, "k (d m) ... -> (d k m) ...", d=mesh.size if mesh else 1), mesh
    )


def sum_over_microbatches(
    function: Callable[[Any, Any], Array], params: Any, rows: Any, count: int, mesh: Any
) -> Array:
    """`function(params, rows)` for a function that is a sum over rows, whose gradient needs no second pass."""
    if count == 1:
        return function(params, rows)
    fixed = jax.lax.stop_gradient(params)

    def add(totals: Any, some: Any) -> tuple[Any, None]:
        return optax.tree.add(totals, jax.value_and_grad(function)(fixed, some)), None

    (value, gradient), _ = jax.lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(fixed)), _cut(rows, count, mesh))
    # This adds zero, and hands the gradient to `grad`.
    return value + sum(jax.tree.leaves(jax.tree.map(lambda g, p, q: jnp.sum(g * (p - q)), gradient, params, fixed)))
