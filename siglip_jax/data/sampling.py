"""Samples that stand for a whole source, and take no scan of it."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from siglip_jax import heartbeat
from siglip_jax.data.records import ListedSource, Record, ShardedSource, Source

_UNITS = 256
_MAX_PROBLEMS_IN_A_UNIT = 16


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        heartbeat.beat()
        yield chunk


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any], *, ahead: int = 256) -> Iterator[Any]:
    """In order, and with no more than `ahead` items held at once."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for chunk in chunks(items, ahead):
            yield from pool.map(function, chunk)


def spread_over_units(source: ShardedSource, count: int) -> Iterator[tuple[int, Record]]:
    """(Unit, record) for the starts of units all over the source, until there are `count` different pictures."""
    seen, read = set[object](), 0
    units = np.random.default_rng(0).permutation(len(source.unit_sizes)).tolist()
    depth = source.size if source.size <= count else math.ceil(count / min(len(units), _UNITS))
    for unit in units:
        before, problems = len(seen), 0
        for record in itertools.islice(source.read(unit), depth):
            if (problems := problems + bool(record.problem)) > _MAX_PROBLEMS_IN_A_UNIT and source.size > count:
                break
            if not record.problem:
                seen.add(record.image if isinstance(record.image, str) else record.picture_key())
            yield unit, record
            if (read := read + 1) >= 10 * count or len(seen) >= count:
                return
        # Where pictures repeat, as with a row for each caption, more of each unit is needed.
        if 2 * (len(seen) - before) < min(depth, source.unit_sizes[unit]):
            depth = min(2 * depth, source.size)


def sample(source: Source, count: int) -> list[Record]:
    if isinstance(source, ListedSource):
        chosen = np.random.default_rng(0).choice(source.size, min(count, source.size), replace=False)
        return [source[index] for index in sorted(chosen.tolist())]
    assert isinstance(source, ShardedSource)
    return [record for _, record in itertools.islice(spread_over_units(source, count), count)]


def rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step
