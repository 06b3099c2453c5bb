"""Users' text in a Markdown page, where it must stay text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any


def escaped(text: Any) -> str:
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(str(text).split()))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(escaped, row)) + " |" for row in (header, ["---"] * len(header), *rows))
