"""What `siglip embed` knows while it brings a file up to date. It is on disk, so that memory stays bounded."""

import contextlib
import hashlib
import itertools
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from siglip_jax import files
from siglip_jax.data.records import Record
from siglip_jax.data.sources import parquet
from siglip_jax.errors import UserError
from siglip_jax.storage.vector_column import vector_batches

_BATCH_ROWS = 1024
_TABLES = """
PRAGMA page_size = 32768;
PRAGMA journal_mode = OFF;
CREATE TABLE vectors (checksum BLOB PRIMARY KEY, vector BLOB);
CREATE TABLE stamps (stamp BLOB PRIMARY KEY, checksum BLOB) WITHOUT ROWID;
CREATE TABLE earlier (image TEXT, checksum BLOB);
CREATE TABLE rows (image TEXT, caption TEXT, label TEXT, "group" TEXT, checksum BLOB, stamp BLOB);
"""


class Ledger:
    """The rows that the file at `out` had, those that it will have, and vectors by their picture's checksum.

    The user's cache keeps the checksum of each picture file under a stamp of its path, size and time of change. A file
    with a known stamp is not read again.
    """

    def __init__(self, out: epath.Path) -> None:
        self._database, self._lock = sqlite3.connect("", check_same_thread=False), threading.Lock()
        self._database.executescript(_TABLES)
        self._stamps_path = files.cache_folder("pictures") / files.digest(str(out))
        with contextlib.suppress(OSError, UserError, KeyError):  # The cache only saves time.
            self._insert("stamps", _read_rows(str(self._stamps_path), ["stamp", "checksum"]))

    def close(self) -> None:
        self._database.close()

    def _insert(self, table: str, rows: Iterable[tuple[Any, Any]]) -> None:
        with self._lock:
            self._database.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", rows)

    def _find(self, query: str, *values: Any) -> Any:
        with self._lock:
            return next(iter(self._database.execute(query, values).fetchone() or ()), None)

    def add_earlier_file(self, path: epath.Path, *, with_vectors: bool) -> None:
        with contextlib.suppress(UserError):  # What cannot be read is embedded again.
            self._insert("earlier", _read_rows(str(path), ["image", "checksum"]))
        if with_vectors:
            self.add_part(path)

    def add_vectors(self, checksums: Iterable[bytes], vectors: Iterable[np.ndarray]) -> None:
        self._insert("vectors", zip(checksums, (vector.data for vector in vectors), strict=False))

    def add_part(self, path: epath.Path) -> None:
        """Takes the vectors of a file with the columns `checksum` and `embedding`."""
        with contextlib.suppress(UserError), parquet.open_file(str(path)) as file:
            checksums = (checksum for (checksum,) in _read_rows(str(path), ["checksum"]))
            self.add_vectors(checksums, itertools.chain.from_iterable(vector_batches(file, str(path))))

    def has_vector(self, checksum: bytes) -> bool:
        return bool(self._find("SELECT 1 FROM vectors WHERE checksum = ?", checksum))

    def stamps(self, records: Sequence[Record]) -> list[bytes | None]:
        """Take them before the files are read, so that a change in between is seen the next time."""

        def stamp(path: object) -> bytes | None:
            if not isinstance(path, str) or files.is_remote(path):
                return None
            file = files.File.local(path)
            is_usable = file.stamp and files.are_settled([file])
            return (
                hashlib.blake2b(os.fsencode(f"{file.size} {file.stamp} {path}"), digest_size=16).digest()
                if is_usable
                else None
            )

        return [None if record.problem else stamp(record.image) for record in records]

    def checksum_of(self, stamp: bytes | None) -> bytes | None:
        """That of an unchanged file whose vector is known."""
        query = "SELECT checksum FROM stamps JOIN vectors USING (checksum) WHERE stamp = ?"
        return stamp and self._find(query, stamp)

    def add_row(self, record: Record, checksum: bytes, stamp: bytes | None) -> None:
        values = record.name, json.dumps(record.captions), record.label, record.group, checksum, stamp
        self._find("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", *values)

    def has_any(self, column: str) -> bool:
        return bool(self._find(f'SELECT 1 FROM rows WHERE "{column}" NOT NULL'))

    def counts(self) -> dict[str, int]:
        conditions = {
            "all": "rows",
            "unchanged": "rows WHERE (image, checksum) IN (SELECT * FROM earlier WHERE checksum NOT NULL)",
            "added": "rows WHERE image NOT IN (SELECT image FROM earlier WHERE image NOT NULL)",
            "removed": "earlier WHERE image NOT IN (SELECT image FROM rows)",
        }
        counts = {name: self._find(f"SELECT count(*) FROM {rows}") for name, rows in conditions.items()}
        counts["changed"] = counts.pop("all") - counts["unchanged"] - counts["added"]
        return counts

    def rows(self, size: int) -> Iterator[dict[str, Any]]:
        """The columns of the new file, `size` rows at a time."""
        cursor = self._database.execute(
            'SELECT image, vector, caption, label, "group", checksum '
            "FROM rows LEFT JOIN vectors USING (checksum) ORDER BY rows.rowid"
        )
        while rows := cursor.fetchmany(size):
            image, vectors, captions, label, group, checksum = map(list, zip(*rows, strict=True))
            embedding = np.frombuffer(b"".join(vectors), np.float32).reshape(len(rows), -1)
            caption = json.loads(f"[{','.join(captions)}]")
            yield dict(image=image, embedding=embedding, caption=caption, label=label, group=group, checksum=checksum)  # noqa: C408

    def remember_stamps(self) -> None:
        cursor = self._database.execute("SELECT stamp, checksum FROM rows WHERE stamp NOT NULL")
        schema = pa.schema({"stamp": pa.binary(), "checksum": pa.binary()})
        with contextlib.suppress(OSError):
            self._stamps_path.parent.mkdir(parents=True, exist_ok=True)
            with files.draft(self._stamps_path) as file, pq.ParquetWriter(file, schema) as writer:
                while rows := cursor.fetchmany(64 * _BATCH_ROWS):
                    writer.write_table(pa.table(list(zip(*rows, strict=True)), schema=schema))


def _read_rows(path: str, columns: list[str]) -> Iterator[Any]:
    """Tuples, with None for a column that the file lacks."""
    with parquet.open_file(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
            values = batch.to_pydict()
            yield from zip(*(values.get(name, [None] * len(batch)) for name in columns), strict=True)
