"""The image and text towers: inputs in, unit-length embeddings out."""

import dataclasses
import functools
from typing import Literal

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.architecture import ImageTower, TextTower, Tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.layers import ACTIVATIONS, dense
from siglip_jax.models.transformer import Attention, Mlp, Tokens, apply_blocks, layer_norm

# "pooled" is what the projector reads, "tokens" what the pooling reads, and "hidden" what the final norm reads.
Output = Literal["embedding", "pooled", "tokens", "hidden"]
_table = nn.initializers.normal(0.02)


def unit_length(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """The epsilon is under the root, so that the gradient at zero is finite too."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-16)


def _project(x: Float[Array, "batch width"], tower: Tower, embed_dim: int) -> Float[Array, "batch dim"]:
    # In float32: it costs next to nothing, and the loss multiplies any rounding here by the scale.
    exact = functools.partial(nn.Dense, use_bias=tower.projector_bias, precision="highest")
    if tower.projector == "mlp":
        x = ACTIVATIONS[tower.activation](exact(tower.width, name="projector_hidden")(x))
    if tower.projector != "none":
        x = exact(embed_dim, name="projector")(x)
    return unit_length(x)


class AttentionPool(nn.Module):
    """SigLIP's head: one learned query reads all tokens."""

    tower: Tower
    compute: Compute

    @nn.compact
    def __call__(self, tokens: Tokens) -> Float[Array, "batch width"]:
        probe = self.param("probe", _table, (1, self.tower.width))
        probes = jnp.broadcast_to(probe, (len(tokens), self.tower.width))
        x = Attention(self.tower, self.compute, name="attention").read_once(probes, tokens).astype(jnp.float32)
        return x + Mlp(self.tower, self.compute, name="mlp")(layer_norm(self.tower, "mlp_norm", x))


class ImageEncoder(nn.Module):
    tower: ImageTower
    embed_dim: int
    compute: Compute = dataclasses.field(default_factory=Compute)
    frozen_layers: int = 0

    @nn.compact
    def __call__(self, pixels: Float[Array, "batch side side 3"], output: Output = "embedding") -> Array:
        tower, side = self.tower, self.tower.grid * self.tower.patch_size
        patches = einops.rearrange(
            pixels[:, :side, :side], "b (h i) (w j) c -> b (h w) (i j c)", h=tower.grid, w=tower.grid
        )
        x = dense("patches", patches, tower.width, self.compute.dtype, use_bias=tower.patch_bias)
        only = None
        if tower.pooling == "class_token":
            token = self.param("class_token", _table, (tower.width,))
            only = jnp.zeros(len(x), int) if output in ("embedding", "pooled") else None
            x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, tower.width)), x], axis=1)
        x += self.param("positions", _table, x.shape[1:])
        if tower.input_norm:
            x = layer_norm(tower, "input_norm", x).value
        x = apply_blocks(self, x, tower, self.compute, frozen_layers=self.frozen_layers, only=only)
        if output != "hidden":
            x = layer_norm(tower, "final_norm", x).value
        if output in ("tokens", "hidden"):
            return x
        # A class token is by now the only one left.
        pooled = AttentionPool(tower, self.compute, name="pool")(x) if tower.pooling == "attention" else x.mean(axis=1)
        return pooled if output == "pooled" else _project(pooled, tower, self.embed_dim)


class TextEncoder(nn.Module):
    tower: TextTower
    embed_dim: int
    compute: Compute = dataclasses.field(default_factory=Compute)
    frozen_layers: int = 0

    @nn.compact
    def __call__(self, ids: Integer[Array, "batch length"]) -> Float[Array, "batch dim"]:
        tower = self.tower
        x = jnp.asarray(self.param("tokens", _table, (tower.vocab_size, tower.width)))[ids]
        x += self.param("positions", _table, (tower.length, tower.width))
        if tower.pooling == "last":
            only = jnp.full(len(ids), tower.length - 1)
        else:
            only = jnp.argmax(ids == tower.eos_id if tower.pooling == "eos" else ids, axis=1)
        # Padding is not masked: texts always have the full length, and SigLIP reads the last slot whatever it holds.
        x = apply_blocks(self, x, tower, self.compute, causal=tower.causal, frozen_layers=self.frozen_layers, only=only)
        return _project(layer_norm(tower, "final_norm", x[:, 0]).value, tower, self.embed_dim)
