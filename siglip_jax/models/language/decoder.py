"""A decoder of the Llama family or of Gemma 1 to 3, with its cache of keys and values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import BY_WIDTH, with_axes
from siglip_jax.models.language.architecture import Decoder, Rotary
from siglip_jax.models.language.masks import Positions, visible
from siglip_jax.models.layers import ACTIVATIONS, RmsNorm, Tokens, attend, dense, join_heads, split_heads
from siglip_jax.models.transformer import rematerialised
from siglip_jax.sharding import gathered, platform_of

# A longer prompt attends in pieces, so that its scores take memory in proportion to its length.
_QUERIES_AT_ONCE = 2048
_FEW_ROWS = 64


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

    new: Positions
    known: Positions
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


def norm(decoder: Decoder, compute: Compute, name: str | None = None) -> RmsNorm:
    return RmsNorm(decoder.norm_epsilon, compute, offset=decoder.gemma_norms, name=name)


class GatedMlp(nn.Module):
    decoder: Decoder
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        decoder, linear = (
            self.decoder,
            functools.partial(dense, compute=self.compute, use_bias="mlp" in self.decoder.biases),
        )
        gate, up = (linear(name, decoder.mlp_width, ("embed", "mlp"))(x) for name in ("gate", "up"))
        return linear("down", decoder.width, ("mlp", "embed"))(ACTIVATIONS[decoder.activation](gate) * up)


class SelfAttention(nn.Module):
    decoder: Decoder
    compute: Compute
    is_local: bool
    bidirectional: bool

    @nn.compact
    def __call__(self, x: Tokens, context: Context, cache: Cache | None) -> tuple[Tokens, Cache | None]:
        decoder, compute = self.decoder, self.compute

        def project(name: str, heads: int) -> Array:
            wide = dense(
                name, heads * decoder.head_width, ("embed", "heads"), compute, use_bias=name in decoder.biases
            )(x)
            own = split_heads(wide, decoder.head_width)
            if name == "value":
                return own
            own = norm(decoder, compute, f"{name}_norm")(own) if decoder.norms_on_heads else own
            own = rotate(own, context.new.position, decoder.local_rotary if self.is_local else decoder.rotary)
            return (own * (decoder.query_scale if name == "query" else 1)).astype(compute.dtype)

        keys, values = (jax.lax.collapse(project(name, decoder.key_heads), 0, 2) for name in ("key", "value"))
        known = Cache(keys.mT, values)
        if cache is not None:
            cache = known = Cache(
                jax.lax.dynamic_update_slice_in_dim(cache.keys, known.keys, context.start, axis=2),
                jax.lax.dynamic_update_slice_in_dim(cache.values, known.values, context.start, axis=1),
            )
        mixed = self._attend(project("query", decoder.heads), known, context)
        out = dense("out", decoder.width, ("heads", "embed"), compute, use_bias="out" in decoder.biases)
        return out(join_heads(mixed)), cache

    @nn.nowrap
    def _attend(self, queries: Float[Array, "batch heads tokens head"], known: Cache, context: Context) -> Array:
        window, group = self.decoder.window if self.is_local else None, self.decoder.heads // self.decoder.key_heads

        def read(queries: Array, positions: Positions) -> Array:
            seen = visible(positions, context.known, bidirectional=self.bidirectional, window=window)
            # Heads that share their keys count as more queries, so the keys are not repeated.
            grouped = einops.rearrange(queries, "b (h g) t d -> (b h) (g t) d", g=group)
            each = einops.repeat(seen, "b t k -> (b h) (g t) k", h=len(grouped) // len(seen), g=group)
            mixed = attend(grouped, known.keys.mT, known.values, each, self.compute, cap=self.decoder.attention_cap)
            return mixed.reshape(queries.shape)

        if queries.shape[2] <= _QUERIES_AT_ONCE:
            return read(queries, context.new)
        by_token = queries.transpose(2, 0, 1, 3)[..., None, :], jax.tree.map(lambda x: x.T[..., None], context.new)
        mixed = jax.lax.map(lambda one: read(*one), by_token, batch_size=_QUERIES_AT_ONCE // 4)
        return mixed[..., 0, :].transpose(1, 2, 0, 3)


class DecoderLayer(nn.Module):
    decoder: Decoder
    compute: Compute
    is_local: bool = False
    bidirectional: bool = False

    @nn.compact
    def __call__(self, x: Tokens, context: Context, cache: Cache | None = None) -> tuple[Tokens, Cache | None]:
        decoder, named = self.decoder, functools.partial(norm, self.decoder, self.compute)
        attention = SelfAttention(decoder, self.compute, self.is_local, self.bidirectional, name="attention")
        read, cache = attention(named("attention_norm")(x), context, cache)
        x += named("after_attention_norm")(read) if decoder.norms_after_branches else read
        change = GatedMlp(decoder, self.compute, name="mlp")(named("mlp_norm")(x))
        return x + (named("after_mlp_norm")(change) if decoder.norms_after_branches else change), cache


# So that layers of one kind are traced once.
_JittedLayer = nn.jit(DecoderLayer)


class Numbered(nn.Module):
    """Layers with parameters of their own, named by number. `make` takes the number, and the keyword `name`."""

    make: Callable[..., nn.Module]
    remat: str

    @nn.compact
    def __call__(self, number: int, *inputs: Any) -> Any:
        run = rematerialised(lambda layer, *inputs: layer(*inputs), self.remat, in_loop=False)
        return run(self.make(number, name=str(number)), *inputs)


class LanguageDecoder(nn.Module):
    """Its layers are not stacked: slicing a stack would copy every weight for every token that is generated."""

    decoder: Decoder
    compute: Compute
    bidirectional: bool = False

    def setup(self) -> None:
        decoder, compute, bidirectional = self.decoder, self.compute, self.bidirectional

        def layer(number: int, name: str) -> DecoderLayer:
            return _JittedLayer(decoder, compute, number in decoder.local_layers, bidirectional, name=name)

        table = with_axes(BY_WIDTH, ("vocabulary", "embed"), compute), (decoder.vocab_size, decoder.width)
        self.tokens = self.param("tokens", *table)
        self.output = self.tokens if decoder.tied else self.param("output", *table)
        self.layers, self.final_norm = Numbered(layer, compute.remat), norm(decoder, compute)

    def embed(self, ids: Integer[Array, "batch tokens"]) -> Tokens:
        words = jnp.take(gathered(self.tokens, self.compute.mesh), ids, axis=0, mode="clip").astype(jnp.float32)
        return words * self.decoder.width**0.5 if self.decoder.gemma_norms else words

    def logits(self, x: Tokens) -> Float[Array, "batch tokens vocabulary"]:
        compute, cap = self.compute, self.decoder.logit_cap
        rows, table = (own.astype(compute.dtype) for own in (self.final_norm(x.reshape(-1, x.shape[-1])), self.output))
        product = functools.partial(jnp.einsum, precision=compute.precision, preferred_element_type=jnp.float32)
        table = gathered(table, compute.mesh)
        platform = platform_of(compute.mesh) if compute.mesh else jax.default_backend()
        if 1 < len(rows) <= _FEW_ROWS and platform == "cpu":
            # A CPU's product first copies its right operand into blocks, which takes as long as the rest for few rows.
            # The barriers keep XLA from turning it round again.
            logits = jax.lax.optimization_barrier(product("vw,wr->vr", table, jax.lax.optimization_barrier(rows.T))).T
        else:
            logits = product("rw,vw->rv", rows, table)
        return (cap * jnp.tanh(logits / cap) if cap else logits).reshape(*x.shape[:-1], -1)
