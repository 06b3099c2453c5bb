"""The files of a Hugging Face model, in a folder or on the Hub."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from siglip_jax import files, text
from siglip_jax.errors import UserError
from siglip_jax.storage.huggingface import hub
from siglip_jax.storage.tensor_files import TensorFile

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@\w[\w./-]*)?")
OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_NO_PICKLES = "Pickled weights (.bin, .pt) can run code, so they are never read"


def is_hub_id(name: str) -> bool:
    match = _HUB_ID.fullmatch(name)
    # runs/typo looks like a Hub id, but a name from this disk should not be sent out.
    return match is not None and not Path(match[1]).is_dir()


def is_hugging_face(model: files.PathLike) -> bool:
    """Whether MODEL is a Hub id, or a folder that `transformers` or open_clip wrote."""
    if is_hub_id(os.fspath(model)) or (files.absolute(model) / OPEN_CLIP_CONFIG).is_file():
        return True
    path = files.absolute(model) / "config.json"
    config = text.parse_json(path.read_bytes(), path) if path.is_file() else None
    return isinstance(config, dict) and "model_type" in config


class Repository:
    """Fetches files as they are asked for, so an unsupported model is refused before its weights are downloaded."""

    def __init__(self, model: files.PathLike) -> None:
        self.name, self._folder = os.fspath(model), files.absolute(model)
        self._on_hub = not self._folder.exists()
        if self._on_hub and not is_hub_id(self.name):
            raise UserError(
                f"There is no model at {self.name}. MODEL is a run's folder, or a Hugging Face folder or id."
            )
        if not self._on_hub:
            self.name = str(self._folder)
        self.config_name, self.config = self._read_config()
        if not self.config:
            raise UserError(
                f"{self.name} has no config.json, so it is neither a run's folder nor a Hugging Face model."
            )

    def _read_config(self) -> tuple[str, dict[str, Any]]:
        """That of `transformers` if there is one, and else that of open_clip."""
        if not (self._on_hub or self._folder.is_dir()):
            return "config.json", {}
        config, failure = dict[str, Any](), None
        if not (
            self._on_hub and hub.is_cached(self.name, OPEN_CLIP_CONFIG) and not hub.is_cached(self.name, "config.json")
        ):
            try:
                config = self.json("config.json")
            except UserError as error:
                failure = error
        with contextlib.suppress(*[UserError] * bool(failure)):
            if "model_type" not in config and (other := self.json(OPEN_CLIP_CONFIG)):
                return OPEN_CLIP_CONFIG, other
        if failure:
            raise failure
        return "config.json", config

    def file(self, name: str) -> epath.Path | None:
        if self._on_hub:
            return hub.fetch(self.name, name)
        return self._folder / name if (self._folder / name).exists() else None

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        value = text.parse_json(path.read_bytes(), path) if path else {}
        if not isinstance(value, dict):
            raise UserError(f"{path} is not a JSON object, so {self.name} is not a Hugging Face model.")
        return value

    def weight_files(self) -> list[epath.Path]:
        if self.config_name == OPEN_CLIP_CONFIG:
            if not (path := self.file(OPEN_CLIP_WEIGHTS)):
                raise UserError(f"{self.name} has no {OPEN_CLIP_WEIGHTS}. {_NO_PICKLES}: save them as safetensors.")
            return [path]
        paths = self._own_weight_files()
        if not paths and self._on_hub and (converted := hub.converted_copy(self.name)):
            paths = Repository(converted)._own_weight_files()
        if not paths:
            raise UserError(
                f"{self.name} has no model.safetensors. {_NO_PICKLES}: save the model again with `save_pretrained`."
            )
        return paths

    def _own_weight_files(self) -> list[epath.Path]:
        if path := self.file("model.safetensors"):
            return [path]
        names = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        paths = {name: self.file(name) if Path(name).name == name else None for name in names}
        if lacking := [name for name, path in paths.items() if path is None]:
            raise UserError(f"{self.name} lacks {lacking[0]}, which its index lists.")
        return list(filter(None, paths.values()))

    @contextlib.contextmanager
    def reading_settings(self) -> Iterator[None]:
        """Around code that takes the JSON files at their word. They may be another program's, or edited by hand."""
        try:
            yield
        except UserError:
            raise
        except (TypeError, KeyError, AttributeError, IndexError, ValueError, ZeroDivisionError) as error:
            writer = "open_clip" if self.config_name == OPEN_CLIP_CONFIG else "`transformers`"
            raise UserError(
                f"{self.name} has a {self.config_name}, or other settings, that are not as {writer} writes them "
                f"({type(error).__name__}: {error})."
            ) from error

    @functools.cached_property
    def tensor_files(self) -> dict[str, TensorFile]:
        """By the name of each tensor, the file that holds it."""
        return {name: file for file in map(TensorFile, self.weight_files()) for name in file.shapes}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: file.shapes[name] for name, file in self.tensor_files.items()}

    def prefix_of(self, ending: str) -> str:
        """The path to the one tensor whose name ends so."""
        found = [name for name in self.tensor_files if name.endswith(f".{ending}")]
        if len(found) != 1:
            raise UserError(f"{self.name} has {len(found)} tensors called {ending}, and its config.json calls for one.")
        return found[0].removesuffix(f".{ending}")
