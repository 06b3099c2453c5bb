"""A loaded model of any family."""

import concurrent.futures
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Float

from siglip_jax import cluster, files, sharding, trees
from siglip_jax.data.images import ImageLike, Preprocessing, as_image_list
from siglip_jax.errors import UserError
from siglip_jax.models.base import Network
from siglip_jax.models.compute import Compute
from siglip_jax.storage import saved_model
from siglip_jax.storage.description import Description
from siglip_jax.storage.stored_model import InMemory, StoredModel
from siglip_jax.trees import Tree


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """Made by `siglip_jax.load`. A family's subclass adds what one does with such a model."""

    description: Description
    tokenizer: Any
    params: Tree
    compute: Compute
    # What it was loaded from.
    stored: StoredModel | None = None
    # Rows per device in one pass. Left unset, it suits the device.
    batch_size: int | None = None
    # Called between batches; it may raise to abandon the work.
    between_batches: Callable[[], None] = lambda: None
    _loaded: list[weakref.ref[jax.Array]] = dataclasses.field(default_factory=list)

    @classmethod
    def load(cls, stored: StoredModel, compute: Compute, towers: Sequence[str], batch_size: int | None) -> Self:
        assert compute.mesh
        params = stored.read(sharding.abstract_state(cls.shapes_to_load(stored.shapes, compute, towers), compute.mesh))
        loaded = list(map(weakref.ref, jax.tree.leaves(params)))
        return cls(stored.description, stored.tokenizer, params, compute, stored, batch_size, _loaded=loaded)

    @classmethod
    def shapes_to_load(cls, shapes: Tree, compute: Compute, towers: Sequence[str]) -> Tree:
        return shapes

    @property
    def module(self) -> Network:
        """The Flax module that takes `params`. It leaves the placing of rows to its caller."""
        return self.description.module(dataclasses.replace(self.compute, mesh=None))

    @property
    def mesh(self) -> Mesh:
        assert self.compute.mesh
        return self.compute.mesh

    @property
    def reference(self) -> str | None:
        """A MODEL that names these weights, unless they have been changed since they were loaded."""
        leaves = jax.tree.leaves(self.params)
        is_unchanged = list(map(id, leaves)) == [id(loaded()) for loaded in self._loaded]
        return self.stored.reference if self.stored and is_unchanged and self.stored.weight_files() else None

    @property
    def preprocessing(self) -> Preprocessing:
        if self.description.preprocessing is None:
            raise UserError(
                "This model was trained on precomputed embeddings, and has no image tower to read pictures."
            )
        return self.description.preprocessing

    def preprocess(self, images: Iterable[ImageLike] | ImageLike) -> Float[np.ndarray, "images *shape"]:
        """What `module` takes of paths, PIL images, encoded bytes or `uint8` arrays: squares, or NaFlex's patches."""
        preprocessing = self.preprocessing
        with decoding_threads() as in_threads:
            pixels = np.array(list(in_threads(preprocessing.pixels, as_image_list(images))), np.uint8)
        return preprocessing.normalise(pixels.reshape(-1, *preprocessing.shape))

    def replace(self, *, params: Mapping[str, Any]) -> Self:
        """The same model with other weights: a tree like `self.params`, or like the one that `module.init` makes."""
        tree = self.module.shapes()
        given, shapes = trees.by_name(dict(params)), trees.by_name(tree)
        for problem, names in (
            ("have names that this model lacks", [name for name in given if name not in shapes]),
            ("lack", [name for name in trees.by_name(self.params) if name not in given]),
            (
                "have other shapes than this model",
                [
                    f"{n} {np.shape(given[n])}, not {s.shape}"
                    for n, s in shapes.items()
                    if n in given and np.shape(given[n]) != s.shape
                ],
            ),
        ):
            if names:
                raise UserError(f"The params {problem}: {', '.join(names[:3])}{', and more' * (len(names) > 3)}.")
        placements = trees.by_name(sharding.state_shardings(tree, self.mesh))

        def placed(name: str, value: Any) -> jax.Array:
            if isinstance(value, jax.Array):
                return jax.device_put(value, placements[name])
            return cluster.from_whole(np.array(value, jnp.float32), placements[name])

        return dataclasses.replace(
            self, params=trees.from_names({name: placed(name, own) for name, own in given.items()})
        )

    def as_stored(self) -> StoredModel:
        return InMemory(self.description, self.tokenizer, self.params, self.stored)

    def save(self, folder: files.PathLike) -> epath.Path:
        """Makes `folder` a MODEL. On several hosts, all call this."""
        saved = saved_model.save(self.as_stored(), folder)
        cluster.barrier("the model is saved")
        return saved


@contextlib.contextmanager
def decoding_threads() -> Iterator[Callable[..., Iterator[Any]]]:
    """Yields a `map`."""
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 2) as pool:
        yield pool.map


def unit_vectors(vectors: Float[np.ndarray, "*batch dim"]) -> Float[np.ndarray, "*batch dim"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-8)
