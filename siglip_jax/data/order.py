"""Which record sits at each position of the endless training stream: a pure function of the seed and the position.

Position p belongs to lane p mod `lanes`. Hosts and workers take whole lanes, so each reads only its part of the shards.
"""

import bisect
import collections
import concurrent.futures
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from grain.experimental import index_shuffle

from siglip_jax.data.records import Record, ShardedSource

# A mixture's weights are met to one part in this many, within every run of this many positions in a lane.
_MIXTURE_PERIOD = 4096


class Chance(enum.IntEnum):
    """Each use of chance has its own stream, so that switching one on leaves the others as they were."""

    CAPTION, STAND_IN, AUGMENT, CORRUPT, KEY, PATCHES, REGION, VIEWS = range(1000, 1008)


class Draw(NamedTuple):
    """A record, as a place among the records that are at hand. A stand-in for it is taken from the same pool."""

    pool: Any
    place: int
    part: int = 0  # Which source of a mixture.


class Order(Protocol):
    @property
    def streams(self) -> int | None:
        """How many readers can share it without any two reading the same records. None is any number."""

    def locate(self, positions: Sequence[int]) -> list[Draw]:
        """Cheapest when positions only ever rise."""


def generator(*key: int) -> np.random.Generator:
    # NumPy pads a short key with zeros, so the length keeps (1,) and (1, 0) apart.
    return np.random.default_rng([len(key), *key])


def share(positions: range, lanes: int, reader: int, readers: int) -> list[int]:
    """One reader's part of a batch: neighbouring lanes, the same at every step if `lanes` divides the batch."""
    by_lane = np.array(positions)[np.argsort(np.array(positions) % lanes, kind="stable")]
    return by_lane[len(positions) * reader // readers : len(positions) * (reader + 1) // readers].tolist()


class Permuted:
    """Each epoch is a new permutation of all records."""

    streams: int | None = None

    def __init__(self, pool: Any, seed: tuple[int, ...]) -> None:
        self._pool, self._seed = pool, seed

    def locate(self, positions: Sequence[int]) -> list[Draw]:
        size = len(self._pool)
        keys = {epoch: int(generator(*self._seed, epoch).integers(2**32)) for epoch in {p // size for p in positions}}
        return [Draw(self._pool, _shuffled(p % size, size, keys[p // size])) for p in positions]


def _shuffled(index: int, size: int, key: int) -> int:
    # Grain's cipher is one bit short when the last index is a power of two. Then shuffle one more, and step over it.
    last = size if (size - 1).bit_count() == 1 else size - 1
    index = index_shuffle(index, last, key, 8)
    return index if index < size else index_shuffle(index, last, key, 8)


class Laned:
    """Each epoch lays the shuffled units end to end and cuts them into one span for each stream.

    A stream serves one or more neighbouring lanes. It reads its span from start to end, and shuffles it in windows.
    """

    def __init__(self, source: ShardedSource, seed: tuple[int, ...], *, lanes: int, buffer: int) -> None:
        self._source, self._seed, self._lanes = source, seed, lanes
        # With no more streams than units, nearly every stream can begin at the start of a unit.
        self.streams = min(lanes, 2 ** (len(source.unit_sizes).bit_length() - 1))
        self._window = max(buffer // self.streams, 32)
        self._spans: dict[int, _Span] = {}
        self._layouts: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_spans": {}, "_layouts": {}}

    def _served(self, stream: int, position: int) -> int:
        """How many of the positions below `position` belong to `stream`."""
        width = self._lanes // self.streams
        rounds, rest = divmod(position, self._lanes)
        return rounds * width + min(max(rest - stream * width, 0), width)

    def _open_span(self, stream: int, epoch: int) -> "_Span":
        sizes, total = self._source.unit_sizes, self._source.size
        layout = self._layouts.get(epoch)
        if layout is None:
            units = generator(*self._seed, epoch).permutation(len(sizes))
            layout = units, np.concatenate([[0], np.cumsum(sizes[units])])
            self._layouts = {epoch: layout}
        units, edges = layout
        lengths = [self._served(s, (epoch + 1) * total) - self._served(s, epoch * total) for s in range(stream + 1)]
        start, stop = sum(lengths[:-1]), sum(lengths)
        pieces = [
            _Piece(int(units[i]), int(max(start, edges[i]) - edges[i]), int(min(stop, edges[i + 1]) - edges[i]))
            for i in range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop))
        ]
        if pieces[0].start:  # Reaching the middle of a shard takes a scan, which the first step must not wait for.
            pieces.append(pieces.pop(0))
        return _Span(self._source, epoch, pieces, self._window, (*self._seed, epoch, stream))

    def locate(self, positions: Sequence[int]) -> list[Draw]:
        def read_stream(stream: int, positions: list[int]) -> list[Draw]:
            draws = []
            for position in positions:
                epoch = position // self._source.size
                if stream not in self._spans or self._spans[stream].epoch != epoch:
                    self._spans[stream] = self._open_span(stream, epoch)
                offset = self._served(stream, position) - self._served(stream, epoch * self._source.size)
                draws.append(self._spans[stream].locate(offset))
            return draws

        streams = [position % self._lanes * self.streams // self._lanes for position in positions]
        if not self._source.is_remote:
            return _by_owner(positions, streams, read_stream, map)
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            return _by_owner(positions, streams, read_stream, pool.map)


class _Piece(NamedTuple):
    unit: int
    start: int
    stop: int


class _Span:
    """One stream's part of one epoch. It holds a single window of records."""

    def __init__(
        self, source: ShardedSource, epoch: int, pieces: list[_Piece], window: int, seed: tuple[int, ...]
    ) -> None:
        self._source, self.epoch, self._pieces, self._seed = source, epoch, pieces, seed
        length = sum(piece.stop - piece.start for piece in pieces)
        # A random first window keeps the streams from all refilling at the same step.
        first = int(generator(*seed).integers(window // 4, window))
        self._edges = [0, *range(first, length - window // 4, window), length] if length > window else [0, length]
        self._held, self._records = -1, list[Record]()
        self._reader: Iterator[Record] = iter(())

    def _read_from(self, offset: int) -> Iterator[Record]:
        for unit, start, stop in self._pieces:
            if offset < stop - start:
                yield from itertools.islice(self._source.read(unit, start + offset), stop - start - offset)
            offset = max(offset - (stop - start), 0)

    def locate(self, offset: int) -> Draw:
        window = bisect.bisect_right(self._edges, offset) - 1
        start, stop = self._edges[window : window + 2]
        if window != self._held:
            if window != self._held + 1 or not self._records:
                self._reader = self._read_from(start)
            records = list(itertools.islice(self._reader, stop - start))
            self._held = window
            self._records = [records[i] for i in generator(*self._seed, window).permutation(len(records))]
        return Draw(self._records, offset - start)


class Mixture:
    """Every lane cycles through the sources in a fixed pattern, and takes from the same lane of each."""

    def __init__(self, orders: Sequence[Order], weights: Sequence[float], seed: tuple[int, ...], *, lanes: int) -> None:
        self._orders, self._lanes = orders, lanes
        self.streams: int | None = max((order.streams for order in orders if order.streams), default=None)
        slots = [max(round(_MIXTURE_PERIOD * weight / sum(weights)), 1) for weight in weights]
        evenly_spread = sorted(((i + 0.5) / count, part) for part, count in enumerate(slots) for i in range(count))
        self._pattern = [part for _, part in evenly_spread]
        # Row i: how often each source comes before slot i.
        self._before = np.cumsum([[0] * len(slots), *np.eye(len(slots), dtype=int)[self._pattern]], axis=0).tolist()
        self._phases = generator(*seed).integers(len(self._pattern), size=lanes).tolist()

    def locate(self, positions: Sequence[int]) -> list[Draw]:
        parts, inner = [], []
        for position in positions:
            turn, lane = divmod(position, self._lanes)
            phase = self._phases[lane]
            cycles, slot = divmod(turn + phase, len(self._pattern))
            part = self._pattern[slot]
            taken = cycles * self._before[-1][part] + self._before[slot][part] - self._before[phase][part]
            parts.append(part)
            inner.append(taken * self._lanes + lane)

        def read_part(part: int, positions: list[int]) -> list[Draw]:
            return [draw._replace(part=part) for draw in self._orders[part].locate(positions)]

        return _by_owner(inner, parts, read_part, map)


def _by_owner(
    positions: Sequence[int], owners: Sequence[int], read: Callable[[int, list[int]], list[Draw]], run: Any
) -> list[Draw]:
    """Hands each owner its positions in rising order, and puts the answers back in the order asked."""
    asked = collections.defaultdict(list)
    for position, owner in sorted(zip(positions, owners, strict=True)):
        asked[owner].append(position)
    answers = zip(asked, run(read, asked, asked.values()), strict=True)
    found = {owner: dict(zip(asked[owner], draws, strict=True)) for owner, draws in answers}
    return [found[owner][position] for position, owner in zip(positions, owners, strict=True)]
