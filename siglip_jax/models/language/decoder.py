"""One layer of the Llama family or of Gemma 3, with its cache of keys and values."""

from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from siglip_jax.models.language.architecture import Decoder, Rotary
from siglip_jax.models.language.masks import Places, visible
from siglip_jax.models.layers import ACTIVATIONS, RmsNorm, attend, dense
from siglip_jax.models.transformer import Tokens

# A longer prompt attends in pieces, so that its scores take memory in proportion to its length.
_QUERIES_AT_ONCE = 2048


class Cache(NamedTuple):
    """Rows and heads share an axis. With a reshape between its update and its use, XLA copies it for every token."""

    # Transposed, as the product with the queries reads them.
    keys: Float[Array, "batch*key_heads head capacity"]
    values: Float[Array, "batch*key_heads capacity head"]

    def extended(self, slots: int) -> "Cache":
        keep, grow = (0, 0), (0, slots)
        return Cache(jnp.pad(self.keys, (keep, keep, grow)), jnp.pad(self.values, (keep, grow, keep)))


class Context(NamedTuple):
    """Where the new tokens lie, and all those that they may attend to."""

    new: Places
    known: Places
    # The slot of the cache that takes the first new token.
    start: Any = 0


def frequencies(rotary: Rotary, head_width: int) -> Float[np.ndarray, " half"]:
    plain = rotary.base ** (-np.arange(0, head_width, 2) / head_width)
    kept = np.zeros_like(plain)
    if rotary.wavelengths:
        short, long = rotary.wavelengths
        kept = np.clip((plain / (2 * np.pi) - 1 / long) / (1 / short - 1 / long), 0, 1)
    return (plain * (kept + (1 - kept) / rotary.factor)).astype(np.float32)


def rotate(
    x: Float[Array, "batch heads tokens head"], position: Integer[Array, "batch tokens"], rotary: Rotary
) -> Array:
    angles = position[:, None, :, None] * frequencies(rotary, x.shape[-1])
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def norm(decoder: Decoder, name: str, x: Array) -> Array:
    return RmsNorm(decoder.norm_epsilon, offset=decoder.gemma_norms, name=name)(x)


def split_heads(x: Tokens, head_width: int) -> Float[Array, "batch heads tokens head"]:
    return einops.rearrange(x, "b t (h d) -> b h t d", d=head_width)


def join_heads(x: Float[Array, "batch heads tokens head"]) -> Tokens:
    return einops.rearrange(x, "b h t d -> b t (h d)")


class GatedMlp(nn.Module):
    decoder: Decoder
    dtype: str

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        decoder, use_bias = self.decoder, "mlp" in self.decoder.biases
        gate, up = (dense(name, x, decoder.mlp_width, self.dtype, use_bias=use_bias) for name in ("gate", "up"))
        return dense("down", ACTIVATIONS[decoder.activation](gate) * up, decoder.width, self.dtype, use_bias=use_bias)


class SelfAttention(nn.Module):
    decoder: Decoder
    dtype: str
    is_local: bool
    bidirectional: bool

    @nn.compact
    def __call__(self, x: Tokens, context: Context, cache: Cache | None) -> tuple[Tokens, Cache | None]:
        decoder = self.decoder

        def project(name: str, heads: int) -> Array:
            wide = dense(name, x, heads * decoder.head_width, self.dtype, use_bias=name in decoder.biases)
            own = split_heads(wide, decoder.head_width)
            if name == "value":
                return own
            own = norm(decoder, f"{name}_norm", own) if decoder.gemma_norms else own
            own = rotate(own, context.new.position, decoder.local_rotary if self.is_local else decoder.rotary)
            return (own * (decoder.query_scale if name == "query" else 1)).astype(self.dtype)

        keys, values = (jax.lax.collapse(project(name, decoder.key_heads), 0, 2) for name in ("key", "value"))
        known = Cache(keys.mT, values)
        if cache is not None:
            cache = known = Cache(
                jax.lax.dynamic_update_slice_in_dim(cache.keys, known.keys, context.start, axis=2),
                jax.lax.dynamic_update_slice_in_dim(cache.values, known.values, context.start, axis=1),
            )
        mixed = self._attend(project("query", decoder.heads), known, context)
        return dense("out", join_heads(mixed), decoder.width, self.dtype, use_bias="out" in decoder.biases), cache

    def _attend(self, queries: Float[Array, "batch heads tokens head"], known: Cache, context: Context) -> Array:
        window, group = self.decoder.window if self.is_local else None, self.decoder.heads // self.decoder.key_heads

        def read(queries: Array, places: Places) -> Array:
            seen = visible(places, context.known, bidirectional=self.bidirectional, window=window)
            # Heads that share their keys count as more queries, so the keys are not repeated.
            grouped = einops.rearrange(queries, "b (h g) t d -> (b h) (g t) d", g=group)
            each = einops.repeat(seen, "b t k -> (b h) (g t) k", h=len(grouped) // len(seen), g=group)
            return attend(grouped, known.keys.mT, known.values, each).reshape(queries.shape)

        if queries.shape[2] <= _QUERIES_AT_ONCE:
            return read(queries, context.new)
        by_token = queries.transpose(2, 0, 1, 3)[..., None, :], jax.tree.map(lambda x: x.T[..., None], context.new)
        mixed = jax.lax.map(lambda one: read(*one), by_token, batch_size=_QUERIES_AT_ONCE // 4)
        return mixed[..., 0, :].transpose(1, 2, 0, 3)


class DecoderLayer(nn.Module):
    decoder: Decoder
    dtype: str = "float32"
    is_local: bool = False
    bidirectional: bool = False

    @nn.compact
    def __call__(self, x: Tokens, context: Context, cache: Cache | None = None) -> tuple[Tokens, Cache | None]:
        decoder = self.decoder
        attention = SelfAttention(decoder, self.dtype, self.is_local, self.bidirectional, name="attention")
        read, cache = attention(norm(decoder, "attention_norm", x), context, cache)
        x += norm(decoder, "after_attention_norm", read) if decoder.gemma_norms else read
        change = GatedMlp(decoder, self.dtype, name="mlp")(norm(decoder, "mlp_norm", x))
        return x + (norm(decoder, "after_mlp_norm", change) if decoder.gemma_norms else change), cache
