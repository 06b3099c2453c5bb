"""The released BLIP for retrieval: a dual encoder whose text tower can also attend to an image."""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.architecture import Architecture, ImageTower
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.fusion.bert import (
    Bert,
    BertTower,
    TextsPerImage,
    WordEmbeddings,
    first_tokens,
    head,
    log_odds,
    side_by_side,
)
from siglip_jax.models.initializers import ZEROS, with_axes
from siglip_jax.models.layers import Tokens
from siglip_jax.models.towers import Encoded, ImageEncoder, Output, unit_length
from siglip_jax.models.transformer import Mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlipArchitecture(Architecture):
    image: ImageTower
    text: BertTower
    has_bias: bool = False


class BertEncoder(nn.Module):
    """A text tower with the outputs of `TextEncoder`. Its cross-attention is skipped without a `context`."""

    tower: BertTower
    embed_dim: int
    compute: Compute
    frozen_layers: int = 0

    @nn.compact
    def __call__(
        self,
        ids: Integer[Array, "batch length"],
        output: Output = "embedding",
        *,
        mask: Mask | None = None,
        context: Tokens | None = None,
        **_: Any,
    ) -> Array | Encoded:
        x = WordEmbeddings(self.tower, self.compute, name="words")(ids)
        mask = self.tower.mask(ids) if mask is None else jnp.asarray(mask, bool)
        only = first_tokens(x) if output in ("embedding", "pooled") else None
        x = Bert(self.tower, self.compute, self.frozen_layers, name="bert")(x, mask, context, only=only)
        if output in ("tokens", "hidden", "pooled"):
            return x[:, 0] if output == "pooled" else x
        embedding = unit_length(head("projector", self.embed_dim, self.compute)(x[:, 0]))
        return Encoded(embedding, x[:, 0], x) if output == "all" else embedding


class BlipRetrieval(DualEncoder):
    """Its parameters are a `DualEncoder`'s, and "match_head"."""

    family: ClassVar[str] = "blip_retrieval"
    architecture: BlipArchitecture

    def setup(self) -> None:
        shape, compute = self.architecture, self.compute
        self.image = ImageEncoder(shape.image, shape.embed_dim, compute, self.frozen_layers[0])
        self.text = BertEncoder(shape.text, shape.embed_dim, compute, self.frozen_layers[1])  # type: ignore[assignment]
        self.match_head = head("match_head", 2, compute)
        self.log_scale = self.param("log_scale", with_axes(ZEROS, (), compute), ())

    def __call__(self, pixels: Any = None, ids: Any = None, **options: Any) -> Any:
        if self.is_initializing():  # The embeddings do not use all parameters.
            self.match_logits(self.read_images(pixels[:1]), ids[:1, None])
        return super().__call__(pixels, ids, **options)

    def read_images(self, pixels: Float[Array, "images side side 3"]) -> Tokens:
        return self.encode("image", pixels, "tokens")

    def match_logits(self, images: Tokens, ids: TextsPerImage) -> Float[Array, "images texts"]:
        pooled = self.text(side_by_side(ids), "pooled", context=images)
        return log_odds(self.match_head(pooled), 1).reshape(ids.shape[:2])

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        return super().example_inputs()[0], jax.ShapeDtypeStruct((1, 2), jnp.int32)
