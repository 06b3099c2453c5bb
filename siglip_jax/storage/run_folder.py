"""A run's folder. docs/design.md lists what it holds."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import filelock
import pydantic
import tokenizers
from etils import epath

from siglip_jax import files
from siglip_jax.config import loading
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.chat import Chat
from siglip_jax.data.tokenizer import Tokenizer, read_definition
from siglip_jax.errors import UserError
from siglip_jax.models.dual_encoder import Params
from siglip_jax.storage import checkpoints
from siglip_jax.storage.stored_model import Description, StoredModel, StoredVlm, VlmDescription

FORMAT_VERSION = 2
_OWN_FILES = ("config.json", "model.json", "tokenizer.json", "metrics.jsonl", "checkpoints", "best.json", "before.json")


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.tokenizer = self.path / "tokenizer.json"

    def read(self, name: str) -> Any:
        """One of the folder's JSON files, or None if it is not there."""
        path = self.path / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}).") from None

    def write(self, name: str, value: Any) -> None:
        files.write_json(self.path / name, value)

    def _stored_config(self) -> dict[str, Any] | None:
        stored = self.read("config.json")
        if not isinstance(stored, dict) or "format_version" not in stored:
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.path} was written by a newer siglip-jax (format {stored['format_version']}). Upgrade."
            )
        return stored

    @property
    def is_run(self) -> bool:
        return self._stored_config() is not None

    @property
    def config(self) -> TrainConfig:
        stored = self._stored_config() or {}
        return loading.resolve({k: v for k, v in stored.items() if k not in ("format_version", "data_fingerprint")})

    @property
    def data_fingerprint(self) -> str | None:
        return (self._stored_config() or {}).get("data_fingerprint")

    @property
    def steps(self) -> list[int]:
        return checkpoints.saved_steps(self.checkpoints)

    @property
    def has_progress(self) -> bool:
        return bool(self.steps or self.rows())

    def rows(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, without a last line that a kill cut short."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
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

    def check_is_for(self, config: TrainConfig, data_fingerprint: str | None = None) -> None:
        """Refuses a folder that holds anything but this run. A run that never made a step counts as nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. --workdir takes a folder.")
        stored = self._stored_config()
        if stored is None:
            if found := [name for name in _OWN_FILES if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {found[0]}, which is not from a run. Use another --workdir.")
            return
        before, now = loading.result_fields(self.config), loading.result_fields(config)
        changes = [
            f"{field}: {before[field]!r} there, {now[field]!r} here" for field in now if before[field] != now[field]
        ]
        if data_fingerprint not in (None, self.data_fingerprint):
            moved = stored["data"]["train"] != config.data.train
            changes.append(
                f"data.train: {stored['data']['train']} there, other data at {config.data.train} here"
                if moved
                else f"data.train: {config.data.train} has changed"
            )
        if changes and self.has_progress:
            raise UserError(
                f"{self.path} holds a different run:\n  " + "\n  ".join(changes) + "\nRestore these to resume it. "
                f"Or use another --workdir, with --config.init_from={self.path} to start from its weights."
            )

    def write_config(self, config: TrainConfig, data_fingerprint: str) -> None:
        header = {"format_version": FORMAT_VERSION, "data_fingerprint": data_fingerprint}
        self.write("config.json", header | dataclasses.asdict(config))

    def write_model(self, description: Any, tokenizer: tokenizers.Tokenizer | None) -> None:
        if tokenizer:
            files.write_atomically(self.tokenizer, tokenizer.to_str())
        self.write("model.json", {"format_version": FORMAT_VERSION} | dataclasses.asdict(description))

    @property
    def holds_vlm(self) -> bool:
        return (self._stored_config() or {}).get("task") == "caption"

    def read_description(self) -> Description:
        return self._read_model(Description)

    def read_vlm(self) -> tuple[VlmDescription, Chat]:
        description = self._read_model(VlmDescription)
        return description, Chat(read_definition(self.tokenizer), description.chat)

    def _read_model(self, kind: type) -> Any:
        try:
            return pydantic.TypeAdapter(kind).validate_python(self.read("model.json"))
        except pydantic.ValidationError as error:
            raise UserError(f"{self.path / 'model.json'} is missing or damaged: {error.errors()[0]['msg']}.") from None

    def read_tokenizer(self, description: Description) -> Tokenizer | None:
        text = description.architecture.text
        return Tokenizer.read(self.tokenizer, length=text.length) if text else None

    def find_step(self, name: str | None) -> int:
        """The checkpoint that a number, "best" or "latest" names."""
        steps = self.steps
        if not steps:
            raise UserError(f"{self.path} has no checkpoint yet.")
        if name == "best":
            if not (best := self.read("best.json")):
                raise UserError(f"{self.path} has not been evaluated, so it has no best checkpoint.")
            name = str(best["step"])
        if name in (None, "latest"):
            return steps[-1]
        if name not in map(str, steps):
            raise UserError(f"{self.path} has no checkpoint {name}. It has: {', '.join(map(str, steps))}.")
        return int(str(name))


class RunModel(StoredModel):
    def __init__(self, run: RunFolder, step: str | None = None) -> None:
        self.run, self.step = run, run.find_step(step)
        self.reference, self.description = f"{run.path}@{self.step}", run.read_description()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.run.read_tokenizer(self.description)

    def read(self, target: Params) -> Params:
        return checkpoints.read_item(self.run.checkpoints, self.step, "params", target)


class RunVlm(StoredVlm):
    def __init__(self, run: RunFolder, step: str | None = None) -> None:
        self.run, self.step = run, run.find_step(step)
        self.reference, (self.description, self.chat) = f"{run.path}@{self.step}", run.read_vlm()

    def read(self, target: Params) -> Params:
        return checkpoints.read_item(self.run.checkpoints, self.step, "params", target)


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
