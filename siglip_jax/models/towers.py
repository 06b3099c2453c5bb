"""The image and text towers: inputs in, and unit-length embeddings and tokens out."""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple, get_args

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.errors import UserError
from siglip_jax.models import layers
from siglip_jax.models.architecture import ImageTower, TextTower, Tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import BY_INPUTS, BY_WIDTH, XAVIER, with_axes
from siglip_jax.models.layers import RowKeys, Tokens, dense, fold_keys, layer_norm
from siglip_jax.models.positions import naflex_weights, resizing_matrix
from siglip_jax.models.transformer import Attention, Block, Mask, Mlp, apply_blocks, take_token
from siglip_jax.patches import real_tokens
from siglip_jax.sharding import gathered, look_up, shard_rows

# "pooled" is what the projector reads, "tokens" what the pooling reads, and "hidden" what the final norm reads.
# "all" is an `Encoded`. Asking for less saves work, and leaves the parameters after that point unused.
# "frozen" is what the `frozen_layers` make. Given back as the keyword `frozen`, it spares running them.
Output = Literal["embedding", "pooled", "tokens", "hidden", "frozen", "all"]


class Encoded(NamedTuple):
    embedding: Float[Array, "batch dim"]
    pooled: Float[Array, "batch width"]
    tokens: Tokens


def unit_length(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """The epsilon is under the root, so that the gradient at zero is finite too."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-16)


class AttentionPool(nn.Module):
    """SigLIP's head: one learned query reads all tokens."""

    tower: Tower
    compute: Compute = dataclasses.field(default_factory=Compute)

    @nn.compact
    def __call__(self, tokens: Tokens, mask: Mask | None = None) -> Float[Array, "batch width"]:
        tower, compute = self.tower, self.compute
        probe = self.param("probe", with_axes(XAVIER, (None, "embed"), compute), (1, tower.width))
        probes = shard_rows(jnp.broadcast_to(probe, (len(tokens), 1, tower.width)), compute.mesh)
        x = Attention(tower.heads, compute, name="attention")(probes, tokens, mask).astype(jnp.float32)
        return (x + Mlp(tower, compute, name="mlp")(layer_norm("mlp_norm", tower.norm_epsilon, compute)(x)))[:, 0]


class _Encoder(nn.Module):
    """What both towers do once their inputs are tokens."""

    tower: Tower
    embed_dim: int
    compute: Compute = dataclasses.field(default_factory=Compute)
    # No gradient enters this many of the lowest layers.
    frozen_layers: int = 0

    @nn.nowrap
    def _table(self, name: str, axes: tuple[str, ...], *shape: int) -> Array:
        return gathered(
            jnp.asarray(self.param(name, with_axes(BY_WIDTH, axes, self.compute), shape)), self.compute.mesh
        )

    @nn.nowrap
    def _check(self, x: Tokens, mask: Mask | None, context: Tokens | None, context_mask: Mask | None) -> None:
        if (context is not None) != self.tower.cross_attention:
            raise UserError("A tower takes a context if, and only if, it was made with cross_attention=True.")
        if context is not None and (context.ndim != 3 or len(context) != len(x)):
            raise UserError(f"The context must have the shape ({len(x)}, tokens, width), not {context.shape}.")
        for name, own, tokens in (("mask", mask, x), ("context_mask", context_mask, context)):
            if own is not None and (tokens is None or own.shape != tokens.shape[:2]):
                raise UserError(f"The {name} needs an entry for each row and token, and has the shape {own.shape}.")

    @nn.nowrap
    def _encode(
        self,
        x: Tokens,
        position: Integer[Array, " batch"] | None,
        output: Output,
        mask: Mask | None,
        context: Tokens | None,
        context_mask: Mask | None,
        keys: RowKeys | None,
        frozen: Tokens | None,
    ) -> Array | Encoded:
        """`position` is that of the token that stands for each row, if the tower's pooling takes one."""
        if output not in get_args(Output):
            raise UserError(f"output is one of {', '.join(get_args(Output))}, not {output!r}.")
        tower, compute = self.tower, self.compute
        mask, context_mask = (None if own is None else jnp.asarray(own, bool) for own in (mask, context_mask))
        only = position if output in ("embedding", "pooled") else None
        x = layers.dropout(x, fold_keys(keys, tower.depth), tower.dropout) if tower.dropout else x
        block = Block(tower, compute, getattr(tower, "causal", False), name="blocks")
        first, last = 0 if frozen is None else self.frozen_layers, self.frozen_layers if output == "frozen" else None
        x = apply_blocks(
            block,
            x if frozen is None else frozen,
            mask,
            context,
            context_mask,
            keys=keys,
            frozen_layers=self.frozen_layers,
            only=only,
            between=slice(first, last),
        )
        if output not in ("hidden", "frozen"):
            x = layer_norm("final_norm", tower.norm_epsilon, compute)(x)
        if output in ("tokens", "hidden", "frozen"):
            return x.astype(jnp.float32)
        if position is not None:
            pooled = (take_token(x, position) if only is None else x)[:, 0]
        elif getattr(tower, "pooling", None) == "attention":
            pooled = AttentionPool(tower, compute, name="pool")(x, mask)
        else:
            pooled = x.mean(axis=1, where=None if mask is None else mask[..., None])
        if output == "pooled":
            return pooled
        return Encoded(self._project(pooled), pooled, x) if output == "all" else self._project(pooled)

    @nn.nowrap
    def _project(self, x: Float[Array, "batch width"]) -> Float[Array, "batch dim"]:
        # In float32: it costs next to nothing, and the loss multiplies any rounding here by the scale.
        tower, compute = self.tower, dataclasses.replace(self.compute, dtype="float32")
        linear = functools.partial(dense, compute=compute, kernel_init=BY_INPUTS, use_bias=tower.projector_bias)
        if tower.projector == "mlp":
            x = layers.ACTIVATIONS[tower.activation](linear("projector_hidden", tower.width, ("embed", "mlp"))(x))
        if tower.projector != "none":
            x = linear("projector", self.embed_dim, ("embed", "shared"))(x)
        return unit_length(x)

    @nn.nowrap
    def _row_keys(self, rows: int, train: bool, keys: RowKeys | None) -> RowKeys | None:
        if not (train and (self.tower.dropout or self.tower.drop_path)):
            return None
        return jax.random.split(self.make_rng("dropout"), rows) if keys is None else keys


class ImageEncoder(_Encoder):
    """A vision transformer. `mask` has an entry for each patch, row by row.

    With `kept`, it reads only the patches of those numbers. With `any_size`, its positions are resized to the pixels.
    `replaced` names patches, and the token that stands in for them. A NaFlex tower takes any number of patches, as
    `siglip_jax.patches` describes them, and masks their padding.
    """

    tower: ImageTower

    @nn.nowrap
    def _patches(self, pixels: Array, any_size: bool) -> tuple[Tokens, Float[Array, "batch patches 2"] | None]:
        """And for NaFlex, the grid that each is from."""
        tower = self.tower
        if tower.max_patches and not (any_size and pixels.ndim == 4):
            expected: tuple[int, ...] = (
                pixels.shape[1] if pixels.ndim == 3 else tower.max_patches,
                3 * tower.patch_size**2 + 2,
            )
        else:
            expected = (pixels.shape[1] if any_size else tower.resolution,) * 2 + (3,)
        if pixels.shape[1:] != expected or not jnp.issubdtype(pixels.dtype, jnp.floating):
            raise UserError(
                f"This image tower takes floats of shape (batch, {', '.join(map(str, expected))}), "
                f"as `model.preprocess` gives them, not {pixels.dtype} of shape {pixels.shape}."
            )
        if pixels.ndim == 3:
            return pixels[..., :-2], pixels[..., -2:]
        # As in the released models, pixels past the last whole patch are not read.
        grid = expected[0] // tower.patch_size
        side = grid * tower.patch_size
        return einops.rearrange(pixels[:, :side, :side], "b (h i) (w j) c -> b (h w) (i j c)", h=grid, w=grid), None

    @nn.compact
    def __call__(
        self,
        pixels: Float[Array, "batch side side 3"] | Float[Array, "batch patches row"],
        output: Output = "embedding",
        *,
        mask: Mask | None = None,
        context: Tokens | None = None,
        context_mask: Mask | None = None,
        train: bool = False,
        keys: RowKeys | None = None,
        kept: Integer[Array, "batch kept"] | None = None,
        replaced: tuple[Mask, Float[Array, " width"]] | None = None,
        any_size: bool = False,
        frozen: Tokens | None = None,
    ) -> Array | Encoded:
        tower = self.tower
        patches, grids = self._patches(pixels, any_size)
        x = dense(
            "patches", tower.width, ("pixels", "embed"), self.compute, kernel_init=BY_INPUTS, use_bias=tower.patch_bias
        )(patches)
        self._check(x, mask, context, context_mask)
        if grids is not None:
            mask = real_tokens(pixels) & (True if mask is None else jnp.asarray(mask, bool))
        x = x if replaced is None else jnp.where(replaced[0][..., None], replaced[1].astype(x.dtype), x)
        token = self._table("class_token", ("embed",), tower.width) if tower.pooling == "class_token" else None
        table = self._table("positions", ("positions", "embed"), tower.grid**2 + (token is not None), tower.width)
        positions = table[-(tower.grid**2) :]
        if grids is not None:
            positions = jnp.dot(naflex_weights(grids, tower.grid), positions, precision="highest")
        elif (grid := math.isqrt(x.shape[1])) != tower.grid:
            positions = jnp.dot(resizing_matrix(tower.grid, grid), positions, precision="highest")
        x, position = x + positions, None
        if kept is not None:
            x = jnp.take_along_axis(x, kept[..., None], axis=1)
            mask = None if mask is None else jnp.take_along_axis(mask, kept, axis=1)
        if token is not None:
            x = jnp.concatenate([jnp.broadcast_to(token + table[0], (len(x), 1, tower.width)), x], axis=1)
            mask = None if mask is None else jnp.pad(mask, ((0, 0), (1, 0)), constant_values=1)
            position = jnp.zeros(len(x), int)
        if tower.input_norm:
            x = layer_norm("input_norm", tower.norm_epsilon, self.compute)(x)
        return self._encode(
            x, position, output, mask, context, context_mask, self._row_keys(len(x), train, keys), frozen
        )


class TextEncoder(_Encoder):
    """A text transformer. The released SigLIP models were trained to read their padding, so they take no `mask`.

    With `any_size`, it also takes shorter texts.
    """

    tower: TextTower

    @nn.compact
    def __call__(
        self,
        ids: Integer[Array, "batch length"],
        output: Output = "embedding",
        *,
        mask: Mask | None = None,
        context: Tokens | None = None,
        context_mask: Mask | None = None,
        train: bool = False,
        keys: RowKeys | None = None,
        any_size: bool = False,
        frozen: Tokens | None = None,
    ) -> Array | Encoded:
        tower = self.tower
        length = min(ids.shape[-1], tower.length) if any_size else tower.length
        if ids.shape[1:] != (length,) or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UserError(
                f"This text tower takes integers of shape (batch, {tower.length}), as `model.tokenize` gives them, "
                f"not {ids.dtype} of shape {ids.shape}."
            )
        # An id outside the vocabulary gives NaN, and not another token's row.
        table = self._table("tokens", ("vocabulary", "embed"), tower.vocab_size, tower.width)
        x = look_up(table, ids, self.compute.mesh)
        positions = self._table("positions", ("positions", "embed"), tower.length, tower.width)
        if length < tower.length and tower.pooling == "last":
            # The token that stands for the text keeps its position, so what it has learned holds at the full length.
            positions = jnp.concatenate([positions[: length - 1], positions[-1:]])
        x += positions[:length]
        self._check(x, mask, context, context_mask)
        if tower.pooling != "last":
            position = jnp.argmax(ids == tower.eos_id if tower.pooling == "eos" else ids, axis=1)
        elif mask is None:
            position = jnp.full(len(ids), length - 1)
        else:
            position = jnp.argmax(jnp.where(mask, jnp.arange(length), 0), axis=1)
        return self._encode(
            x, position, output, mask, context, context_mask, self._row_keys(len(x), train, keys), frozen
        )
