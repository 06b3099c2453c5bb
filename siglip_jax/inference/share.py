"""One of N processes' share of a data set."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterator

from etils import epath

from siglip_jax.data.records import Record, ShardedSource, Source
from siglip_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Share:
    number: int
    count: int

    @classmethod
    def parse(cls, shard: str) -> "Share":
        match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", str(shard))
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"--shard takes I/N, with I from 0 to N - 1, not {shard}.")
        return cls(int(match[1]), int(match[2]))

    def path_for(self, out: epath.Path) -> epath.Path:
        """Every process can then be given the same `out`, and none replaces another's work."""
        return out if self.count == 1 else out.parent / f"{out.stem}-{self.number:05d}-of-{self.count:05d}{out.suffix}"

    def records(self, source: Source) -> Iterator[tuple[int, Record]]:
        """Each with its number in the whole source, from 1.

        Shards are dealt out, so that each is read by one process. Anything else is split by name, so that a picture
        stays in its share when others come and go.
        """
        if isinstance(source, ShardedSource) and len(source.unit_sizes) >= self.count:
            starts = list(itertools.accumulate(source.unit_sizes.tolist(), initial=1))
            for unit in range(self.number, len(source.unit_sizes), self.count):
                yield from enumerate(source.read(unit), starts[unit])
            return
        for number, record in enumerate(source, 1):
            if self.count == 1 or _hash(source, record) % self.count == self.number:
                yield number, record


def _hash(source: Source, record: Record) -> int:
    """Rows that hold one image have the same."""
    return zlib.crc32(ascii((not record.problem and source.identity(record)) or record.name).encode())
