"""Vectors that were computed ahead of training, for the loader to look up."""

import functools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Entries = Iterable[tuple[Sequence[bytes], np.ndarray]]


class VectorTable:
    """Vectors by 8-byte keys. They are in a mapped file, so that the loader's workers share one copy."""

    def __init__(self, entries: Entries, dim: int) -> None:
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115  # It goes with this object.
        self._path, self._dim, keys = self._file.name, dim, bytearray()
        for some_keys, vectors in entries:
            keys += b"".join(some_keys)
            self._file.write(vectors.astype(np.float32).tobytes())
        self._file.flush()
        self._keys, self._rows = np.unique(np.frombuffer(keys, np.uint64), return_index=True)
        self.has_repeats = 8 * len(self._keys) < len(keys)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_file", "_mapped")}

    @functools.cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(Path(self._path), np.float32, "r")).reshape(-1, self._dim)

    def get(self, key: bytes) -> np.ndarray | None:
        index = self._keys.searchsorted(wanted := np.frombuffer(key, np.uint64)[0])
        return self._mapped[self._rows[index]] if index < len(self._keys) and self._keys[index] == wanted else None
