"""What all models share below the level of a block: Flax's dense layers and norms, activations, attention, dropout."""

import functools
from collections.abc import Callable
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import ONES, XAVIER, ZEROS, Initializer, with_axes
from siglip_jax.models.lora import AdaptedDense
from siglip_jax.sharding import gathered, shard_rows

Tokens = Float[Array, "batch tokens width"]
# A random key for each row, so that a row's dropout does not depend on which rows share its batch.
RowKeys = UInt32[Array, "batch 2"]


def _dot_over_rows(mesh: Any, x: Array, kernel: Array, _: Any, **options: Any) -> Array:
    # With two batch axes, XLA would copy the activations transposed to find the kernel's gradient.
    rows = jax.lax.dot_general(x.reshape(-1, x.shape[-1]), gathered(kernel, mesh), (((1,), (0,)), ((), ())), **options)
    return rows.reshape(*x.shape[:-1], kernel.shape[-1])


def dense(
    name: str,
    features: int,
    axes: tuple[str, str],
    compute: Compute,
    *,
    kernel_init: Initializer = XAVIER,
    bias_init: Initializer = ZEROS,
    **options: Any,
) -> nn.Dense:
    options = {"dtype": compute.dtype, "precision": compute.precision} | options
    return (AdaptedDense if compute.adapters else nn.Dense)(
        features,
        kernel_init=with_axes(kernel_init, axes, compute),
        bias_init=with_axes(bias_init, axes[1:], compute),
        dot_general=functools.partial(_dot_over_rows, compute.mesh),
        name=name,
        **options,
    )


# Only its input and each row's statistics are kept for the backward pass.
_RecomputedLayerNorm = nn.remat(
    nn.LayerNorm, policy=lambda primitive, *_, **__: primitive.name in ("reduce_sum", "rsqrt")
)


def layer_norm(name: str, epsilon: float, compute: Compute, dtype: Any = jnp.float32) -> nn.LayerNorm:
    """Its statistics are in float32, whatever the `dtype` of its result."""
    return _RecomputedLayerNorm(
        epsilon,
        dtype=dtype,
        scale_init=with_axes(ONES, ("embed",), compute),
        bias_init=with_axes(ZEROS, ("embed",), compute),
        name=name,
    )


class RmsNorm(nn.Module):
    epsilon: float
    compute: Compute
    # Gemma stores the gain less one, which `nn.RMSNorm` cannot.
    offset: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x, (name, start) = x.astype(jnp.float32), ("excess", ZEROS) if self.offset else ("scale", ONES)
        gain = self.param(name, with_axes(start, ("embed",), self.compute), x.shape[-1:]).astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * (gain + self.offset)


def _recomputed(activation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """In float32, and with only its input kept for the backward pass."""
    return jax.checkpoint(lambda x: activation(x.astype(jnp.float32)).astype(x.dtype))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": _recomputed(jax.nn.gelu),
    "gelu": _recomputed(functools.partial(jax.nn.gelu, approximate=False)),
    "quick_gelu": _recomputed(lambda x: x * jax.nn.sigmoid(1.702 * x)),
    "silu": jax.nn.silu,
}


def split_heads(x: Tokens, head_width: int) -> Float[Array, "batch heads tokens head"]:
    return einops.rearrange(x, "b t (h d) -> b h t d", d=head_width)


def join_heads(x: Float[Array, "batch heads tokens head"]) -> Tokens:
    return einops.rearrange(x, "b h t d -> b t (h d)")


def attend(
    queries: Float[Array, "*heads queries head"],
    keys: Float[Array, "*heads keys head"],
    values: Float[Array, "*heads keys head"],
    mask: Bool[Array, "*#heads #queries keys"] | None,
    compute: Compute,
    *,
    cap: float | None = None,
) -> Float[Array, "*heads queries head"]:
    """The queries come already scaled. One that may see no key reads the mean of all values."""
    product = functools.partial(jnp.einsum, precision=compute.precision)
    scores = product("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32)
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    scores = scores if mask is None else jnp.where(mask, scores, -1e30)
    with jax.softmax_custom_jvp(True):  # The backward pass then keeps one array of attention weights, and not two.
        weights = jax.nn.softmax(scores)
    return product("...qk,...kd->...qd", weights.astype(values.dtype), values)


def attend_fused(
    queries: Float[Array, "batch queries heads head"],
    keys: Float[Array, "batch keys heads head"],
    values: Float[Array, "batch keys heads head"],
    *,
    causal: bool,
    compute: Compute,
) -> Float[Array, "batch queries heads head"]:
    """By cuDNN's kernel, whose gradient JAX refuses for an odd length. So that is padded, and the added key hidden."""
    padded = [jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (queries, keys, values)]
    lengths = {}
    if keys.shape[1] % 2 and not causal:
        counts = {"query_seq_lengths": padded[0].shape[1], "key_value_seq_lengths": keys.shape[1]}
        lengths = {name: shard_rows(jnp.full(len(keys), n, jnp.int32), compute.mesh) for name, n in counts.items()}
    return _cudnn_attention(*padded, is_causal=causal, **lengths)[:, : queries.shape[1]]


_cudnn_attention: Callable[..., Array] = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def fold_keys(keys: RowKeys | None, number: Any) -> RowKeys | None:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def dropout(x: Array, keys: RowKeys | None, rate: Any, *, whole_rows: bool = False) -> Array:
    """Without `keys` it does nothing. With `whole_rows`, it is drop-path."""
    if keys is None:
        return x
    shape = (1,) * (x.ndim - 1) if whole_rows else x.shape[1:]
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(keys)
    return jnp.where(kept, x / (1 - rate), 0).astype(x.dtype)
