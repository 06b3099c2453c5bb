"""What the blip task trains: any dual encoder, with a fusion encoder on its towers' tokens."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from siglip_jax.models.architecture import Architecture, ImageTower, TextTower, Tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.fusion.bert import BertBlock, TextsPerImage, first_tokens, head, side_by_side
from siglip_jax.models.initializers import ZEROS
from siglip_jax.models.layers import Tokens
from siglip_jax.models.transformer import Mask, apply_blocks
from siglip_jax.patches import real_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatchingArchitecture(Architecture):
    image: ImageTower
    text: TextTower
    # As wide as the text tower.
    fusion: Tower


class Side(NamedTuple):
    """What a tower has made of its inputs."""

    embeddings: Float[Array, "batch dim"]
    tokens: Tokens
    mask: Mask | None = None


class FusionEncoder(nn.Module):
    """It reads the text tower's outputs, so that a trained tower serves it as it is."""

    tower: Tower
    compute: Compute

    @nn.compact
    def __call__(self, images: Side, texts: Side) -> Float[Array, "images texts"]:
        # The token that the head reads starts as the text's embedding, at the size of a normed token.
        first = head("first_token", self.tower.width, self.compute)(texts.embeddings * texts.embeddings.shape[1] ** 0.5)
        x, block = (
            jnp.concatenate([first[:, None], texts.tokens], axis=1),
            BertBlock(self.tower, self.compute, name="blocks"),
        )
        x = apply_blocks(block, x, None, images.tokens, images.mask, only=first_tokens(x))
        return head("head", 1, self.compute, ZEROS)(x[:, 0]).reshape(len(images.tokens), -1)


class MatchingEncoder(DualEncoder):
    """Its parameters are a `DualEncoder`'s, and "fusion"."""

    family: ClassVar[str] = "blip"
    architecture: MatchingArchitecture

    def setup(self) -> None:
        super().setup()
        self.fusion = FusionEncoder(self.architecture.fusion, self.compute)

    def __call__(self, pixels: Any = None, ids: Any = None, **options: Any) -> Any:
        images, texts, out = super().__call__(pixels, ids, **options)
        if self.is_initializing() and images is not None and texts is not None:
            self.fuse(Side(images[:1], out["image_tokens"][:1]), Side(texts[:1], out["text_tokens"][:1]))
        return images, texts, out

    def read_images(self, pixels: Float[Array, "images *shape"]) -> Side:
        embeddings, _, tokens = self.encode("image", pixels, "all")
        return Side(embeddings, tokens, real_tokens(pixels, tokens.shape[1]))

    def match_logits(self, images: Side, ids: TextsPerImage) -> Float[Array, "images texts"]:
        embeddings, _, tokens = self.encode("text", side_by_side(ids), "all")
        return self.fuse(images, Side(embeddings, tokens))

    def fuse(self, images: Side, texts: Side) -> Float[Array, "images texts"]:
        """The log odds of a match. `texts` has equally many rows for each image, side by side.

        The fusion encoder corrects the sigmoid loss's logit, so a new one keeps a trained dual encoder's order.
        InfoNCE's logits are no log odds, and there it stands alone.
        """
        logits, scalars = self.fusion(images, texts), self.scalars()
        if not self.architecture.has_bias:
            return logits
        cosines = jnp.sum(images.embeddings[:, None] * texts.embeddings.reshape(*logits.shape, -1), axis=2)
        return logits + scalars["scale"] * cosines + scalars["bias"]
