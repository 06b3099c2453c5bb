"""A run's folder. docs/design.md lists what it holds."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import filelock
import fsspec
import jax
import tokenizers
from etils import epath

from siglip_jax import files, outputs, sharding, text
from siglip_jax.config import loading
from siglip_jax.config.length import is_longer
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.checksums import Checksums, differ
from siglip_jax.data.tokenizer import read_definition
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.storage import checkpoints
from siglip_jax.storage.description import Description
from siglip_jax.storage.run_weights import RunWeights
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

FORMAT_VERSION = 4
# What config.json holds besides the config.
_HEADER = ("format_version", "data_fingerprint", "data_checksums", "legacy_data", "steps", "hooks")


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self.checkpoints = self.path / "checkpoints"
        # The weights that training leaves as they are, as a checkpoint of step 0.
        self.frozen = self.path / "frozen"
        self.metrics = self.path / "metrics.jsonl"
        self.tokenizer = self.path / "tokenizer.json"
        self.helpers = self.path / "helpers"

    def read(self, name: str) -> Any:
        """One of the folder's JSON files, or None if it is not there."""
        path = self.path / name
        return text.parse_json(path.read_bytes(), path) if path.is_file() else None

    def write(self, name: str, value: Any) -> None:
        files.write_json(self.path / name, value)

    def _stored_config(self) -> dict[str, Any] | None:
        stored = self.read("config.json")
        if not isinstance(stored, dict) or type(stored.get("format_version")) is not int:
            return None
        if stored["format_version"] > FORMAT_VERSION:
            who = "a newer siglip-jax" if "data_fingerprint" in stored else "another program, or a newer siglip-jax"
            raise UserError(f"{self.path / 'config.json'} was written by {who} (format {stored['format_version']}).")
        return stored if "data_fingerprint" in stored else None

    @property
    def is_run(self) -> bool:
        return self._stored_config() is not None

    @property
    def config(self) -> TrainConfig:
        stored = self._stored_config() or {}
        return loading.resolve({k: v for k, v in stored.items() if k not in _HEADER})

    @property
    def has_legacy_data(self) -> bool:
        """Whether the run began in format 2 or before, and so must keep that way of reading and splitting its data."""
        stored = self._stored_config()
        return stored is not None and stored.get("legacy_data", True) and self.has_progress

    def has_other_data(self, fingerprint: str | None, checksums: Checksums) -> bool:
        stored = self._stored_config() or {}
        return fingerprint not in (None, stored.get("data_fingerprint")) or differ(
            checksums, stored.get("data_checksums", {})
        )

    @property
    def steps(self) -> list[int]:
        return checkpoints.saved_steps(self.checkpoints)

    @property
    def has_frozen(self) -> bool:
        return bool(checkpoints.saved_steps(self.frozen))

    def clear_start(self) -> None:
        """Removes what a run that never made a checkpoint has left."""
        (self.path / "before.json").unlink(missing_ok=True)
        self.frozen.rmtree(missing_ok=True)

    @property
    def last_step(self) -> int | None:
        """Where the run is to end. Formats 1 and 2 do not say."""
        return (self._stored_config() or {}).get("steps")

    @property
    def has_progress(self) -> bool:
        return bool(self.steps or self.rows())

    def pin(self, step: int, dependant: str) -> None:
        """Keeps a checkpoint while the run goes on. A finished run prunes nothing more, and is left as it is."""
        is_read_only = not files.is_remote(self.path) and not os.access(self.path, os.W_OK)
        if not is_read_only and self.last_step not in self.steps:
            (self.path / "pinned").mkdir(exist_ok=True)
            files.write_atomically(self.path / "pinned" / str(step), os.fsencode(f"{dependant}\n"))

    @property
    def pinned_steps(self) -> set[int]:
        folder = self.path / "pinned"
        return {int(path.name) for path in folder.iterdir() if path.name.isdecimal()} if folder.exists() else set()

    def set_aside(self, step: int) -> None:
        """Moves a damaged checkpoint out of the way, and deletes nothing."""
        _move(self.checkpoints / str(step), self.path / "damaged" / f"{step}-{time.time_ns()}")

    def go_back(self, step: int) -> epath.Path:
        """Moves the checkpoints after `step` into a run folder of their own, which is a MODEL like any other."""
        later = [own for own in self.steps if own > step]
        names = (f"{later[-1]}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        folder = next(path for name in names if not (path := self.path / "shorter" / name).exists())
        folder.mkdir(parents=True)
        for name in ("config.json", "model.json", "tokenizer.json", "metrics.jsonl"):
            if (self.path / name).exists():
                files.write_atomically(folder / name, (self.path / name).read_bytes())
        if self.has_frozen:
            fsspec.url_to_fs(str(self.frozen))[0].copy(str(self.frozen), str(folder / "frozen"), recursive=True)
        if (self.read("best.json") or {}).get("step") in later:
            _move(self.path / "best.json", folder / "best.json")
        for own in reversed(later):
            _move(self.checkpoints / str(own), folder / "checkpoints" / str(own))
        return folder

    def rows(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, without a last line that a kill cut short."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{self.metrics} has a line that is not JSON ({error}). Mend or delete that line."
            ) from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second trainer out. A bucket has no locks."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                if not files.is_remote(self.path):
                    stack.enter_context(filelock.FileLock(str(self.path / ".lock"), timeout=0))
            except filelock.Timeout:
                raise UserError(
                    f"Another process is training in {self.path}. Stop it, or use another --workdir."
                ) from None
            yield

    def check_is_for(
        self, config: TrainConfig, data: TrainingSet | None = None, hooks: dict[str, Any] | None = None
    ) -> None:
        """Refuses a folder that holds anything but this run. A run that never made a step counts as nothing.

        `hooks` is what is known of the user's code in the config.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. --workdir takes a folder.")
        stored = self._stored_config()
        # Figures from before format 3 have no seal.
        for name in () if stored and stored.get("legacy_data", True) else outputs.RUN_FIGURES:
            outputs.check_replaceable(self.path / name)
        if stored is None:
            # A sweep leaves result.json for a run that could not start.
            if found := [name for name in outputs.RUN_FILES if name != "result.json" and (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {found[0]}, which is not from a run. Use another --workdir.")
            return
        before, now = loading.result_fields(self.config), loading.result_fields(config)
        advice = f"`siglip resume {self.path}` carries it on with its own config."
        if is_longer(config, self.config) and config.optimizer.schedule == "cosine":
            advice += " A cosine schedule cannot be made longer; wsd, constant and rsqrt can."
        elif is_longer(config, self.config):
            before |= {field: now[field] for field in ("total_examples", "epochs", "planned_steps")}
        if hooks is not None:
            before, now = before | stored.get("hooks", {}), now | json.loads(json.dumps(hooks))
        changes = [
            f"{field}: {before.get(field)!r} there, {now.get(field)!r} here"
            for field in now | before
            if not _is_same(before.get(field), now.get(field), measured=field in (hooks or ()))
        ]
        if data and self.has_progress and self.has_other_data(data.fingerprint, data.checksums):
            there, here = (own.data.train or "a Python data set" for own in (self.config, config))
            changes.append(
                f"data.train: {here} has changed"
                if there == here
                else f"data.train: {there} there, other data at {here} here"
            )
            advice = f"With its own data, {advice}"
        if changes and self.has_progress:
            raise UserError(
                f"{self.path} holds a different run:\n  " + "\n  ".join(changes) + f"\n{advice} "
                f"Or use another --workdir, with --config.init_from={self.path} to start from its weights."
            )

    def write_config(self, config: TrainConfig, data: TrainingSet, hooks: dict[str, Any], steps: int) -> None:
        values = FORMAT_VERSION, data.fingerprint, data.checksums, data.sources[0].location.legacy, steps, hooks
        header = dict(zip(_HEADER, values, strict=True))
        self.write("config.json", header | dataclasses.asdict(config))

    def write_model(self, description: Description | None, tokenizer: tokenizers.Tokenizer | None) -> None:
        if tokenizer:
            files.write_atomically(self.tokenizer, tokenizer.to_str())
        fields = dataclasses.asdict(description) if description else {"family": None}
        self.write("model.json", {"format_version": FORMAT_VERSION} | fields)

    def read_description(self) -> Description:
        stored = self.read("model.json")
        if isinstance(stored, dict):
            # Formats 1 and 2 have no family.
            stored.setdefault("family", "vlm" if "chat" in stored else "dual_encoder")
            if stored["family"] is None:
                raise UserError(
                    f"{self.path} trained a module that only your code knows. "
                    "`siglip_jax.read_checkpoint` gives its parameters."
                )
        return Description.parse(stored, self.path / "model.json")

    def read_tokenizer(self, description: Description) -> Any:
        return description.tokenizer(read_definition(self.tokenizer)) if description.reads_text else None

    def weights(self, step: int) -> RunWeights:
        return RunWeights(self.checkpoints, step, self.frozen if self.has_frozen else None)

    def find_step(self, name: str | None) -> int:
        """The checkpoint that a number, "best" or "latest" names. None is the latest, unless the run stopped early."""
        steps = self.steps
        if not steps:
            raise UserError(f"{self.path} has no checkpoint yet.")
        best = self.read("best.json") if name in (None, "best") else None
        if name == "best" or (best and best.get("stopped_at") == steps[-1]):
            if not best:
                raise UserError(f"{self.path} has not been evaluated, so it has no best checkpoint.")
            name = str(best["step"])
        if name in (None, "latest"):
            return steps[-1]
        if name not in map(str, steps):
            raise UserError(f"{self.path} has no checkpoint {name}. It has: {', '.join(map(str, steps))}.")
        return int(str(name))


def _move(source: epath.Path, target: epath.Path) -> None:
    if files.is_remote(source):
        fsspec.filesystem("gs").mv(str(source), str(target), recursive=True)
    else:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)


def _is_same(first: Any, second: Any, *, measured: bool) -> bool:
    """A figure that was measured may differ a little between one kind of device and another."""
    if measured and isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=0.02)
    return first == second


class RunModel(StoredModel):
    def __init__(self, run: RunFolder, step: str | None = None) -> None:
        self.run, self.step = run, run.find_step(step)
        self.reference, self.description = f"{run.path}@{self.step}", run.read_description()

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.run.read_tokenizer(self.description)

    def weight_files(self) -> list[str]:
        folder = self.run.checkpoints / str(self.step)
        return [str(folder / name) for name in ("_CHECKPOINT_METADATA", "params/manifest.ocdbt", "checksums/metadata")]

    def keep_for(self, dependant: str) -> None:
        self.run.pin(self.step, dependant)

    def read(self, target: Tree) -> Tree:
        return self.run.weights(self.step).read(target)


def read_checkpoint(run: files.PathLike, item: str = "params") -> Tree:
    """A run's "params", or its extra "state" by name, as nested dicts of NumPy arrays."""
    if not (found := find_run(run)):
        raise UserError(f"{run} is not a run's folder.")
    folder, step = found[0].checkpoints, found[0].find_step(found[1])
    if item == "params":
        weights = found[0].weights(step)
        return jax.device_get(weights.read(sharding.on_one_local_device(weights.shapes)))
    target = sharding.on_one_local_device(checkpoints.stored_shapes(folder, step, item))
    return jax.device_get(checkpoints.read_item(folder, step, item, target))


def find_run(model: files.PathLike) -> tuple[RunFolder, str | None] | None:
    """The run and step in `RUN`, `RUN@STEP` or `RUN/checkpoints/STEP`."""
    path = files.absolute(model)
    readings: list[tuple[epath.Path, str | None]] = [(path, None)]
    if "@" in path.name:
        folder, _, step = str(path).rpartition("@")
        readings.append((epath.Path(folder), step))
    if path.parent.name == "checkpoints":
        readings.append((path.parent.parent, path.name))
    return next(((RunFolder(folder), step) for folder, step in readings if RunFolder(folder).is_run), None)
