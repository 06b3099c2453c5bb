"""The pre-norm transformer that both towers use.

Products run in the compute type. The residual stream, norms and softmaxes stay in float32.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.architecture import Tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.layers import ACTIVATIONS, Affine, LayerNorm, Linear, Normed, attend, dense
from siglip_jax.sharding import shard_rows

Tokens = Float[Array, "batch tokens width"]

_REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def layer_norm(tower: Tower, name: str, x: Array) -> Normed:
    return LayerNorm(tower.norm_epsilon, name=name)(x)


def take_token(x: Tokens, place: Integer[Array, " batch"]) -> Float[Array, "batch width"]:
    return jnp.take_along_axis(x, place[:, None, None], axis=1)[:, 0]


class Attention(nn.Module):
    """A query's shares add up to one. So the key's bias has no effect, and the value's joins that of the output."""

    tower: Tower
    compute: Compute

    @nn.compact
    def _layers(self) -> list[Affine]:
        return [Linear(name=name)(self.tower.width, self.tower.width) for name in ("query", "key", "value", "out")]

    def __call__(self, normed: Normed, *, tokens: int, causal: bool) -> Float[Array, "rows width"]:
        """Self-attention, among each run of `tokens` rows."""
        dtype, heads, head_width = self.compute.dtype, self.tower.heads, self.tower.width // self.tower.heads
        *inward, out = self._layers()
        x, (query, key, value) = normed.feed(*inward)
        queries, keys, values = (
            layer.apply(x, dtype).reshape(-1, tokens, heads, head_width)
            for layer in (query, Affine(key.kernel), Affine(value.kernel))
        )
        # The fused kernel takes only these head widths.
        if self.compute.fused_attention and head_width % 8 == 0 and head_width <= 128:
            mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=causal, implementation="cudnn")
        else:
            queries, keys, values = (part.swapaxes(1, 2) for part in (queries * head_width**-0.5, keys, values))
            mixed = attend(queries, keys, values, jnp.tri(tokens, dtype=bool) if causal else None).swapaxes(1, 2)
        return out.after_shift(value.bias).apply(mixed.reshape(x.shape), dtype)

    def read_once(self, asking: Float[Array, "batch width"], x: Tokens, visible: Array | None = None) -> Array:
        """With one query, the key and value projections move to its side, and no token is projected."""
        dtype, shape = self.compute.dtype, (-1, self.tower.heads, self.tower.width // self.tower.heads)
        query, key, value, out = self._layers()
        x, to_key, to_value = x.astype(dtype), *(layer.kernel.astype(dtype).reshape(shape) for layer in (key, value))
        direction = jnp.einsum("bhd,whd->bhw", query.apply(asking, dtype).reshape(shape), to_key)
        scores = jnp.einsum("bhw,btw->bht", direction, x, preferred_element_type=jnp.float32) * shape[-1] ** -0.5
        shares = jax.nn.softmax(scores, where=None if visible is None else visible[:, None]).astype(dtype)
        mixed = jnp.einsum("bhw,whd->bhd", jnp.einsum("bht,btw->bhw", shares, x), to_value)
        return out.after_shift(value.bias).apply(mixed.reshape(asking.shape), dtype)


class Mlp(nn.Module):
    tower: Tower
    compute: Compute

    @nn.compact
    def __call__(self, normed: Normed) -> Float[Array, "rows width"]:
        x, (up,) = normed.feed(Linear(name="up")(self.tower.width, self.tower.mlp_width))
        hidden = ACTIVATIONS[self.tower.activation](up.apply(x, self.compute.dtype))
        return dense("down", hidden, self.tower.width, self.compute.dtype)


class Block(nn.Module):
    tower: Tower
    compute: Compute
    causal: bool

    @nn.compact
    def __call__(self, x: Tokens, only: Integer[Array, " batch"] | None = None) -> Tokens:
        """With `only`, just that token of each row is computed."""
        batch, tokens, width = x.shape
        x, attention = shard_rows(x, self.compute.mesh), Attention(self.tower, self.compute, name="attention")
        rows = x.reshape(-1, width)
        normed = layer_norm(self.tower, "attention_norm", rows)
        if only is None:
            rows += attention(normed, tokens=tokens, causal=self.causal)
        else:
            visible = jnp.arange(tokens) <= only[:, None] if self.causal else None
            read = normed.value.reshape(x.shape)
            rows = take_token(x, only) + attention.read_once(take_token(read, only), read, visible)
        rows += Mlp(self.tower, self.compute, name="mlp")(layer_norm(self.tower, "mlp_norm", rows))
        return shard_rows(rows.reshape(batch, -1, width), self.compute.mesh)


def rematerialised(layer: Callable[..., Any], remat: str, *, in_loop: bool) -> Callable[..., Any]:
    """Outside a loop, XLA has to be kept from merging the second computation with the first."""
    return layer if remat == "none" else jax.checkpoint(layer, policy=_REMAT_POLICIES[remat], prevent_cse=not in_loop)


def apply_blocks(
    owner: nn.Module,
    x: Tokens,
    tower: Tower,
    compute: Compute,
    *,
    causal: bool = False,
    frozen_layers: int = 0,
    only: Array | None = None,
) -> Tokens:
    """Runs the blocks, whose parameters `owner` holds stacked along a first axis.

    The lowest `frozen_layers` are a stack of their own, so that no backward pass runs through them. If `only` one token
    of each row is read afterwards, the last layer computes no other, and the result has that one token.
    """
    block, x = Block(tower, compute, causal, parent=None), x.astype(jnp.float32)

    def init(key: Array, depth: int) -> Any:
        single = Block(tower, Compute(), causal, parent=None)
        return jax.vmap(lambda key: single.init(key, jnp.zeros((1, 1, tower.width)))["params"])(
            jax.random.split(key, depth)
        )

    @jax.jit  # So that it is traced once.
    def layer(x: Tokens, params: Any, only: Array | None = None) -> Tokens:
        return jnp.asarray(block.apply({"params": params}, x, only))

    depths = {"frozen_blocks": frozen_layers, "blocks": tower.depth - frozen_layers}
    stacks = [
        owner.param(name, init, depth) if owner.is_initializing() else owner.get_variable("params", name)
        for name, depth in depths.items()
        if depth
    ]
    if compute.remat == "none":
        # Unrolled, since a loop would copy every activation into a stack and out again.
        *lower, last = (params for stack in stacks for params in unstacked(stack))
        for params in lower:
            x = layer(x, params)
        return layer(x, last, only)
    if only is not None:
        last = jax.tree.map(lambda stacked: stacked[-1], stacks[-1])
        stacks[-1] = jax.tree.map(lambda stacked: stacked[:-1], stacks[-1])
    step = rematerialised(lambda x, params: (layer(x, params), None), compute.remat, in_loop=True)
    for stack in stacks:
        x, _ = jax.lax.scan(step, x, stack)
    return x if only is None else layer(x, last, only)


def unstacked(stack: Any) -> list[Any]:
    """Each layer's parameters. A loaded model holds them so, since slicing would copy them all in every pass."""
    if isinstance(stack, list):
        return stack
    leaves, structure = jax.tree.flatten(stack)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]
