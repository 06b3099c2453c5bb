"""Embeds the pictures of an evaluation set. Of one in shards, each host reads only its share."""

import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from siglip_jax import cluster
from siglip_jax.data.records import Record, Selection, ShardedSource, Source
from siglip_jax.data.sampling import rounded_up
from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings


class _Embedded(Selection):
    """Each record's `image` is its embedding, and its `checksum` the identity that it had."""

    def identity(self, record: Record) -> Hashable | None:
        return record.checksum


def shared_out(model: DualEncoderModel, source: Source, *, pooled: bool = False) -> Source:
    """The same records, for `encode`. Files that are read one by one are left to the host that needs them."""
    hosts = jax.process_count()
    if hosts == 1 or source.embedding_dim or not isinstance(source, ShardedSource):
        return source
    share, preprocessing = -(-source.size // hosts), model.preprocessing
    first, lock, read = jax.process_index() * share, threading.Lock(), list[Any]()
    own = enumerate(itertools.islice(_read_from(source, first), share), first)

    def pixels(slot: int) -> np.ndarray:
        """A host is asked only for the rows of its own devices, and fills them with its next records."""
        with lock:
            row, record = next(own, (None, None))
        if record:
            identity = source.identity(record)
            read.append(
                [
                    row,
                    slot,
                    identity and repr(identity),
                    record.name,
                    record.captions,
                    record.label,
                    record.group,
                    record.problem,
                ]
            )
        if not record or record.problem:
            return np.zeros(preprocessing.shape, np.uint8)
        return preprocessing.pixels(record.content(), record.name)

    size = model.rows_in_a_pass("image")
    embeddings = model.encode_pixels(range(rounded_up(share * hosts, size)), pixels, pooled=pooled)
    records = [
        Record(name, embeddings[slot], tuple(captions), label, group, problem, identity and identity.encode())
        for _, slot, identity, name, captions, label, group, problem in sorted(
            itertools.chain(*cluster.from_all_hosts(read))
        )
    ]
    return _Embedded(source, records)


def encode(model: DualEncoderModel, source: Source, records: Iterable[Record], *, pooled: bool = False) -> Embeddings:
    if isinstance(source, _Embedded):
        return np.stack([np.asarray(record.image) for record in records])
    return model.encode_records(source, records, pooled=pooled)


def _read_from(source: ShardedSource, row: int) -> Iterator[Record]:
    for unit, size in enumerate(source.unit_sizes.tolist()):
        if row < size:
            yield from source.read(unit, row)
        row = max(row - size, 0)
