"""SigLIP, SigLIP 2 (also NaFlex) and CLIP checkpoints."""

import functools

from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import configs, names
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.tokenizers import read_tokenizer
from siglip_jax.storage.huggingface.weights import Weights
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree


class HuggingFaceDualEncoder(StoredModel):
    def __init__(self, repository: Repository) -> None:
        self._repository, self.reference = repository, repository.name
        architecture = configs.read_architecture(repository)
        assert architecture.image and architecture.text
        self._length = architecture.text.length
        preprocessing = configs.preprocessing_of(repository, architecture.image)
        self.description = Description(family="dual_encoder", architecture=architecture, preprocessing=preprocessing)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self._repository, length=self._length)

    @functools.cached_property
    def _weights(self) -> Weights:
        kind = self._repository.config["model_type"]
        # SigLIP's format needs a bias, so the export of a model without one holds a zero.
        ignored = "logit_bias" if kind != "clip" else ""
        return Weights(self._repository, names.DUAL_ENCODERS[kind], self.shapes, ignored=ignored)

    def weight_files(self) -> list[str]:
        return [str(path) for path in self._repository.weight_files()]

    def read(self, target: Tree) -> Tree:
        return self._weights.read(target)
