"""Reads and writes safetensors files, on a disk or in a bucket."""

import json
import math
import os
import shutil
import struct
import weakref
from collections.abc import Mapping
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors
from etils import epath

from siglip_jax import files
from siglip_jax.errors import UserError

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
# XLA's CPU back end takes over an array that starts on such a boundary, and copies any other.
_ALIGNMENT = 64


class TensorFile:
    """Reads into the caller's arrays. The library maps the file, which would keep a second copy of it resident."""

    def __init__(self, path: epath.Path) -> None:
        self._path, local = path, local_copy(path)
        try:
            self.metadata: dict[str, str] = safetensors.safe_open(local, "numpy").metadata() or {}
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete ({error}).") from None
        self._descriptor = os.open(local, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        (length,) = struct.unpack("<Q", os.pread(self._descriptor, 8, 0))
        self._entries, self._start = json.loads(os.pread(self._descriptor, length, 8)), 8 + length
        self._entries.pop("__metadata__", None)
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(own["shape"]) for name, own in self._entries.items()}

    def read_into(self, name: str, target: np.ndarray, first: int = 0) -> None:
        """Fills `target`, which may be a transposed view, with the tensor's elements from number `first` on."""
        entry, target = self._entries[name], np.atleast_1d(target)
        if entry["dtype"] not in _TYPES:
            raise UserError(f"{self._path} holds {name} as {entry['dtype']}. Supported: {', '.join(_TYPES)}.")
        rows = max(64, 2**16 // math.prod(target.shape[1:]))
        buffer = np.empty(target[:rows].shape, _TYPES[entry["dtype"]])
        offset = self._start + entry["data_offsets"][0] + first * buffer.itemsize
        for start in range(0, len(target), rows):
            block = buffer[: len(target) - start]
            if os.preadv(self._descriptor, [block.reshape(-1).view(np.uint8).data], offset) != block.nbytes:
                raise UserError(f"{self._path} was cut short while it was being read.")
            copy_transposing(block, target[start : start + rows])
            offset += block.nbytes


def copy_transposing(source: np.ndarray, target: np.ndarray) -> None:
    """`target[...] = source`, several times as fast where one of two matrices is a transposed view."""
    if source.ndim != 2 or (source.strides[0] < source.strides[1]) == (target.strides[0] < target.strides[1]):
        target[...] = source
        return
    if source.strides[0] < source.strides[1]:
        source, target = source.T, target.T
    # A strip stays in the cache, once its rows are padded so that they do not all compete for the same lines.
    padded = np.empty((64, source.shape[1] + 16), source.dtype)[:, :-16]
    for start in range(0, len(source), len(padded)):
        strip = padded[: len(source) - start]
        strip[...] = source[start : start + len(strip)]
        target[start : start + len(strip)] = strip


def empty_for_device(like: Any) -> np.ndarray:
    """An array with the shape and type of `like`, which a CPU device can use without a copy."""
    size = like.size * like.dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(like.dtype).reshape(like.shape)


def local_copy(path: epath.Path) -> str:
    """An object in a bucket is downloaded once, into the user's cache."""
    if not files.is_remote(path):
        return str(path)
    copy = files.cache_folder("weights") / files.digest(files.describe([str(path)]))
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with files.open_binary(str(path)) as source, files.draft(copy) as target:
            shutil.copyfileobj(source, target, files.REQUEST_BYTES)
    return str(copy)


def write_tensors(file: IO[bytes], tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """In float32. The library writes either to a private file of its own, or to a second copy in memory."""
    header, start = dict[str, Any](__metadata__=metadata), 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": "F32",
            "shape": tensor.shape,
            "data_offsets": [start, start := start + 4 * tensor.size],
        }
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(struct.pack("<Q", len(encoded)) + encoded)
    for tensor in tensors.values():
        file.write(tensor_bytes(tensor))


def tensor_bytes(tensor: np.ndarray) -> memoryview:
    if not tensor.flags.c_contiguous:
        copy_transposing(tensor, tensor := np.empty(tensor.shape, "<f4"))
    return np.ascontiguousarray(tensor, "<f4").data.cast("B")
