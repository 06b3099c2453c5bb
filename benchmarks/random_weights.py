"""Writes a config's untrained model in Hugging Face's format: python -m benchmarks.random_weights CONFIG FOLDER"""

import functools
import sys

import siglip_jax
from benchmarks.contestants import inputs
from siglip_jax.config.loading import resolve
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.models.dual_encoder import DualEncoder, Params
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.training import blueprint


class Untrained(StoredModel):
    def __init__(self, config: str) -> None:
        self.reference, self.description = config, blueprint.describe(resolve(config), None, None)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        text = self.description.architecture.text
        return Tokenizer.train(inputs.captions(1000), vocab_size=text.vocab_size, length=text.length)

    def read(self, target: Params) -> Params:
        return DualEncoder(self.description.architecture).init(0, target)


if __name__ == "__main__":
    siglip_jax.export(Untrained(sys.argv[1]), sys.argv[2])
