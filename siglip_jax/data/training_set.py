"""The training data as a whole: its sources, the part that is held out, and the captions that labels stand for."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator

from etils import epath

from siglip_jax import files
from siglip_jax.config.schema import DataConfig
from siglip_jax.data import checksums
from siglip_jax.data.best_pairs import BestPairs
from siglip_jax.data.groups import check_groups
from siglip_jax.data.holdout import Exclusion, hold_out
from siglip_jax.data.labels import ClassPrompts
from siglip_jax.data.location import parse_mixture
from siglip_jax.data.order import Laned, Mixture, Order, Permuted
from siglip_jax.data.records import ListedSource, Record, Selection, ShardedSource, Source, find_problems
from siglip_jax.data.sources import open_source
from siglip_jax.data.sources.parquet import ParquetSource
from siglip_jax.data.sources.python_rows import PythonRows
from siglip_jax.data.spool import Spool
from siglip_jax.errors import UserError

_MAX_BUFFER_BYTES = 2**31
_CHECKED = 100
# Fewer units than this, each read in its own order, do not make a mixed batch.
_WELL_MIXED_UNITS = 64
_MAX_SPOOLED_BYTES, _MAX_SPOOLED_RECORDS, _SMALL_PARQUET_BYTES = 2**33, 4_000_000, 2**30
log = logging.getLogger(__name__)


@dataclasses.dataclass
class Part:
    """One source of the training data."""

    source: Source
    # In a large source, the copies and groups of held-out pictures are passed over as they come up.
    excludes: Exclusion | None = None
    # With it, only these pairs are trained on.
    best: BestPairs | None = None

    @functools.cached_property
    def prompts(self) -> ClassPrompts | None:
        return ClassPrompts(self.source) if self.source.has_labels and not self.source.has_captions else None

    def captions(self, record: Record) -> list[str]:
        if self.prompts and record.label:
            return self.prompts.captions(record.label)
        return self.best.captions(record) if self.best else [caption for caption in record.captions if caption]

    def is_held_out(self, record: Record) -> bool:
        return self.excludes is not None and self.excludes(record)


class TrainingSet:
    def __init__(
        self,
        config: DataConfig,
        *,
        index_folder: epath.Path | None = None,
        legacy: bool = False,
        for_training: bool = True,
        source: Source | None = None,
    ) -> None:
        """With `legacy`, the examples are those that a run of format 2 or before began with.

        A `source` is read in place of the config's data.
        """
        if not (source or config.rows or config.train):
            raise UserError("This config has no training data. Name it with --config.data.train=DATA.")
        self.config, self._may_spool = config, for_training and not legacy
        source = source or (PythonRows(config.rows.value) if config.rows else None)
        self.sources = sources = (
            [source]
            if source
            else [
                open_source(location, index_folder=index_folder, quiet=True)
                for location in parse_mixture(str(config.train), legacy=legacy)
            ]
        )
        self.fingerprint = files.digest([source.fingerprint for source in sources])
        weights = [source.location.weight for source in sources]
        if any(weights) and not all(weights):
            raise UserError(f"{config.train}: give a weight to every source of the mixture, or to none.")
        self._weights = [weight or source.size for weight, source in zip(weights, sources, strict=True)]
        if len({source.embedding_dim for source in sources}) > 1:
            raise UserError(f"{config.train}: a mixture holds either images, or embeddings of one length.")
        self.parts = [Part(self._shuffled_whole(source) or source) for source in sources]
        self.held_out: Source | None = None
        if config.holdout:
            if len(sources) > 1:
                raise UserError("No split is held out of a mixture. Name one with --config.data.eval=DATA.")
            if not legacy:
                check_groups(self.parts[0].source)
            split = hold_out(self.parts[0].source, config.holdout)
            self.parts, self.held_out = [Part(split.training, split.excludes)], split.held_out
        if (config.keep < 1) != bool(config.scores) or (config.scores and len(sources) > 1):
            raise UserError(
                "data.scores names a file from `siglip score`, and data.keep the share of its pairs to train on, "
                "such as 0.7. Set both or neither, and not for a mixture."
            )
        if config.scores:
            # After the split, so that runs which keep different shares are scored on the same examples.
            best = BestPairs(str(files.absolute(config.scores)), config.keep, sources[0])
            self.parts = [Part(best.among(self.parts[0].source), self.parts[0].excludes, best)]
            self.fingerprint = files.digest(self.fingerprint, best.digest)
            log.info(
                "Keeping %s of %s pairs, with cosines from %.4f", f"{best.count:,}", f"{best.total:,}", best.lowest
            )

    @functools.cached_property
    def checksums(self) -> checksums.Checksums:
        return checksums.joined([source.checksums for source in self.sources])

    @property
    def size(self) -> int:
        return sum(part.source.size for part in self.parts)

    def _buffer(self, source: ShardedSource) -> int:
        return min(self.config.shuffle_buffer, _MAX_BUFFER_BYTES * source.size // max(source.total_bytes, 1))

    def _shuffled_whole(self, source: Source) -> Source | None:
        """The records of shards in any order, if they fit the shuffle buffer or streaming would not mix them."""
        if not isinstance(source, ShardedSource):
            return None
        if source.size <= self._buffer(source):
            return Selection(source, list(source))
        # Parquet files are often sorted, have large units, and are quick to copy.
        is_parquet, is_local = isinstance(source, ParquetSource), not source.is_remote
        has_few_units = len(source.unit_sizes) < min(_WELL_MIXED_UNITS, self.config.lanes)
        limit = (
            _MAX_SPOOLED_BYTES * (is_parquet or is_local)
            if has_few_units
            else _SMALL_PARQUET_BYTES * (is_parquet and is_local)
        )
        if source.total_bytes < limit and source.size <= _MAX_SPOOLED_RECORDS and self._may_spool:
            return Selection(source, Spool(source))
        return None

    def require_captions(self) -> None:
        for part in self.parts:
            if not (part.source.has_captions or part.prompts):
                raise part.source.missing("caption")

    def check_sample(self) -> None:
        """Refuses data that is plainly unusable, such as a table whose paths lead nowhere, before anything compiles."""
        for part in self.parts:
            source = part.source
            if not self.held_out:
                check_groups(source)
            stride = -(-source.size // _CHECKED)
            if isinstance(source, ListedSource):
                records = [source[index] for index in range(0, source.size, stride)]
            else:
                records = list(itertools.islice(source, _CHECKED))
            problems = [problem for problem in find_problems(records) if problem]
            # A sample of a larger set must be far over the limit to prove anything.
            if len(problems) > len(records) * (
                self.config.max_broken if stride == 1 else (1 + self.config.max_broken) / 2
            ):
                raise too_many_broken(len(problems), len(records), self.config.max_broken, problems[0])

    def order(self, seed: int) -> Order:
        def order_of(number: int, source: Source) -> Order:
            if isinstance(source, ShardedSource):
                return Laned(source, (seed, number), lanes=self.config.lanes, buffer=self._buffer(source))
            return Permuted(source, (seed, number))

        orders = [order_of(number, part.source) for number, part in enumerate(self.parts)]
        return orders[0] if len(orders) == 1 else Mixture(orders, self._weights, (seed,), lanes=self.config.lanes)

    def sample_captions(self, examples: int) -> Iterator[str]:
        """The captions of at most `examples` records, the same for every seed."""
        order, count = self.order(seed=0), min(examples, self.size)
        for start in range(0, count, 1024):
            for pool, place, number in order.locate(range(start, min(start + 1024, count))):
                record, part = pool[place], self.parts[number]
                if not part.is_held_out(record):
                    yield from part.captions(record)


def too_many_broken(broken: int, seen: int, limit: float, first: str) -> UserError:
    return UserError(
        f"{broken} of the {seen} examples read are broken, more than data.max_broken={limit} allows. "
        f"The first: {first}. `siglip data check DATA` lists them all."
    )
