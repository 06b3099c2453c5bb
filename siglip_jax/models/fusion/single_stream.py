"""What ViLT and VisualBERT share: one transformer reads a text and then an image, and one head scores the pair."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.base import Network
from siglip_jax.models.fusion.bert import BertTower, TextsPerImage, side_by_side
from siglip_jax.models.layers import Tokens
from siglip_jax.models.transformer import Mask

# "match" says whether the two belong together, "question" chooses an answer, and "classes" another kind of label.
# A model with "none" ends at its pooler.
Head = Literal["match", "question", "classes", "none"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SingleStreamArchitecture:
    # The transformer, and the embeddings of its texts.
    text: BertTower
    head: Head
    # What the head chooses among.
    labels: tuple[str, ...] = ()


class SingleStream(Network):
    """A subclass has `read_images`, which gives tokens and their mask, `words`, and `score`."""

    architecture: SingleStreamArchitecture
    # The second number is the transformer's.
    frozen_layers: tuple[int, int] = (0, 0)

    def score(self, x: Tokens, mask: Mask, length: Integer[Array, " batch"]) -> Float[Array, "batch outputs"]:
        """From the joined embeddings, of which the first `length` are a text's, to the head's outputs."""
        raise NotImplementedError

    def pair_logits(self, images: tuple[Tokens, Mask], ids: TextsPerImage) -> Float[Array, "images texts outputs"]:
        texts = side_by_side(ids)
        text_mask = self.architecture.text.mask(texts)
        tokens, mask = (jnp.repeat(own, ids.shape[1], axis=0) for own in images)
        x, mask = jnp.concatenate([self.embed_words(texts), tokens], axis=1), jnp.concatenate([text_mask, mask], axis=1)
        return self.score(x, mask, text_mask.sum(axis=1)).reshape(*ids.shape[:2], -1)

    def embed_words(self, ids: Integer[Array, "batch length"]) -> Tokens:
        return self.words(ids)

    def __call__(self, images: Any, ids: Integer[Array, "batch length"]) -> Float[Array, "batch outputs"]:
        """The head's outputs for each image with the text in its row."""
        return self.pair_logits(self.read_images(images), ids[:, None])[:, 0]
