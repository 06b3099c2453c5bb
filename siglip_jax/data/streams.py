"""Each seed's stream of examples, made once and kept in memory for all the runs that read it."""

import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from siglip_jax import files
from siglip_jax.config.schema import AugmentConfig
from siglip_jax.data import loader
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.order import share

Arrays = dict[str, np.ndarray]
_PIECE = 2048


class Incomplete(Exception):
    """The stream cannot stand in for a run's own loader."""


class Streams:
    """A position's example depends on the seed, and not on the batch size, the rate or the loss.

    Pictures that are not augmented recur in every epoch. A table has each once, and a stream has their numbers.
    """

    def __init__(
        self, maker: ExampleMaker, example: Mapping[str, Any], lengths: Mapping[int, int], shared: Path | None = None
    ) -> None:
        """`example` has the shapes of one row, and `lengths` the number of examples for each seed.

        Processes that are given one `shared` path split the work, through files whose names start with it.
        """
        self._shared, self.rows_in_tables = shared, 0
        self._maker, self._lengths, config = maker, lengths, maker.data.config
        recur = config.augment == AugmentConfig() and not config.corrupt.image
        total = sum(lengths.values())
        self.tables = {
            name: np.zeros((min(maker.data.size, total), *row.shape), row.dtype)
            for name, row in example.items()
            if recur and name in ("image", "view")
        }
        self.bytes = sum(table.nbytes for table in self.tables.values()) + total * sum(
            4 if name in self.tables else row.size * row.dtype.itemsize for name, row in example.items()
        )
        self._known: dict[str, dict[bytes, int]] = {name: {} for name in self.tables}
        self._pool, self._closed = concurrent.futures.ThreadPoolExecutor(1), threading.Event()
        self._made: dict[int, concurrent.futures.Future[Arrays]] = {}

    def start(self) -> None:
        """Makes the streams in the background, in the order of `lengths`."""
        if self._shared:
            self._pool.submit(self._store_unclaimed)
        self._made = {seed: self._pool.submit(self._fetch, seed) for seed in self._lengths}

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)

    def __getitem__(self, seed: int) -> Arrays:
        """Waits until the stream is whole. Its pictures are then in `tables`."""
        return self._made[seed].result()

    def _file(self, seed: int) -> Path:
        return Path(f"{self._shared}-{seed}-{self._lengths[seed]}.npz")

    def _store(self, seed: int, timeout: float) -> None:
        path = self._file(seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), timeout=timeout):
            if not path.exists():
                made: dict[str, Any] = self._make(seed)
                with files.draft(path) as file:
                    np.savez(file, **made)

    def _store_unclaimed(self) -> None:
        for seed in self._lengths:
            with contextlib.suppress(filelock.Timeout):
                self._store(seed, timeout=0)

    def _fetch(self, seed: int) -> Arrays:
        if self._shared:
            self._store(seed, timeout=-1)
        with np.load(self._file(seed)) if self._shared else contextlib.nullcontext(self._make(seed)) as made:
            stream = dict(made)
        for name, table in self.tables.items():
            own, first = stream.pop(f"{name} table"), len(self._known[name])
            numbers = _numbered(own, self._known[name])
            table[numbers[numbers >= first]] = own[numbers >= first]
            stream[name] = numbers[stream[name]]
        self.rows_in_tables = sum(map(len, self._known.values()))
        return stream

    def _make(self, seed: int) -> Arrays:
        """The stream, with tables of its own."""
        maker, length, pieces = dataclasses.replace(self._maker, seed=seed), self._lengths[seed], []
        size, known = min(_PIECE, length), {name: dict[bytes, int]() for name in self.tables}
        steps = range(-(-length // size))
        with loader.batches(maker, batch_size=size, steps=steps, workers=maker.data.config.workers or 0) as batches:
            for step, rows in zip(steps, batches, strict=False):
                # A run counts broken examples step by step, and their positions are not known here.
                if rows.broken or self._closed.is_set():
                    raise Incomplete("the data has broken examples" if rows.broken else "the sweep is ending")
                order = np.argsort(share(range(step * size, (step + 1) * size), maker.data.config.lanes, 0, 1))
                piece = {name: array[order[: length - step * size]] for name, array in rows.arrays.items()}
                pieces.append(piece | {name: _numbered(piece[name], own) for name, own in known.items()})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]} | {
            f"{name} table": np.frombuffer(b"".join(known[name]), table.dtype).reshape(-1, *table.shape[1:])
            for name, table in self.tables.items()
        }


def _numbered(rows: np.ndarray, known: dict[bytes, int]) -> np.ndarray:
    """Each row's number in `known`, which gains those that it lacked."""
    return np.array([known.setdefault(row.tobytes(), len(known)) for row in rows], np.int32)
