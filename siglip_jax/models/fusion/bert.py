"""BERT, as BLIP and VisualBERT use it: the shared attention and MLP, with each norm after its residual sum."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Activation, TextTower
from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import BY_INPUTS, BY_WIDTH, Initializer, with_axes
from siglip_jax.models.layers import Tokens, dense, layer_norm
from siglip_jax.models.transformer import Attention, Block, Mask, Mlp, apply_blocks, take_token
from siglip_jax.sharding import gathered, look_up, shard_rows

# For each image, the texts that it is read with.
TextsPerImage = Integer[Array, "images texts length"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertTower(TextTower):
    """It never reads padding, so a text may be padded to any length up to `length`."""

    activation: Activation = "gelu"
    norm_epsilon: float = 1e-12
    vocab_size: int = 30_522
    length: int = 512
    pad_id: int = 0
    token_types: int = 0

    def mask(self, ids: Integer[Array, "batch length"]) -> Mask:
        """All but the padding at the end: [7, 0, 7, 0] gives [1, 1, 1, 0]."""
        return jax.lax.cummax((ids != self.pad_id).astype(jnp.int32), axis=1, reverse=True).astype(bool)


def table(module: Any, name: str, axis: str | None, *shape: int) -> Array:
    """A parameter of `module` whose last axis is the width, whole on every device."""
    axes = (axis, "embed")[-len(shape) :]
    return gathered(
        jnp.asarray(module.param(name, with_axes(BY_WIDTH, axes, module.compute), shape)), module.compute.mesh
    )


class WordEmbeddings(nn.Module):
    """The sum of a token's, a position's and, if the tower has them, the first token type's embeddings."""

    tower: BertTower
    compute: Compute

    def setup(self) -> None:
        tower = self.tower
        self.token_rows = table(self, "tokens", "vocabulary", tower.vocab_size, tower.width)
        self.position_rows = table(self, "positions", "positions", tower.length, tower.width)
        self.first_type = table(self, "types", None, tower.token_types, tower.width)[0] if tower.token_types else 0

    def __call__(self, ids: Integer[Array, "batch length"], first: Any = 0) -> Tokens:
        """`first` is the position of the first token."""
        if ids.ndim != 2 or not 0 < ids.shape[1] <= self.tower.length or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UserError(
                f"This model takes integers of shape (batch, up to {self.tower.length}), as `model.tokenize` gives "
                f"them, not {ids.dtype} of shape {ids.shape}."
            )
        positions = jax.lax.dynamic_slice_in_dim(self.position_rows, first, ids.shape[1])
        return look_up(self.token_rows, ids, self.compute.mesh) + self.first_type + positions


class BertBlock(Block):
    """Self-attention, cross-attention if there is a `context`, and an MLP.

    `x` may have k rows for each row of `context`, side by side. They then share its keys and values.
    """

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        x: Tokens,
        mask: Mask | None = None,
        context: Tokens | None = None,
        context_mask: Mask | None = None,
        *,
        only: Integer[Array, " batch"] | None = None,
        so_far: Tokens | None = None,
        **_: Any,
    ) -> Tokens:
        """With `only`, just that token is computed. In generation, one new token reads this layer's inputs `so_far`."""
        tower, compute = self.tower, self.compute
        norm = functools.partial(layer_norm, epsilon=tower.norm_epsilon, compute=compute, dtype=x.dtype)
        attention = functools.partial(Attention, tower.heads, compute)
        x = shard_rows(x, compute.mesh)
        whole = x if so_far is None else so_far
        x = x if only is None else take_token(x, only)
        x = norm("attention_norm")(x + attention(name="attention")(x, whole, mask, causal=self.causal))
        if context is not None:
            asking = x.reshape(len(context), -1, tower.width)
            read = attention(name="cross_attention")(asking, context, context_mask)
            x = norm("cross_attention_norm")(x + read.reshape(x.shape))
        return shard_rows(norm("mlp_norm")(x + Mlp(tower, compute, name="mlp")(x)), compute.mesh)


class Bert(nn.Module):
    """The norm of the embeddings, and the blocks."""

    tower: BertTower
    compute: Compute
    frozen_layers: int = 0

    @nn.compact
    def __call__(self, x: Tokens, mask: Mask, context: Tokens | None = None, *, only: Array | None = None) -> Tokens:
        x = layer_norm("input_norm", self.tower.norm_epsilon, self.compute)(x)
        block = BertBlock(self.tower, self.compute, name="blocks")
        return apply_blocks(block, x, mask, context, frozen_layers=self.frozen_layers, only=only).astype(jnp.float32)


def head(name: str, features: int, compute: Compute, kernel_init: Initializer = BY_INPUTS) -> nn.Dense:
    """A layer after the blocks. It is in float32, which for one token of each row costs next to nothing."""
    return dense(
        name, features, ("embed", "shared"), dataclasses.replace(compute, dtype="float32"), kernel_init=kernel_init
    )


def first_tokens(rows: Array) -> Integer[Array, " batch"]:
    return jnp.zeros(len(rows), int)


def side_by_side(ids: TextsPerImage) -> Integer[Array, "pairs length"]:
    if ids.ndim != 3:
        raise UserError(f"The ids must have the shape (images, texts for each, length), not {ids.shape}.")
    return ids.reshape(-1, ids.shape[-1])


def log_odds(logits: Float[Array, "*batch 2"], match: int) -> Float[Array, "*batch"]:
    """Of a head with two classes, of which `match` is the one for a matching pair."""
    return logits[..., match] - logits[..., 1 - match]
