"""A model's weights from the two places where a run keeps them, with LoRA's adapters merged in."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from siglip_jax import sharding, trees
from siglip_jax.models import lora
from siglip_jax.storage import checkpoints
from siglip_jax.trees import Tree


class RunWeights:
    """A stack that is frozen in part has its lowest layers in `frozen`, and the others in the checkpoint."""

    def __init__(self, folder: epath.Path, step: int, frozen: epath.Path | None) -> None:
        self._places = [*([(frozen, 0)] if frozen else []), (folder, step)]

    @functools.cached_property
    def _held(self) -> list[Tree]:
        return [trees.by_name(checkpoints.stored_shapes(*place, "params")) for place in self._places]

    @property
    def shapes(self) -> Tree:
        names = sorted({name for held in self._held for name in held if name.rpartition("/")[2] not in lora.ADAPTER})
        return trees.from_names({name: jax.eval_shape(_joined, _pieces(self._held, name)) for name in names})

    def read(self, target: Tree) -> Tree:
        if len(self._places) == 1:
            return checkpoints.read_item(*self._places[0], "params", target)
        wanted, placements = trees.by_name(target), dict[str, Any]()
        for name, like in wanted.items():
            if not _pieces(self._held, name):
                raise checkpoints.DamagedCheckpoint(f"The run {self._places[0][0].parent} is damaged: it lacks {name}.")
            placements |= {name: like.sharding} | dict.fromkeys(
                self._adapter(name), sharding.replicated(like.sharding.mesh)
            )
        arrays = []
        for place, held in zip(self._places, self._held, strict=True):
            own = {name: like.update(sharding=placements[name]) for name, like in held.items() if name in placements}
            arrays.append(trees.by_name(checkpoints.read_item(*place, "params", trees.from_names(own))) if own else {})

        def whole(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            # Each piece is let go as it is used, so that the model is never held twice.
            parts = [[own.pop(part) for own in arrays if part in own] for part in (name, *self._adapter(name))]
            is_ready = len(parts) == len(parts[0]) == 1
            return (parts[0][0] if is_ready else jax.jit(_merged, out_shardings=like.sharding)(parts)).astype(
                like.dtype
            )

        return trees.from_names({name: whole(name, like) for name, like in wanted.items()})

    def _adapter(self, name: str) -> list[str]:
        names = [name.removesuffix("kernel") + leaf for leaf in lora.ADAPTER]
        return names if _pieces(self._held, names[0]) else []


def _pieces(held: list[Tree], name: str) -> list[Any]:
    return [own[name] for own in held if name in own]


def _joined(pieces: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(pieces) if len(pieces) > 1 else pieces[0]


def _merged(parts: list[list[jax.Array]]) -> jax.Array:
    array, *adapter = map(_joined, parts)
    return lora.merged(array, *adapter) if adapter else array
