"""The pre-norm transformer that both towers use.

Products run in the compute type. Norms and softmaxes stay in float32, and by default the residual stream does too.
"""

import dataclasses
import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jaxtyping import Array, Bool, Float, Integer

from siglip_jax.models import layers
from siglip_jax.models.architecture import Tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import normal
from siglip_jax.models.layers import RowKeys, Tokens, dense, fold_keys, layer_norm
from siglip_jax.sharding import shard_rows

# True where a token is real, and False where it is padding.
Mask = Bool[Array, "batch tokens"]

_ALL = slice(None)
_REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def rematerialised(target: Any, remat: str, *, in_loop: bool) -> Any:
    """Outside a loop, XLA has to be kept from merging the second computation with the first."""
    return target if remat == "none" else nn.remat(target, policy=_REMAT_POLICIES[remat], prevent_cse=not in_loop)


def take_token(x: Tokens, position: Integer[Array, " batch"]) -> Float[Array, "batch 1 width"]:
    return jnp.take_along_axis(x, position[:, None, None], axis=1)


def _writes_variables(module: nn.Module) -> bool:
    """As `init` and `capture_intermediates` do. They get no shortcut, so that they see every layer and token."""
    return bool(module.scope) and module.scope.mutable is not False  # type: ignore[union-attr]


def _without_bias(x: Array, kernel: Array, bias: Array, **options: Any) -> list[Array]:
    # A softmax ignores the keys' bias. Its gradient is rounding noise, which Adam would turn into steps of full size.
    return promote_dtype(x, kernel, None, **options)


class Attention(nn.Module):
    """Multi-head attention from `x` to `context`, which for self-attention is `x` again.

    The `mask` has an entry for each token of the context, or for each query with each of those.
    """

    heads: int
    compute: Compute = dataclasses.field(default_factory=Compute)

    @nn.compact
    def __call__(self, x: Tokens, context: Tokens, mask: Mask | None = None, *, causal: bool = False) -> Tokens:
        width, head_width, compute = x.shape[-1], x.shape[-1] // self.heads, self.compute
        inward = functools.partial(dense, features=width, axes=("embed", "heads"), compute=compute)
        query, key, value = inward("query"), inward("key", promote_dtype=_without_bias), inward("value")
        out = dense("out", width, ("heads", "embed"), compute)
        if x.shape[1] == 1 and context.shape[1] > self.heads and not _writes_variables(self):
            return out(self._for_one_query(query(x) * head_width**-0.5, key, value, context, mask))
        parts = query(x), key(context), value(context)
        # The fused kernel takes only these head widths.
        if compute.fused_attention and mask is None and x.shape[1] > 1 and head_width % 8 == 0 and head_width <= 128:
            heads = (part.reshape(*part.shape[:2], self.heads, head_width) for part in parts)
            mixed = layers.attend_fused(*heads, causal=causal, compute=compute).reshape(x.shape)
        else:
            queries, keys, values = (layers.split_heads(part, head_width) for part in parts)
            seen = nn.combine_masks(
                None if mask is None else mask.reshape(len(mask), 1, -1, mask.shape[-1]),
                jnp.tri(x.shape[1], dtype=bool)[None, None] if causal else None,
                dtype=bool,
            )
            mixed = layers.join_heads(layers.attend(queries * head_width**-0.5, keys, values, seen, compute))
        return out(mixed)

    @nn.nowrap
    def _for_one_query(
        self, query: Tokens, key: nn.Dense, value: nn.Dense, context: Tokens, mask: Mask | None
    ) -> Tokens:
        """Both layers are affine, so they can act once for each head, and not once for each token of the context."""
        own_columns = jnp.eye(self.heads, dtype=query.dtype).repeat(query.shape[-1] // self.heads, axis=1)
        origin = jnp.zeros((len(query), self.heads, context.shape[-1]), query.dtype)
        _, transposed = nn.vjp(lambda key, x: key(x), key, origin, vjp_variables=False)
        context, mask = context.astype(query.dtype), None if mask is None else mask[:, None]
        mixed = layers.attend(transposed(query * own_columns)[1], context, context, mask, self.compute)
        return jnp.sum(value(mixed) * own_columns, axis=1, keepdims=True)


class Mlp(nn.Module):
    tower: Tower
    compute: Compute = dataclasses.field(default_factory=Compute)

    @nn.compact
    def __call__(self, x: Tokens, keys: RowKeys | None = None) -> Tokens:
        tower, linear = self.tower, functools.partial(dense, compute=self.compute, bias_init=normal(1e-6))
        hidden = layers.ACTIVATIONS[tower.activation](linear("up", tower.mlp_width, ("embed", "mlp"))(x))
        hidden = layers.dropout(hidden, keys, tower.dropout) if tower.dropout else hidden
        return linear("down", tower.width, ("mlp", "embed"))(hidden)


class Block(nn.Module):
    """Self-attention, cross-attention if the tower has it, and an MLP."""

    tower: Tower
    compute: Compute = dataclasses.field(default_factory=Compute)
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        mask: Mask | None = None,
        context: Tokens | None = None,
        context_mask: Mask | None = None,
        *,
        keys: RowKeys | None = None,
        layer: Any = 0,
        only: Integer[Array, " batch"] | None = None,
    ) -> Tokens:
        """`keys` switch dropout on, and drop-path grows with `layer`. With `only`, just that token is computed."""
        tower, compute, keys = self.tower, self.compute, fold_keys(keys, layer)
        norm = functools.partial(layer_norm, epsilon=tower.norm_epsilon, compute=compute, dtype=compute.dtype)
        attention = functools.partial(Attention, tower.heads, compute)

        def dropped(branch: Tokens, number: int) -> Tokens:
            if tower.dropout:
                branch = layers.dropout(branch, fold_keys(keys, 2 * number), tower.dropout)
            if tower.drop_path:
                rate = tower.drop_path * (layer + 1) / tower.depth
                branch = layers.dropout(branch, fold_keys(keys, 2 * number + 1), rate, whole_rows=True)
            return branch

        x = shard_rows(x, compute.mesh)
        asking = normed = norm("attention_norm")(x)
        if only is not None:
            x, asking = take_token(x, only), take_token(normed, only)
            if self.causal:
                mask = (jnp.arange(normed.shape[1]) <= only[:, None]) & (True if mask is None else mask)
        x += dropped(attention(name="attention")(asking, normed, mask, causal=self.causal and only is None), 0)
        if context is not None:
            x += dropped(attention(name="cross_attention")(norm("cross_attention_norm")(x), context, context_mask), 1)
        x += dropped(Mlp(tower, compute, name="mlp")(norm("mlp_norm")(x), fold_keys(keys, 6)), 2)
        return shard_rows(x, compute.mesh)


def apply_blocks(
    block: Block,
    x: Tokens,
    *arguments: Array | None,
    keys: RowKeys | None = None,
    frozen_layers: int = 0,
    only: Array | None = None,
    between: slice = _ALL,
) -> Tokens:
    """Runs `block` once for each layer under `nn.scan`, so its parameters are stacked along a first axis.

    No gradient enters the lowest `frozen_layers`. With `only`, the result has just that token of each row.
    Only the layers `between` are run.
    """
    compute, depth = block.compute, block.tower.depth

    def run(block: Block, x: Tokens, layers: range, only: Array | None = None) -> Tokens:
        def step(block: Block, x: Tokens, layer: Array) -> tuple[Tokens, None]:
            return block(x, *arguments, keys=keys, layer=layer, only=only), None

        if only is not None:
            return step(block, x, jnp.array(layers[0]))[0]
        return nn.scan(
            rematerialised(step, compute.remat, in_loop=True),
            variable_axes={True: 0},
            split_rngs={True: True},
            # A loop would copy every activation into a stack and out again.
            unroll=len(layers) if compute.unroll else 1,
            metadata_params={nn.PARTITION_NAME: "layers"},
            check_constancy_invariants=False,
        )(block, x, jnp.array(layers))[0]

    def run_in_place(block: Block, x: Tokens, layers: range) -> Tokens:
        def step(block: Block, x: Tokens, layer: Array) -> tuple[Tokens, None]:
            own = functools.partial(jax.tree.map, lambda stacked: jax.lax.stop_gradient(jnp.asarray(stacked))[layer])
            return nn.map_variables(lambda block: block(x, *arguments, keys=keys, layer=layer), True, own)(block), None

        return nn.scan(step, variable_broadcast=True, check_constancy_invariants=False)(block, x, jnp.array(layers))[0]

    def run_part(x: Tokens, layers: range, only: Array | None = None) -> Tokens:
        # Cutting layers off the stack copies their weights. That pays only where their gradient is wanted.
        if (frozen_layers >= depth or between.stop is not None) and only is None:
            return run_in_place(block, x, layers)

        def take(stacked: Array) -> Array:
            part = stacked[layers.start : layers.stop] if only is None else stacked[layers.start]
            return jax.lax.stop_gradient(part) if layers.stop <= frozen_layers else part

        own = functools.partial(run, layers=layers, only=only)
        return nn.map_variables(own, True, functools.partial(jax.tree.map, take))(block, x)

    x = x.astype(jnp.promote_types(compute.residual_dtype, compute.dtype))
    if _writes_variables(block):
        x = run(block, x, range(depth))
        return x if only is None else take_token(x, only)
    # Dropout draws for all tokens, so that a token's does not depend on whether the others are computed.
    first, last, _ = between.indices(depth)
    shortcut = only is not None and keys is None and first < last
    edges = sorted({first, min(frozen_layers, last - shortcut), last - shortcut})
    for start, stop in itertools.pairwise(edges):
        x = run_part(x, range(start, stop))
    if shortcut:
        return run_part(x, range(depth - 1, depth), only)
    return x if only is None else take_token(x, only)
