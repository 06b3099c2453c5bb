"""Reads the vectors in a Parquet file's `embedding` column.

Arrow decodes two levels for every number, which takes twenty times as long as copying the numbers. `siglip embed`
stores them plain and uncompressed, so they can be read straight from the file's pages.
"""

import io
import math
import os
import struct
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Float

from siglip_jax import files
from siglip_jax.errors import UserError

_COLUMN = "embedding"
_BATCH_ROWS = 1024
# From parquet.thrift and Thrift's compact protocol.
_DATA_PAGE, _DATA_PAGE_V2, _PLAIN, _RLE = 0, 3, 0, 3
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12
# A smaller file is read at once, and holds no file descriptor.
_MIN_BYTES_LEFT_ON_DISK = 2**26


class PagedVectors:
    """Vectors that stay in a local file. A slice of rows gives an array, and threads may take slices at once."""

    def __init__(self, path: str, pages: list[tuple[int, int]], shape: tuple[int, int]) -> None:
        self._path, self.shape, self._offsets = path, shape, [offset for offset, _ in pages]
        self._starts = np.cumsum([0, *(size for _, size in pages)])
        # It stays valid when `siglip embed` puts a new file in this one's place.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._written = os.fstat(self._descriptor).st_mtime_ns

    def __getitem__(self, rows: slice) -> Float[np.ndarray, "rows dim"]:
        first, last, _ = rows.indices(self.shape[0])
        vectors = np.empty((last - first, self.shape[1]), np.float32)
        unfilled, position = vectors.reshape(-1).view(np.uint8).data, 4 * first * self.shape[1]
        while len(unfilled):
            page = int(self._starts.searchsorted(position, side="right")) - 1
            part = unfilled[: self._starts[page + 1] - position]
            size = os.preadv(self._descriptor, [part], self._offsets[page] + position - int(self._starts[page]))
            if not size or os.fstat(self._descriptor).st_mtime_ns != self._written:
                raise UserError(f"{self._path} has been written to since it was opened. Open it again.")
            unfilled, position = unfilled[size:], position + size
        return vectors


def open_vectors(file: pq.ParquetFile, path: str) -> PagedVectors | Float[np.ndarray, "rows dim"]:
    """In float32. `file` is the open file at `path`, and has at least one row."""
    if paged := _paged(file, path):
        return paged if 4 * math.prod(paged.shape) >= _MIN_BYTES_LEFT_ON_DISK else paged[:]
    vectors, start = np.empty((file.metadata.num_rows, _vector_length(file, path)), np.float32), 0
    for batch in _decoded(file, path):
        vectors[start : (start := start + len(batch))] = batch
    return vectors


def vector_batches(file: pq.ParquetFile, path: str) -> Iterator[Float[np.ndarray, "rows dim"]]:
    """The same, a few at a time."""
    if paged := _paged(file, path):
        yield from (paged[start : start + _BATCH_ROWS] for start in range(0, paged.shape[0], _BATCH_ROWS))
    elif file.metadata.num_rows:
        yield from _decoded(file, path)


def _vector_length(file: pq.ParquetFile, path: str) -> int:
    kind = file.schema_arrow.field(_COLUMN).type
    is_list = pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if not (is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))):
        raise UserError(f"The {_COLUMN} column of {path} holds {kind}, and not lists of numbers.")
    return getattr(kind, "list_size", 0) or len(next(file.iter_batches(1, columns=[_COLUMN]))[_COLUMN].flatten())


def _decoded(file: pq.ParquetFile, path: str) -> Iterator[np.ndarray]:
    length = _vector_length(file, path)
    for batch in file.iter_batches(_BATCH_ROWS, columns=[_COLUMN]):
        if others := set(pc.unique(pc.list_value_length(batch[_COLUMN])).to_pylist()) - {length}:
            raise UserError(f"{path} holds embeddings of length {others.pop() or 0}, and of length {length}.")
        values = batch[_COLUMN].flatten().to_numpy(zero_copy_only=False)
        yield values.astype(np.float32, copy=False).reshape(len(batch), length)


def _paged(file: pq.ParquetFile, path: str) -> PagedVectors | None:
    """None unless the file is local, and all its pages hold plain float32 vectors of one length."""
    kind, pages = file.schema_arrow.field(_COLUMN).type, []
    if files.is_remote(path) or not (pa.types.is_fixed_size_list(kind) and kind.value_type == pa.float32()):
        return None
    number = next(n for n, leaf in enumerate(file.schema) if leaf.path.startswith(f"{_COLUMN}."))
    with files.open_binary(path) as stream:
        for group in filter(lambda group: group.num_rows, map(file.metadata.row_group, range(file.num_row_groups))):
            chunk = group.column(number)
            if chunk.compression != "UNCOMPRESSED" or chunk.has_dictionary_page:
                return None
            try:
                end = stream.seek(chunk.data_page_offset) + chunk.total_compressed_size
                while stream.tell() < end:
                    count, size = _skip_to_values(stream)
                    if size != 4 * count:  # A null takes up no bytes.
                        return None
                    pages.append((stream.seek(size, io.SEEK_CUR) - size, size))
            except (LookupError, TypeError, ValueError, OverflowError, RecursionError, struct.error):
                return None  # Arrow reads it, or says what is wrong with it.
    shape = file.metadata.num_rows, kind.list_size
    return PagedVectors(path, pages, shape) if sum(size for _, size in pages) == 4 * math.prod(shape) else None


def _skip_to_values(stream: IO[bytes]) -> tuple[int, int]:
    """From the start of a page of plain values. Gives their number, nulls included, and their length in bytes."""
    header = _read_struct(stream)
    kind, end = header[1], stream.tell() + header[3]
    # The keys are the numbers of the fields in PageHeader, and in its DataPageHeader (5) or DataPageHeaderV2 (8).
    if kind == _DATA_PAGE and (header[5][2], header[5][3], header[5][4]) == (_PLAIN, _RLE, _RLE):
        for _ in ("repetition levels", "definition levels"):
            stream.seek(struct.unpack("<I", stream.read(4))[0], io.SEEK_CUR)
        return header[5][1], end - stream.tell()
    if kind == _DATA_PAGE_V2 and header[8][4] == _PLAIN:
        return header[8][1], end - stream.seek(header[8][5] + header[8][6], io.SEEK_CUR)
    raise ValueError("The page does not hold plain values.")


def _read_struct(stream: IO[bytes]) -> dict[int, Any]:
    """The integers and inner structs of a page's header, by field number."""
    fields, number = dict[int, Any](), 0
    while tag := stream.read(1)[0]:
        number, kind = number + (tag >> 4), tag & 15
        if tag < 16 or kind not in (*_BOOLEANS, *_INTEGERS, _BINARY, _STRUCT):
            raise ValueError(f"A page's header has no field with the tag {tag}.")
        if kind in _INTEGERS:
            fields[number] = _read_varint(stream) >> 1  # Zigzag coding; none of those that are used is negative.
        elif kind == _BINARY:
            stream.seek(_read_varint(stream), io.SEEK_CUR)
        elif kind == _STRUCT:
            fields[number] = _read_struct(stream)
    return fields


def _read_varint(stream: IO[bytes]) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_read_varint(stream) << 7)
