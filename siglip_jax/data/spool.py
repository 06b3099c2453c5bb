"""A local copy of a sharded source whose records can be fetched in any order, for shards too few to be mixed."""

import contextlib
import functools
import logging
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from siglip_jax import files
from siglip_jax.data.records import Record, ShardedSource
from siglip_jax.data.sampling import chunks

_VERSION = 2
_BATCH_ROWS = 256
_KEPT_SECONDS = 7 * 24 * 3600
_TEXT = pa.string()
_SCHEMA = pa.schema(
    {
        **{"name": _TEXT, "image": pa.large_binary(), "path": _TEXT, "captions": pa.list_(_TEXT)},
        **{"label": _TEXT, "group": _TEXT, "problem": _TEXT, "checksum": pa.binary(), "boxes": pa.list_(_TEXT)},
    }
)
log = logging.getLogger(__name__)


class Spool:
    """An Arrow file in the user's cache, which workers map into memory and so share."""

    def __init__(self, source: ShardedSource) -> None:
        self._size, self._holds_embeddings = source.size, bool(source.embedding_dim)
        described = files.describe(list(source.paths()))
        key = _VERSION, str(source.location), described, files.are_settled(described) or time.time_ns()
        self._path = files.cache_folder("examples") / f"{files.digest(key)}.arrow"
        if self._path.exists():
            os.utime(self._path)
        else:
            _write(source, self._path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_batches"}

    @functools.cached_property
    def _batches(self) -> list[list[pa.Array]]:
        reader = pa.ipc.open_file(pa.memory_map(str(self._path)))
        return [reader.get_batch(number).columns for number in range(reader.num_record_batches)]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Record:
        batch, row = divmod(index, _BATCH_ROWS)
        values = (column[row].as_py() for column in self._batches[batch])
        name, image, path, captions, label, group, problem, checksum, boxes = values
        image = np.frombuffer(image, np.float32) if self._holds_embeddings and image else path or image
        return Record(name, image, tuple(captions), label, group, problem, checksum, tuple(boxes))


def _write(source: ShardedSource, path: Path) -> None:
    def row(record: Record) -> tuple[Any, ...]:
        image = record.image.tobytes() if isinstance(record.image, np.ndarray) else record.image
        stored = (b"", image) if isinstance(image, str) else (image, None)
        texts = record.captions, record.label, record.group, record.problem
        return record.name, *stored, *texts, record.checksum, record.boxes

    path.parent.mkdir(parents=True, exist_ok=True)
    for old in path.parent.glob("*.arrow"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                old.unlink()
    if source.total_bytes > 2**28:
        log.info("Copying %s to %s, so that it can be shuffled whole", source.location.where, path.parent)
    with files.draft(path) as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        for rows in chunks(map(row, source), _BATCH_ROWS):
            writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA))
