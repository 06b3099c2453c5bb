"""The Perceiver Resampler, and the gated layers through which a frozen decoder reads its latents."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.language.architecture import Decoder, Resampler
from siglip_jax.models.language.decoder import GatedMlp, join_heads, norm, split_heads
from siglip_jax.models.language.masks import visible_latents
from siglip_jax.models.layers import LayerNorm, attend, dense
from siglip_jax.models.transformer import Tokens


def _layer_norm(name: str, x: Array) -> Array:
    return LayerNorm(1e-5, name=name)(x).value


class CrossAttention(nn.Module):
    heads: int
    head_width: int
    dtype: str

    @nn.compact
    def __call__(self, x: Tokens, read: Tokens, visible: Array | None = None) -> Tokens:
        linear = functools.partial(dense, dtype=self.dtype, use_bias=False)
        queries, keys, values = (
            split_heads(linear(name, inputs, self.heads * self.head_width), self.head_width)
            for name, inputs in (("query", x), ("key", read), ("value", read))
        )
        return linear("out", join_heads(attend(queries * self.head_width**-0.5, keys, values, visible)), x.shape[-1])


class ResamplerLayer(nn.Module):
    resampler: Resampler
    dtype: str

    @nn.compact
    def __call__(self, latents: Tokens, features: Tokens) -> Tokens:
        normed, width = _layer_norm("latent_norm", latents), latents.shape[-1]
        both = jnp.concatenate([_layer_norm("feature_norm", features), normed], axis=1)
        attention = CrossAttention(self.resampler.heads, self.resampler.head_width, self.dtype, name="attention")
        latents += attention(normed, both)
        hidden = dense("up", _layer_norm("mlp_norm", latents), 4 * width, self.dtype, use_bias=False)
        return latents + dense("down", jax.nn.relu(hidden), width, self.dtype, use_bias=False)


class PerceiverResampler(nn.Module):
    resampler: Resampler
    dtype: str

    @nn.compact
    def __call__(self, features: Float[Array, "views patches width"]) -> Float[Array, "views latents width"]:
        learned = self.param("latents", nn.initializers.normal(), (self.resampler.latents, features.shape[-1]))
        latents = jnp.broadcast_to(learned.astype(jnp.float32), (len(features), *learned.shape))
        for number in range(self.resampler.depth):
            latents = ResamplerLayer(self.resampler, self.dtype, name=str(number))(latents, features)
        return _layer_norm("final_norm", latents)


class GatedLayer(nn.Module):
    """Both gates start at zero, so the untrained model is the language model."""

    decoder: Decoder
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, x: Tokens, latents: Float[Array, "batch views latents width"], view: Integer[Array, "batch tokens"]
    ) -> Tokens:
        decoder = self.decoder
        attention_gate, mlp_gate = jnp.tanh(self.param("gates", nn.initializers.zeros, (2,)).astype(jnp.float32))
        read = CrossAttention(decoder.heads, decoder.head_width, self.dtype, name="attention")(
            norm(decoder, "attention_norm", x),
            latents.reshape(len(latents), -1, latents.shape[-1]),
            visible_latents(view, *latents.shape[1:3])[:, None],
        )
        x += attention_gate * jnp.where(view[..., None] >= 0, read, 0)
        return x + mlp_gate * GatedMlp(decoder, self.dtype, name="mlp")(norm(decoder, "mlp_norm", x))
