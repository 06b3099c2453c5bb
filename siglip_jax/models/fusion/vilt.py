"""ViLT: a text's tokens and an image's patches go through one pre-norm transformer."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.compute import Compute
from siglip_jax.models.fusion.bert import TextsPerImage, WordEmbeddings, first_tokens, head, table
from siglip_jax.models.fusion.single_stream import SingleStream, SingleStreamArchitecture
from siglip_jax.models.initializers import BY_INPUTS
from siglip_jax.models.layers import ACTIVATIONS, Tokens, dense, layer_norm
from siglip_jax.models.transformer import Block, Mask, apply_blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViltArchitecture(SingleStreamArchitecture):
    patch_size: int = 32
    # The side of the learned grid of positions.
    grid: int = 12
    modalities: int = 2
    # Both sides of a resized picture are multiples of this.
    size_divisor: int = 32


class Patches(NamedTuple):
    """Pictures of different shapes. Each one's patches run row by row, and padding follows them."""

    pixels: Float[Array, "images patches values 3"]
    # Rows and columns.
    grid: Integer[Array, "images 2"]


def grid_weights(grid: Integer[Array, "images 2"], count: int, side: int) -> Float[Array, "images count side*side"]:
    """How much of each learned position each patch takes: bilinear, with the corners of both grids aligned."""

    def along(index: Array, size: Array) -> Array:
        centre = index * (side - 1) / jnp.maximum(size - 1, 1)
        return jnp.maximum(1 - jnp.abs(centre[..., None] - jnp.arange(side)), 0)

    rows, columns = grid[:, :1], grid[:, 1:]
    down, across = along(jnp.arange(count) // columns, rows), along(jnp.arange(count) % columns, columns)
    return (down[..., None] * across[..., None, :]).reshape(len(grid), count, -1)


class Vilt(SingleStream):
    family: ClassVar[str] = "vilt"
    architecture: ViltArchitecture

    def setup(self) -> None:
        shape, tower, compute = self.architecture, self.architecture.text, self.compute
        self.words = WordEmbeddings(tower, compute)
        self.word_norm = layer_norm("word_norm", tower.norm_epsilon, compute)
        self.patches = dense("patches", tower.width, ("pixels", "embed"), compute, kernel_init=BY_INPUTS)
        self.class_token = table(self, "class_token", None, tower.width)
        self.positions = table(self, "positions", "positions", 1 + shape.grid**2, tower.width)
        self.modalities = table(self, "modalities", None, shape.modalities, tower.width)
        self.stream = _Stream(shape, compute, self.frozen_layers[1])

    def embed_words(self, ids: Integer[Array, "batch length"]) -> Tokens:
        return self.word_norm(self.words(ids)) + self.modalities[0]

    def read_images(self, images: Patches) -> tuple[Tokens, Mask]:
        pixels, grid = images
        rows, count = pixels.shape[:2]
        weights = grid_weights(grid, count, self.architecture.grid)
        x = self.patches(pixels.reshape(rows, count, -1)) + jnp.dot(weights, self.positions[1:], precision="highest")
        first = jnp.broadcast_to(self.class_token + self.positions[0], (rows, 1, x.shape[-1]))
        mask = jnp.arange(1 + count) <= grid.prod(axis=1, keepdims=True)
        return jnp.concatenate([first, x], axis=1) + self.modalities[1], mask

    def score(self, x: Tokens, mask: Mask, length: Integer[Array, " batch"]) -> Float[Array, "batch outputs"]:
        return self.stream(x, mask)

    def match_logits(self, images: tuple[Tokens, Mask], ids: TextsPerImage) -> Float[Array, "images texts"]:
        return self.pair_logits(images, ids)[..., 0]

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        pixels = jax.ShapeDtypeStruct((1, 1, self.architecture.patch_size**2, 3), jnp.float32)
        integers = jax.ShapeDtypeStruct((1, 2), jnp.int32)
        return Patches(pixels, integers), integers  # type: ignore[arg-type]


class _Stream(nn.Module):
    architecture: ViltArchitecture
    compute: Compute
    frozen_layers: int

    @nn.compact
    def __call__(self, x: Tokens, mask: Mask) -> Float[Array, "batch outputs"]:
        shape, tower, compute = self.architecture, self.architecture.text, self.compute
        block = Block(tower, compute, name="blocks")
        x = apply_blocks(block, x, mask, frozen_layers=self.frozen_layers, only=first_tokens(x))[:, 0]
        x = jnp.tanh(head("pooler", tower.width, compute)(layer_norm("final_norm", tower.norm_epsilon, compute)(x)))
        if shape.head == "question":
            # This norm and this activation do not follow the config.
            x = ACTIVATIONS["gelu"](layer_norm("head_norm", 1e-5, compute)(head("hidden", 2 * tower.width, compute)(x)))
        return x if shape.head == "none" else head("head", len(shape.labels) or 1, compute)(x)
