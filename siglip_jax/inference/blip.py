"""Dual encoders with a matching head, ready to use: the released BLIP for retrieval, and a run of the blip task."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings
from siglip_jax.inference.fusion import FusionModel, Texts, padded
from siglip_jax.models.compute import Compute
from siglip_jax.trees import Tree

_TOWERS = ("image", "text")
_TOKENS_PER_DEVICE = 1024


class MatchingDualEncoder(FusionModel, DualEncoderModel):
    """A dual encoder that can also `match`, if both of its towers are loaded."""

    @classmethod
    def shapes_to_load(cls, shapes: Tree, compute: Compute, towers: Sequence[str]) -> Tree:
        wanted = super().shapes_to_load(shapes, compute, towers)
        if all(tower in wanted for tower in _TOWERS):
            return wanted
        return {part: own for part, own in wanted.items() if part in (*_TOWERS, "log_scale", "bias")}


class BlipRetrievalModel(MatchingDualEncoder):
    def encode_texts(self, texts: Texts) -> Embeddings:
        return self._by_length(texts, self.description.architecture.embed_dim, pooled=False)

    def pooled_texts(self, texts: Sequence[str]) -> Embeddings:
        return self._by_length(texts, self.description.architecture.text.width, pooled=True)

    def _by_length(self, texts: Texts, width: int, *, pooled: bool) -> Embeddings:
        """Texts of about one length run together, since padding them to BERT's 512 tokens would cost far more."""
        rows, by_length = self.token_rows(texts), collections.defaultdict[int, list[int]](list)
        if not rows:
            return super().encode_texts([]).reshape(0, width)
        for number, row in enumerate(rows):
            by_length[self.padded_length(len(row))].append(number)
        embeddings = np.empty((len(rows), width), np.float32)
        for length, numbers in by_length.items():
            needed = 1 << ((len(numbers) - 1) // self.mesh.size).bit_length()
            sized = dataclasses.replace(
                self, batch_size=self.batch_size or min(needed, _TOKENS_PER_DEVICE // length or 1)
            )
            ids = padded([rows[number] for number in numbers], length, self.tokenizer.pad_id)
            embeddings[numbers] = sized._run("text", ids, np.stack, pooled)
        return embeddings
