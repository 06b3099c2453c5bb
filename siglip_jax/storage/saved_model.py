"""What `model.save` writes: one safetensors file, so that it appears and is replaced whole."""

import dataclasses
import functools
import json
import zlib
from typing import Any

import jax
import numpy as np
import tokenizers
from etils import epath

from siglip_jax import cluster, files, text, trees
from siglip_jax.errors import UserError
from siglip_jax.storage.description import Description
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.storage.tensor_files import TensorFile, empty_for_device, tensor_bytes, write_tensors
from siglip_jax.trees import Tree

FORMAT_VERSION = 2
FILE = "siglip-jax.safetensors"


def check_can_save(out: files.PathLike) -> None:
    """To a new or empty folder, or in place of a model that was saved there."""
    folder = files.absolute(out)
    if (folder / FILE).exists():
        _read_header(folder / FILE, TensorFile(folder / FILE))
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and holds no saved model. Save to a new folder.")


def save(model: StoredModel, out: files.PathLike) -> epath.Path:
    check_can_save(folder := files.absolute(out))
    arrays = trees.by_name(model.read_to_host(model.shapes))
    if cluster.is_leader():
        header = {
            "format_version": FORMAT_VERSION,
            "description": dataclasses.asdict(model.description),
            "checksums": {name: zlib.crc32(tensor_bytes(array)) for name, array in arrays.items()},
        }
        tokenizer = {"tokenizer": model.tokenizer.definition.to_str()} if model.tokenizer else {}
        folder.mkdir(parents=True, exist_ok=True)
        with files.draft(folder / FILE) as file:
            write_tensors(file, arrays, {"siglip_jax": json.dumps(header)} | tokenizer)
    return folder


def _read_header(path: epath.Path, tensors: TensorFile) -> dict[str, Any]:
    header = text.parse_json(tensors.metadata.get("siglip_jax", "null"), path)
    if not isinstance(header, dict) or type(header.get("format_version")) is not int:
        raise UserError(f"{path} is not a file as siglip-jax wrote it.")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer siglip-jax (format {header['format_version']}).")
    return header


class SavedModel(StoredModel):
    def __init__(self, folder: epath.Path) -> None:
        self.reference, self._path = str(folder), folder / FILE
        self._tensors = TensorFile(self._path)
        header = _read_header(self._path, self._tensors)
        self.description = Description.parse(header.get("description"), f"The description in {self._path}")
        self._checksums = header.get("checksums") or {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self.description.reads_text:
            return None
        try:
            definition = tokenizers.Tokenizer.from_buffer(self._tensors.metadata.get("tokenizer", "").encode())
        except ValueError as error:
            raise UserError(f"{self._path} is damaged: its tokenizer cannot be read ({error}).") from None
        return self.description.tokenizer(definition)

    def weight_files(self) -> list[str]:
        return [str(self._path)]

    def read(self, target: Tree) -> Tree:
        def read_array(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            array = empty_for_device(jax.ShapeDtypeStruct(like.shape, np.float32))
            if fits := self._tensors.shapes.get(name) == like.shape:
                self._tensors.read_into(name, array)
            if not fits or zlib.crc32(tensor_bytes(array)) != self._checksums.get(name):
                raise UserError(f"{self._path} is damaged: {name} is not as it was saved.")
            return cluster.from_whole(array.astype(like.dtype, copy=False), like.sharding)

        return trees.from_names({name: read_array(name, like) for name, like in trees.by_name(target).items()})
