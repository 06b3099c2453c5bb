"""Finds the pictures behind a search's hits again, in the data that was embedded."""

from collections.abc import Iterable, Iterator
from typing import Any

from siglip_jax.data.location import Location
from siglip_jax.data.records import ListedSource, Record, Source


def location_of(description: dict[str, Any]) -> Location | None:
    """Where the pictures behind an embedding file were, if its description says."""
    if "data" not in description:
        return None
    return Location.parse(description["data"], legacy=description["format_version"] == 1)


def find_records(source: Source, names: Iterable[str], rows: Iterable[int] = ()) -> Iterator[Record]:
    """Those that the data still has, of these `names`. They are first looked for at `rows`, which may save a scan."""
    lacking = set(names)
    hints = [row for row in rows if row < source.size] if isinstance(source, ListedSource) else []
    for records in ((source[row] for row in hints), source):  # type: ignore[index]
        for record in records if lacking else ():
            if record.name in lacking:
                lacking.remove(record.name)
                yield record
            if not lacking:
                return
