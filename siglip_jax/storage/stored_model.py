"""A model on disk, whatever its format and its family."""

import abc
import dataclasses
import functools
from typing import Any

import jax

from siglip_jax import cluster, files, sharding, trees
from siglip_jax.storage import fingerprints
from siglip_jax.storage.description import Description
from siglip_jax.trees import Tree


class StoredModel(abc.ABC):
    # A MODEL argument that names these very weights.
    reference: str
    description: Description

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Any:
        """A `Tokenizer`; a `Chat` for a model that writes text; or None."""

    @abc.abstractmethod
    def read(self, target: Tree) -> Tree:
        """The parameters in `target`, any part of `shapes`, each with its type and placed as its `sharding` says."""

    @abc.abstractmethod
    def weight_files(self) -> list[str]:
        """Files of which at least one changes whenever the weights do."""

    @functools.cached_property
    def shapes(self) -> Tree:
        return self.description.module().shapes()

    @property
    def as_saved(self) -> "StoredModel":
        """Without the options that end a MODEL argument."""
        return self

    def keep_for(self, dependant: str) -> None:  # noqa: B027
        """Keeps these weights from being pruned, because the file `dependant` needs them."""

    def read_to_host(self, shapes: Tree) -> Tree:
        """Any one host may call this alone."""
        return jax.device_get(self.read(sharding.on_one_local_device(shapes)))

    @functools.cached_property
    def image_fingerprint(self) -> str | None:
        """Equal for models whose image embeddings are the same."""
        tower, preprocessing = self.description.architecture.image, self.description.preprocessing
        if tower is None or preprocessing is None:
            return self.description.image_fingerprint

        def compute() -> str:
            params = self.read_to_host({"image": self.shapes["image"]})["image"]
            return fingerprints.image_fingerprint(tower, preprocessing, params)

        # So that a search by text does not read the image tower each time.
        purpose, paths = f"fingerprints/{files.digest(dataclasses.asdict(self.description))}", self.weight_files()
        return files.remembered(purpose, files.describe(paths), compute) if paths else compute()


class InMemory(StoredModel):
    """Parameters at hand, for whatever takes a stored model. Parts that they lack come from `origin`."""

    def __init__(
        self, description: Description, tokenizer: Any, params: Tree, origin: StoredModel | None = None
    ) -> None:
        self.reference, self.description = "the model that was given", description
        self._tokenizer, self._arrays, self._origin = tokenizer, trees.by_name(params), origin

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    def weight_files(self) -> list[str]:
        return []

    def read(self, target: Tree) -> Tree:
        held = {
            name: cluster.from_whole(cluster.to_host(self._arrays[name]).astype(like.dtype, copy=False), like.sharding)
            for name, like in trees.by_name(target).items()
            if name in self._arrays
        }
        lacking = trees.select(target, lambda name: name not in held)
        return trees.merge(trees.from_names(held), self._origin.read(lacking) if lacking and self._origin else {})
