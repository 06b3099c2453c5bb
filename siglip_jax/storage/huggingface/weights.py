"""Moves tensors between our parameter tree and a checkpoint, in both directions, by one table of names."""

import concurrent.futures
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from siglip_jax import cluster, trees
from siglip_jax.errors import UserError
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.tensor_files import copy_transposing, empty_for_device

_SUFFIXES = {"kernel": "weight", "scale": "weight", "excess": "weight", "bias": "bias"}


@dataclasses.dataclass(frozen=True)
class Link:
    """Where one of our arrays, or one layer of it, lies in a checkpoint."""

    tensor: str
    shape: tuple[int, ...]  # Of that tensor.
    layout: Literal["same", "transposed", "convolution"] = "same"
    rows: slice = dataclasses.field(default_factory=lambda: slice(None))

    @property
    def first(self) -> int:
        """The number of our first element in the tensor."""
        return (self.rows.start or 0) * math.prod(self.shape[1:])

    def to_theirs(self, array: np.ndarray) -> np.ndarray:
        """A view of our array, with its elements in the tensor's order."""
        if self.layout == "convolution":
            width, channels, side, _ = self.shape
            return array.reshape(side, side, channels, width).transpose(3, 2, 0, 1)
        return array.T if self.layout == "transposed" else array


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A table entry for an array that is not a module's kernel, scale or bias."""

    name: str
    leading_ones: int = 0


@dataclasses.dataclass(frozen=True)
class Linear:
    """A table entry for a patch embedding that is stored as a dense layer, and not as a convolution."""

    name: str


@dataclasses.dataclass(frozen=True)
class Packed:
    """A table entry for a dense layer that is one of `count` in a tensor. `name` is followed by "weight" or "bias"."""

    name: str
    index: int
    count: int = 3


def packed(ours: str, theirs: str, parts: Sequence[str] = ("query", "key", "value")) -> dict[str, Packed]:
    return {f"{ours}/{part}": Packed(theirs, index, len(parts)) for index, part in enumerate(parts)}


# Our module or array -> theirs. `{}` stands for a layer's number, and marks our array as stacked.
Table = Mapping[str, str | Tensor | Packed | Linear]


def links(table: Table, shapes: trees.Tree) -> dict[str, list[Link]]:
    """The links of each of our arrays: one, or one for each layer."""
    return {name: list(_links_of(table, name, leaf.shape)) for name, leaf in trees.by_name(shapes).items()}


def _links_of(table: Table, name: str, shape: tuple[int, ...]) -> Iterator[Link]:
    module, _, leaf = name.rpartition("/")
    entry = table[name] if name in table else table[module]
    theirs = entry if isinstance(entry, str) else entry.name
    layers, shape = (range(shape[0]), shape[1:]) if "{}" in theirs else (range(1), shape)
    for layer in layers:
        tensor = theirs.format(layer)
        if isinstance(entry, Tensor):
            yield Link(tensor, (1,) * entry.leading_ones + shape)
        elif leaf == "kernel" and module.endswith("patches") and not isinstance(entry, Linear):
            side = round((shape[0] / 3) ** 0.5)
            yield Link(f"{tensor}.weight", (shape[1], 3, side, side), "convolution")
        elif isinstance(entry, Packed):
            rows = slice(entry.index * shape[-1], (entry.index + 1) * shape[-1])
            yield Link(f"{tensor}{_SUFFIXES[leaf]}", (entry.count * shape[-1], *shape[:-1]), "transposed", rows)
        else:
            yield Link(f"{tensor}.{_SUFFIXES[leaf]}", shape[::-1], "transposed")


class Weights:
    """A checkpoint's tensors, checked against a model: none missing, none left over, and all of the right shape."""

    def __init__(self, repository: Repository, table: Table, shapes: trees.Tree, *, ignored: str = "") -> None:
        self._repository, self._links = repository, links(table, shapes)
        found = repository.tensor_shapes()
        wanted = {link.tensor: link.shape for group in self._links.values() for link in group}
        # position_ids is a range of integers that older versions saved.
        unused = re.compile(f"{ignored}|.*position_ids")
        config = repository.config_name
        for problem, names in (
            (f"lacks tensors that its {config} calls for", [name for name in wanted if name not in found]),
            (
                f"has tensors that its {config} has no place for",
                [n for n in found if n not in wanted and not unused.fullmatch(n)],
            ),
            (
                f"has tensors of other shapes than its {config} calls for",
                [f"{n} {found[n]}, not {s}" for n, s in wanted.items() if found.get(n, s) != s],
            ),
        ):
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                raise UserError(f"{repository.name} {problem}: {', '.join(names[:3])}{more}.")

    def read(self, target: trees.Tree) -> trees.Tree:
        def read_layer(link: Link, layer: np.ndarray) -> None:
            self._repository.tensor_files[link.tensor].read_into(link.tensor, link.to_theirs(layer), link.first)

        def read_array(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            array = empty_for_device(like)
            list(pool.map(read_layer, self._links[name], _layers(name, array)))
            return cluster.from_whole(array, like.sharding)

        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            return trees.from_names({name: read_array(name, like) for name, like in trees.by_name(target).items()})


def _layers(name: str, array: np.ndarray) -> list[np.ndarray]:
    return list(array) if "/blocks/" in name else [array]


def to_tensors(table: Table, params: trees.Tree) -> dict[str, np.ndarray]:
    """Views of `params`, apart from the tensors that pack several arrays."""
    tensors: dict[str, np.ndarray] = {}
    arrays = trees.by_name(params)
    for name, group in links(table, params).items():
        for link, array in zip(group, _layers(name, np.asarray(arrays[name])), strict=True):
            if link.rows == slice(None):
                tensors[link.tensor] = link.to_theirs(array).reshape(link.shape)
            else:
                tensor = tensors.setdefault(link.tensor, np.empty(link.shape, np.float32))
                copy_transposing(link.to_theirs(array), tensor[link.rows])
    return tensors
