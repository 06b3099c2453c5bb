"""Orbax checkpoints: `STEP/params` for using the model, and `STEP/optimizer` and `STEP/state` for going on.

`STEP/checksums` has a checksum of each array, because TensorStore keeps none of an array's bytes.
"""

import contextlib
import dataclasses
import functools
import logging
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from siglip_jax import cluster, heartbeat, text, trees
from siglip_jax.errors import TransportError, UserError

# TensorStore's names for failures that say nothing about what is stored.
_NO_FAULT_OF_THE_FILES = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED"
    "|CURL error|http_response_code='(5..|429|408)"
)
_SUMMED_ON_THE_HOST = 2**23


class DamagedCheckpoint(UserError):
    pass


def _checksum(array: Any, xp: Any = jnp) -> Any:
    """A sum of integers, so it is the same on any mesh. A change to one value always changes it."""
    array = xp.atleast_1d(array.astype(np.uint8) if array.dtype == bool else array)
    words, position = array.view(f"uint{8 * array.dtype.itemsize}").astype(np.uint32), xp.zeros((), np.uint32)
    for length, index in zip(array.shape, xp.indices(array.shape, np.uint32, sparse=True), strict=True):
        position = position * np.uint32(length) + index
    # MurmurHash3's finaliser, which maps 32-bit words one to one.
    words = words + position * np.uint32(0x9E3779B9)
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return xp.sum(words ^ words >> 16, dtype=np.uint32)


@jax.jit
def _checksums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(_checksum, arrays)


def checksums(tree: Any) -> dict[str, int]:
    arrays = trees.flat(tree)
    # NumPy is through a small model sooner than the compiler is.
    if trees.count(arrays) <= _SUMMED_ON_THE_HOST and all(
        getattr(array, "is_fully_addressable", True) for array in arrays.values()
    ):
        return {name: int(_checksum(array, np)) for name, array in jax.device_get(arrays).items()}
    return {name: int(value) for name, value in jax.device_get(_checksums(arrays)).items()}


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose saves were completed."""
    return sorted(ocp.utils.checkpoint_steps(folder)) if folder.exists() else []


def stored_shapes(folder: epath.Path, step: int, item: str) -> Any:
    """For a reader that does not know them."""
    path = folder / str(step)
    if not (path / item).exists():
        held = sorted(own.name for own in path.iterdir() if own.is_dir() and own.name != "checksums")
        raise UserError(f"The checkpoint {path} has no {item}. It has: {', '.join(held)}.")
    try:
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            arrays = handler.metadata(path / item).tree
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
    except Exception as error:
        raise _damaged(folder, step, _problem(path, error)) from error


def _problem(path: epath.Path, error: Exception) -> str:
    """What is wrong with the files. TensorStore's failures reach us as bare exceptions."""
    cause = str(error.__cause__ or error)
    _silence_abandoned_reads()
    if any(map(_is_no_fault_of_the_files, (error, error.__cause__, error.__context__))):
        raise TransportError(f"The checkpoint {path} could not be fetched ({cause[:200]}).") from error
    return " ".join(cause[:200].split())


def _damaged(folder: epath.Path, step: int, problem: str) -> DamagedCheckpoint:
    earlier = [other for other in saved_steps(folder) if other < step]
    advice = f" The one before it is {folder.parent}@{earlier[-1]}." if earlier else ""
    return DamagedCheckpoint(f"The checkpoint {folder / str(step)} is damaged ({problem}).{advice}")


def read_item(folder: epath.Path, step: int, item: str, target: Any) -> Any:
    """Reads the arrays in `target` straight into its shardings, whichever devices wrote them, and verifies them."""
    path, shardings = folder / str(step), [leaf.sharding for leaf in jax.tree.leaves(target)]
    is_shared = not all(placement.is_fully_addressable for placement in shardings)
    restored, expected, problem = None, None, None
    try:
        restored, expected = _restore(path, item, target)
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:
        problem = _problem(path, error)
    if cluster.on_any_host(problem is not None) if is_shared else problem is not None:
        problem = problem or "another host cannot read its part"
    elif expected is not None:
        wrong = [name for name, value in checksums(restored).items() if expected.get(name) != value]
        problem = f"the checksum of {item}/{wrong[0]} is wrong" if wrong else None
    if problem is not None:
        raise _damaged(folder, step, problem)
    return jax.tree.map(lambda array, like: array.astype(like.dtype), restored, target)


def _is_no_fault_of_the_files(error: BaseException | None) -> bool:
    is_io = isinstance(error, TransportError | OSError) and not isinstance(error, FileNotFoundError)
    return is_io or bool(_NO_FAULT_OF_THE_FILES.search(str(error)))


@functools.cache
def _silence_abandoned_reads() -> None:
    """After one read has failed, Orbax abandons the others, and each would print a traceback as it is collected."""
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)
        if not (code and "orbax" in code.co_filename):
            report(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(lambda record: not re.search("orbax|TensorStore|OCDBT", record.getMessage()))


def _restore(path: epath.Path, item: str, target: Any) -> tuple[Any, dict[str, int] | None]:
    """The arrays, and their checksums, which runs of format 2 and before did not keep."""
    expected = None
    if (path / "checksums").exists():
        expected = dict(text.parse_json((path / "checksums/metadata").read_bytes(), "its list of checksums")[item])
    # A checksum is of the array as it was stored, and weights are stored as float32.
    stored = jax.tree.map(lambda x: x.update(dtype=jnp.float32), target) if item == "params" else target
    arguments = ocp.args.PyTreeRestore(
        stored, restore_args=ocp.checkpoint_utils.construct_restore_args(stored), partial_restore=True
    )
    # The handler, unlike a Checkpointer, does not wait for other hosts.
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        restored = handler.restore(path / item, args=arguments)
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(restored)):
        raise ValueError("it lacks arrays that this model has")
    return restored, expected


@dataclasses.dataclass
class _LatestAndNeeded(ocp.checkpoint_managers.PreservationPolicy):
    latest: int
    needed: Callable[[], set[int | None]]

    def kept(self, steps: Sequence[int]) -> set[int | None]:
        return {*sorted(steps)[-self.latest :], *self.needed()}

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> Sequence[bool]:
        kept = self.kept([checkpoint.step for checkpoint in checkpoints])
        return [checkpoint.step in kept for checkpoint in checkpoints]


class CheckpointWriter:
    """Saves in the background. An old checkpoint is deleted only once a newer one is complete."""

    def __init__(self, folder: epath.Path, *, keep: int, needed: Callable[[], set[int | None]]) -> None:
        self._folder, self._policy = folder, _LatestAndNeeded(keep, needed)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy,
            cleanup_tmp_directories=True,
            save_root_metadata=False,
            enable_async_checkpointing=True,
            # Long enough to wait out the bucket.
            async_options=ocp.AsyncOptions(
                timeout_secs=1800, post_finalization_callback=lambda: heartbeat.beat(saved=True)
            ),
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, **items: Any) -> None:
        arguments = ocp.args.Composite(
            checksums=ocp.args.JsonSave({name: checksums(tree) for name, tree in items.items()}),
            **{name: ocp.args.PyTreeSave(tree) for name, tree in items.items()},
        )
        self._guarded(lambda: self._manager.save(step, args=arguments, force=True))

    def wait(self) -> None:
        self._guarded(self._manager.wait_until_finished)

    def prune(self) -> None:
        """After the last evaluation, which may have displaced the best checkpoint."""
        self.wait()
        steps = self._manager.all_steps()
        for step in sorted(set(steps) - self._policy.kept(steps)):
            self._manager.delete(step)

    def close(self) -> None:
        self._guarded(self._manager.close)

    def _guarded(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except (OSError, ValueError) as error:
            is_full = "No space left" in str(error) or "RESOURCE_EXHAUSTED" in str(error)
            raise OSError(
                f"A checkpoint could not be written to {self._folder} ({'the disk is full' if is_full else error}). "
                "The earlier ones are intact, and the same command resumes from them."
            ) from error
