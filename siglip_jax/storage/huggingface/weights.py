"""Moves tensors between our parameter tree and a checkpoint, in both directions, by one table of names."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Literal

import jax
import numpy as np

from siglip_jax import cluster, trees
from siglip_jax.errors import UserError
from siglip_jax.storage.huggingface.repository import Repository

_PACKED = ("query", "key", "value")
_SUFFIXES = {"kernel": "weight", "scale": "weight", "excess": "weight", "bias": "bias"}


@dataclasses.dataclass(frozen=True)
class Link:
    """Where one of our arrays, or one layer of it, lies in a checkpoint."""

    tensor: str
    shape: tuple[int, ...]  # Of that tensor.
    layout: Literal["same", "transposed", "convolution"] = "same"
    rows: slice = dataclasses.field(default_factory=lambda: slice(None))

    def to_ours(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        tensor = tensor[self.rows] if tensor.ndim else tensor
        if self.layout == "convolution":
            tensor = tensor.transpose(2, 3, 1, 0)
        return (tensor.T if self.layout == "transposed" else tensor).reshape(shape)

    def to_theirs(self, array: np.ndarray) -> np.ndarray:
        if self.layout == "convolution":
            width, channels, side, _ = self.shape
            return array.reshape(side, side, channels, width).transpose(3, 2, 0, 1)
        return array.T if self.layout == "transposed" else array


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A table entry for an array that is not a module's kernel, scale or bias."""

    name: str
    leading_ones: int = 0


# Our module or array -> theirs. `{}` stands for a layer's number, and marks our array as stacked.
Table = Mapping[str, str | Tensor]


def links(table: Table, shapes: trees.Tree) -> dict[str, list[Link]]:
    """The links of each of our arrays: one, or one for each layer."""
    return {name: list(_links_of(table, name, leaf.shape)) for name, leaf in trees.by_name(shapes).items()}


def _links_of(table: Table, name: str, shape: tuple[int, ...]) -> Iterator[Link]:
    module, _, leaf = name.rpartition("/")
    entry = table[name] if name in table else table[module]
    theirs = entry.name if isinstance(entry, Tensor) else entry
    layers, shape = (range(shape[0]), shape[1:]) if "{}" in theirs else (range(1), shape)
    for layer in layers:
        tensor = theirs.format(layer)
        if isinstance(entry, Tensor):
            yield Link(tensor, (1,) * entry.leading_ones + shape)
        elif leaf == "kernel" and module.endswith("patches"):
            side = round((shape[0] / 3) ** 0.5)
            yield Link(f"{tensor}.weight", (shape[1], 3, side, side), "convolution")
        elif tensor.endswith("in_proj"):  # PyTorch's attention module packs three projections into one.
            start = _PACKED.index(module.rpartition("/")[2]) * shape[-1]
            rows = slice(start, start + shape[-1])
            yield Link(f"{tensor}_{_SUFFIXES[leaf]}", (3 * shape[-1], *shape[:-1]), "transposed", rows)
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
        for problem, names in (
            ("lacks tensors that its config.json calls for", [name for name in wanted if name not in found]),
            (
                "has tensors that its config.json has no place for",
                [n for n in found if n not in wanted and not unused.fullmatch(n)],
            ),
            (
                "has tensors of other shapes than its config.json calls for",
                [f"{n} {found[n]}, not {s}" for n, s in wanted.items() if found.get(n, s) != s],
            ),
        ):
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                raise UserError(f"{repository.name} {problem}: {', '.join(names[:3])}{more}.")

    def read(self, target: trees.Tree) -> trees.Tree:
        return trees.from_names({name: self._read_array(name, leaf) for name, leaf in trees.by_name(target).items()})

    def _read_array(self, name: str, target: jax.ShapeDtypeStruct) -> jax.Array:
        group = self._links[name]
        layers = np.empty((len(group), target.size // len(group)), target.dtype)
        for layer, link in zip(layers, group, strict=True):
            layer[:] = link.to_ours(self._repository.tensor(link.tensor), layer.shape)
        return cluster.from_whole(layers.reshape(target.shape), target.sharding)


def to_tensors(table: Table, params: trees.Tree) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    arrays = trees.by_name(params)
    for name, group in links(table, params).items():
        for link, array in zip(group, arrays[name] if "/blocks/" in name else [arrays[name]], strict=True):
            tensor = tensors.setdefault(link.tensor, np.empty(link.shape, np.float32))
            part = tensor[link.rows] if tensor.ndim else tensor
            part[...] = link.to_theirs(array).reshape(part.shape)
    return tensors
