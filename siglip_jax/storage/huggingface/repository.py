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
from siglip_jax.errors import TransportError, UserError
from siglip_jax.storage.tensor_files import TensorFile

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def _is_hub_id(name: str) -> bool:
    match = _HUB_ID.fullmatch(name)
    # runs/typo looks like a Hub id, but a name from this disk should not be sent out.
    return match is not None and not Path(match[1]).is_dir()


def is_hugging_face(model: files.PathLike) -> bool:
    """Whether MODEL is a Hub id, or a folder with a config.json from `transformers`."""
    if _is_hub_id(os.fspath(model)):
        return True
    path = files.absolute(model) / "config.json"
    config = text.parse_json(path.read_bytes(), path) if path.is_file() else None
    return isinstance(config, dict) and "model_type" in config


class Repository:
    """Fetches files as they are asked for, so an unsupported model is refused before its weights are downloaded."""

    def __init__(self, model: files.PathLike) -> None:
        self.name, self._folder = os.fspath(model), files.absolute(model)
        self._on_hub = not self._folder.exists()
        if self._on_hub and not _is_hub_id(self.name):
            raise UserError(
                f"There is no model at {self.name}. MODEL is a run's folder, or a Hugging Face folder or id."
            )
        if not self._on_hub:
            self.name = str(self._folder)
        self.config: dict[str, Any] = self.json("config.json") if self._on_hub or self._folder.is_dir() else {}
        if not self.config:
            raise UserError(
                f"{self.name} has no config.json, so it is neither a run's folder nor a Hugging Face model."
            )

    def file(self, name: str) -> epath.Path | None:
        if not self._on_hub:
            return self._folder / name if (self._folder / name).exists() else None
        import huggingface_hub  # Slow to import.

        # A cached model is used as it is, which needs no network.
        cached = huggingface_hub.try_to_load_from_cache(self.name, name)
        if cached is not None:
            return epath.Path(cached) if isinstance(cached, str) else None
        try:
            return epath.Path(huggingface_hub.hf_hub_download(self.name, name))
        except (huggingface_hub.errors.EntryNotFoundError, OSError, ValueError) as error:
            # A mirror of the Hub answers with a bare 404.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            is_absent = isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError)
            if (
                is_absent
                or (status == 404 and name != "config.json")
                or (name != "config.json" and not name.endswith(".safetensors") and huggingface_hub.is_offline_mode())
            ):
                return None
            status = status or getattr(getattr(error, "response", None), "status_code", None)
            is_unreachable = status is None and isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
            is_transient = status in (408, 429, *range(500, 600)) or (
                is_unreachable and not huggingface_hub.is_offline_mode()
            )
            raise (TransportError if is_transient else UserError)(
                f"{self.name} is not a folder here, and its {name} could not be fetched from Hugging Face: "
                f"{str(error).strip().splitlines()[0]}"
            ) from None

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        value = text.parse_json(path.read_bytes(), path) if path else {}
        if not isinstance(value, dict):
            raise UserError(f"{path} is not a JSON object, so {self.name} is not a Hugging Face model.")
        return value

    def weight_files(self) -> list[epath.Path]:
        if self.file("model.safetensors"):
            names = ["model.safetensors"]
        else:
            names = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        if not names:
            raise UserError(
                f"{self.name} has no model.safetensors. Pickled weights (.bin, .pt) can run code, so they are never "
                "read: save the model again with `save_pretrained`."
            )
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
            raise UserError(
                f"{self.name} has a config.json, or other settings, that are not as `transformers` writes them "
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
