"""results.csv: a row for each run."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from etils import epath

from siglip_jax import files

Row = dict[str, Any]
# A spreadsheet would run text that starts so as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def write(path: epath.Path, rows: Sequence[Row]) -> None:
    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA) else value

    writer = csv.DictWriter(
        text := io.StringIO(), list({key: None for row in rows for key in row}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, text.getvalue())
