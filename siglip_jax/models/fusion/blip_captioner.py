"""The released BLIP for captioning: a vision transformer, and a causal BERT that attends to its tokens."""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.architecture import ImageTower
from siglip_jax.models.base import Network
from siglip_jax.models.compute import Compute
from siglip_jax.models.fusion.bert import BertBlock, BertTower, WordEmbeddings, head, table
from siglip_jax.models.initializers import ZEROS, with_axes
from siglip_jax.models.layers import ACTIVATIONS, Tokens, layer_norm
from siglip_jax.models.towers import ImageEncoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlipCaptionerArchitecture:
    image: ImageTower
    # Its `eos_id` ends a caption.
    text: BertTower
    # The token that takes the place of [CLS], to ask for a caption.
    start_id: int
    # Whether the output layer is the table of token embeddings.
    tied: bool = True


class BertDecoder(nn.Module):
    """Its layers are not stacked, since taking one off a stack copies its weights, at every new token."""

    tower: BertTower
    tied: bool
    compute: Compute

    @nn.compact
    def __call__(
        self, ids: Integer[Array, "batch length"], images: Tokens, cache: list[Tokens] | None = None, position: Any = 0
    ) -> tuple[Float[Array, "batch length vocabulary"], list[Tokens]]:
        """With a `cache` of each layer's inputs, `ids` is the one token at `position`. Gives the new cache too."""
        tower, compute, written = self.tower, self.compute, []
        words = WordEmbeddings(tower, compute, name="words")
        x = layer_norm("input_norm", tower.norm_epsilon, compute)(words(ids, position))
        for layer in range(tower.depth):
            block = BertBlock(tower, compute, causal=cache is None, name=f"layer_{layer}")
            if cache is None:
                x = block(x, None, images)
                continue
            written.append(so_far := jax.lax.dynamic_update_slice_in_dim(cache[layer], x, position, axis=1))
            seen = jnp.broadcast_to(jnp.arange(so_far.shape[1]) <= position, so_far.shape[:2])
            x = block(x, seen, images, so_far=so_far)
        x = ACTIVATIONS[tower.activation](head("transform", tower.width, compute)(x))
        x = layer_norm("final_norm", tower.norm_epsilon, compute, compute.dtype)(x)
        rows = words.token_rows if self.tied else table(self, "output", "vocabulary", tower.vocab_size, tower.width)
        bias = self.param("output_bias", with_axes(ZEROS, ("vocabulary",), compute), (tower.vocab_size,))
        logits = jnp.einsum(
            "btd,vd->btv", x, rows.astype(x.dtype), precision=compute.precision, preferred_element_type=jnp.float32
        )
        return logits + bias, written


class BlipCaptioner(Network):
    family: ClassVar[str] = "blip_captioner"
    architecture: BlipCaptionerArchitecture
    frozen_layers: tuple[int, int] = (0, 0)

    def setup(self) -> None:
        shape = self.architecture
        self.image = ImageEncoder(shape.image, shape.image.width, self.compute, self.frozen_layers[0])
        self.decoder = BertDecoder(shape.text, shape.tied, self.compute)

    def __call__(
        self, pixels: Float[Array, "batch side side 3"], ids: Integer[Array, "batch length"]
    ) -> Float[Array, "batch length vocabulary"]:
        """The scores of the next token, at every position."""
        return self.decoder(ids, self.read_images(pixels))[0]

    def read_images(self, pixels: Float[Array, "images side side 3"]) -> Tokens:
        return self.image(pixels, "tokens")  # type: ignore[return-value]

    @nn.nowrap
    def empty_cache(self, rows: int, length: int) -> list[Tokens]:
        return [jnp.zeros((rows, length, self.architecture.text.width))] * self.architecture.text.depth

    def next_logits(
        self, ids: Integer[Array, " batch"], position: Array, images: Tokens, cache: list[Tokens]
    ) -> tuple[Float[Array, "batch vocabulary"], list[Tokens]]:
        logits, cache = self.decoder(ids[:, None], images, cache, position)
        return logits[:, 0], cache

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        side = self.architecture.image.resolution
        return jax.ShapeDtypeStruct((1, side, side, 3), jnp.float32), jax.ShapeDtypeStruct((1, 2), jnp.int32)
