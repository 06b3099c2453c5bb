"""Feeds one host its rows of every batch, ahead of the step, through Grain."""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grain
import numpy as np
from absl import flags

from siglip_jax.data.examples import ExampleMaker, Rows
from siglip_jax.data.order import share
from siglip_jax.data.training_set import too_many_broken
from siglip_jax.errors import TransportError, UserError

_MAX_NAMED = 100
# The share of broken examples is judged once this many have been seen, or one epoch if that is fewer.
_MIN_JUDGED = 1000
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Makes piece i of this host's stream: a step has one piece for each worker."""

    maker: ExampleMaker
    batch_size: int
    host: int
    hosts: int
    pieces: int

    def __call__(self, index: int) -> Rows | Exception:
        step, piece = divmod(index, self.pieces)
        batch = range(step * self.batch_size, (step + 1) * self.batch_size)
        reader = self.host * self.pieces + piece
        try:
            return self.maker(share(batch, self.maker.data.config.lanes, reader, self.hosts * self.pieces))
        except (UserError, TransportError, OSError) as error:
            return error  # As a value, so that it crosses from a worker without a traceback.


def _join(pieces: Any) -> Rows:
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
    if len(pieces) == 1:
        return pieces[0]
    arrays = {name: np.concatenate([piece.arrays[name] for piece in pieces]) for name in pieces[0].arrays}
    return Rows(arrays, [problem for piece in pieces for problem in piece.broken])


def _start_worker(index: int, count: int) -> None:
    # A terminal or a scheduler signals every process, but the trainer needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def count_workers(maker: ExampleMaker, platform: str) -> int:
    if (workers := maker.data.config.workers) is not None:
        return workers
    if platform == "cpu" or maker.caches_pixels:  # On a CPU the cores are better spent on the model.
        return 0
    cores = (os.cpu_count() or 1) // int(os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
    return min(2 ** (max(cores - 1, 1).bit_length() - 1), 16)


@contextlib.contextmanager
def batches(
    maker: ExampleMaker,
    *,
    batch_size: int,
    steps: range,
    workers: int = 0,
    host: int = 0,
    hosts: int = 1,
    deliver: Callable[[dict[str, np.ndarray]], Any] = lambda arrays: arrays,
) -> Iterator[Iterator[Rows]]:
    """This host's rows for `steps` (counted from 0), passed through `deliver` in the background."""
    if not flags.FLAGS.is_parsed():
        flags.FLAGS.mark_as_parsed()  # Grain reads its absl flags.
    # Two readers of one stream of shards would each fetch all of it.
    workers = min(workers, batch_size // hosts, max((maker.streams or batch_size) // hosts, 1))
    pieces = max(workers, 1)
    indices = grain.MapDataset.range(steps.start * pieces, steps.stop * pieces)
    # One thread to a reader: it holds open streams, and reads them in order.
    dataset = indices.map(_Reader(maker, batch_size, host, hosts, pieces)).to_iter_dataset(grain.ReadOptions(0, 0))
    if workers:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(workers, 2), worker_init_fn=_start_worker)
    dataset = dataset.batch(pieces, batch_fn=_join).map(lambda rows: rows._replace(arrays=deliver(rows.arrays)))
    iterator = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2))
    try:
        iterator.start_prefetch()
        yield iterator
    finally:
        iterator.close()


class BrokenTally:
    """Names broken examples, and stops the run when they are more than `limit` of those seen."""

    def __init__(self, *, limit: float, data_size: int) -> None:
        self._limit, self._enough = limit, min(_MIN_JUDGED, data_size)
        self._seen = self._broken = 0
        self._named: dict[str, None] = {}

    def name(self, problems: list[str]) -> None:
        """Takes this host's problems."""
        for problem in problems:
            if problem not in self._named and len(self._named) < _MAX_NAMED:
                self._named[problem] = None
                log.warning("Replaced a broken example: %s", problem)
                if len(self._named) == _MAX_NAMED:
                    log.warning("Further ones are only counted. `siglip data check` lists them all.")

    def count(self, examples: int, broken: int) -> None:
        """Takes the totals of all hosts."""
        self._seen += examples
        self._broken += broken
        if self._seen >= self._enough and self._broken > self._limit * self._seen:
            raise too_many_broken(
                self._broken, self._seen, self._limit, next(iter(self._named), "see the other hosts' logs")
            )
