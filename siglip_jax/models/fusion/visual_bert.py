"""VisualBERT: BERT reads a text, and then the features of an image's regions, which come from a detector."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from siglip_jax.models.fusion.bert import Bert, TextsPerImage, WordEmbeddings, first_tokens, head, log_odds, table
from siglip_jax.models.fusion.single_stream import SingleStream, SingleStreamArchitecture
from siglip_jax.models.initializers import BY_INPUTS
from siglip_jax.models.layers import Tokens, dense
from siglip_jax.models.transformer import Mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisualBertArchitecture(SingleStreamArchitecture):
    # The length of a region's features.
    region_dim: int


class Regions(NamedTuple):
    features: Float[Array, "images regions dim"]
    mask: Bool[Array, "images regions"]
    # For each region, the positions of the words that name it, padded with -1.
    words: Integer[Array, "images regions words"] | None = None


class VisualBert(SingleStream):
    family: ClassVar[str] = "visual_bert"
    architecture: VisualBertArchitecture

    def setup(self) -> None:
        shape, tower, compute = self.architecture, self.architecture.text, self.compute
        self.words = WordEmbeddings(tower, compute)
        self.regions = dense("regions", tower.width, ("pixels", "embed"), compute, kernel_init=BY_INPUTS)
        self.region_types = table(self, "region_types", None, tower.token_types, tower.width)
        self.region_positions = table(self, "region_positions", "positions", tower.length, tower.width)
        self.bert = Bert(tower, compute, self.frozen_layers[1])
        self.pooler = head("pooler", tower.width, compute)
        self.head = head("head", len(shape.labels) or 2, compute)

    def read_images(self, images: Regions) -> tuple[Tokens, Mask]:
        # Regions have no order, so all take the first position.
        x = self.regions(images.features) + self.region_types[1] + self.region_positions[0]
        if images.words is not None:
            named = (images.words >= 0)[..., None]
            x += (self.words.position_rows[images.words] * named).sum(axis=2) / jnp.maximum(named.sum(axis=2), 1)
        return x, jnp.asarray(images.mask, bool)

    def score(self, x: Tokens, mask: Mask, length: Integer[Array, " batch"]) -> Float[Array, "batch outputs"]:
        kind = self.architecture.head
        # A question is answered at its last word, the one before [SEP].
        x = self.bert(x, mask, only=length - 2 if kind == "question" else first_tokens(x))[:, 0]
        x = x if kind == "question" else jnp.tanh(self.pooler(x))
        return x if kind == "none" else self.head(x)

    def match_logits(self, images: tuple[Tokens, Mask], ids: TextsPerImage) -> Float[Array, "images texts"]:
        return log_odds(self.pair_logits(images, ids), 0)

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        features = jax.ShapeDtypeStruct((1, 1, self.architecture.region_dim), jnp.float32)
        regions = Regions(features, jax.ShapeDtypeStruct((1, 1), bool))  # type: ignore[arg-type]
        return regions, jax.ShapeDtypeStruct((1, 2), jnp.int32)
