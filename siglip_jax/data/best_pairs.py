"""`data.scores` and `data.keep`: trains on the share of the pairs that `siglip score` rated highest."""

import hashlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from siglip_jax.data.records import ListedSource, Record, Selection, ShardedSource, Source, short_hash
from siglip_jax.data.sources import parquet
from siglip_jax.errors import UserError


def _key(name: str, caption: str) -> bytes:
    return short_hash(f"{name}\0{caption}".encode(errors="ignore"))


class _KeptOfShards(ShardedSource):
    """The other records are read past. A unit with no kept record is not read at all."""

    def __init__(self, source: ShardedSource, examples: np.ndarray) -> None:
        super().__init__(source.location)
        for name in Source.__annotations__:
            setattr(self, name, getattr(source, name))
        self._source, self._examples, self.size = source, examples, len(examples)
        self._starts = np.cumsum(source.unit_sizes) - source.unit_sizes
        units = self._starts.searchsorted(examples, side="right") - 1
        self._units, self._firsts, self.unit_sizes = np.unique(units, return_index=True, return_counts=True)
        self.total_bytes = source.total_bytes * self.size // source.size

    def read(self, unit: int, start: int = 0) -> Iterator[Record]:
        own, first = int(self._units[unit]), self._firsts[unit]
        places = (self._examples[first + start : first + self.unit_sizes[unit]] - self._starts[own]).tolist()
        if places:
            wanted = np.isin(np.arange(places[0], places[-1] + 1), places)
            yield from itertools.compress(itertools.islice(self._source.read(own, places[0]), len(wanted)), wanted)


class BestPairs:
    """Holds 16 bytes for each pair that is kept. A pair is known by its image's name and its caption."""

    def __init__(self, path: str, share: float, source: Source) -> None:
        description = parquet.embedding_model(schema := parquet.read_schema(path), path) or {}
        if description.get("kind") != "scores" or "example" not in schema.names:
            raise UserError(f"data.scores={path} is not a file as `siglip score` writes it. Run that on the data.")
        if description.get("data_fingerprint") != source.fingerprint:
            raise UserError(
                f"data.scores={path} is of {description.get('data')} as it was then, and not of the training data "
                f"{source.location.where}. Run `siglip score` on that."
            )
        keys, cosines, examples = bytearray(), [], []
        with parquet.open_file(path) as file:
            for batch in file.iter_batches(columns=["image", "caption", "cosine", "example"]):
                keys += b"".join(map(_key, batch["image"].to_pylist(), batch["caption"].to_pylist()))
                cosines.append(batch["cosine"].to_numpy(zero_copy_only=False))
                examples.append(batch["example"].to_numpy())
        scores = np.concatenate(cosines)
        # A pair without a score sorts last, and is never kept.
        best = np.argsort(-scores, kind="stable")[: math.ceil(round(share * np.isfinite(scores).sum(), 6))]
        self._keys = np.unique(np.frombuffer(keys, np.uint64)[best])
        self._examples = np.unique(np.concatenate(examples)[best])
        self.count, self.total, self.lowest = len(best), len(scores), float(scores[best[-1]])

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._keys.data).hexdigest()

    def among(self, source: Source) -> Source:
        """The examples that have a kept pair. `source` is the scored one, or a `Selection` of that."""
        if isinstance(source, ShardedSource):
            return _KeptOfShards(source, self._examples)
        assert isinstance(source, ListedSource)
        numbers = source._indices if isinstance(source, Selection) else np.arange(source.size)
        if not len(kept := np.flatnonzero(np.isin(numbers, self._examples))):
            raise UserError("data.keep leaves nothing to train on but what is held out. Raise it.")
        return Selection(source, source, kept)

    def captions(self, record: Record) -> list[str]:
        keys = np.frombuffer(b"".join(_key(record.name, caption) for caption in record.captions), np.uint64)
        is_kept = self._keys.take(self._keys.searchsorted(keys), mode="clip") == keys
        return [caption for caption, kept in zip(record.captions, is_kept, strict=True) if kept and caption]
