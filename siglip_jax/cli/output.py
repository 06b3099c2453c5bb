"""What a command prints."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from siglip_jax.terminal import printable


class Output(NamedTuple):
    fields: dict[str, Any]
    text: str
    exit_status: int = 0


def table(rows: Iterable[Sequence[Any]], indent: str = "") -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4f}"
        return f"{value:,}" if type(value) is int else printable(str("-" if value is None else value))

    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
