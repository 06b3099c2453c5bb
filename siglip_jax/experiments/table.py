"""results.csv: a row for each run, with all that its report needs."""

import contextlib
import csv
import io
from collections.abc import Sequence
from typing import Any

from etils import epath

from siglip_jax import files, outputs
from siglip_jax.errors import UserError

Row = dict[str, Any]
# A spreadsheet would run text that starts so as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_NEEDED = {"steps", "examples_seen", "duplicates_masked"}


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


def read(pattern: epath.Path) -> list[Row]:
    """A name with `*` reads the tables of a sweep's parts as one. Of a run that is in several, a result counts."""
    paths = sorted(pattern.parent.glob(pattern.name)) if "*" in pattern.name else [pattern]
    runs: dict[str, Row] = {}
    for path in paths:
        if not (path.is_file() and outputs.is_sweep_table(str(path))):
            raise UserError(f"{path} is not a sweep's results.csv.")
        for line, row in enumerate(csv.DictReader(io.StringIO(path.read_text())), 2):
            if None in row or None in row.values() or not row.keys() >= _NEEDED:
                raise UserError(f"Row {line} of {path} does not have the columns of a sweep's results.")
            if runs.get(row["run"], {}).get("status") != "done":
                runs[row["run"]] = {key: _value(text) for key, text in row.items()}
    if not runs:
        raise UserError(f"There are no runs in {pattern}.")
    if len({tuple(axes_of([row])) for row in runs.values()}) > 1:
        raise UserError(f"The tables {pattern} are of sweeps with different axes.")
    return [row | {"index": index} for index, row in enumerate(runs.values())]


def _value(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    plain = text[1:] if text[:1] == "'" and text[1:].startswith(_FORMULA) else text
    return {"": None, "True": True, "False": False}.get(text, plain)


def axes_of(rows: Sequence[Row]) -> list[str]:
    """The fields that may vary, apart from the loss and the seed."""
    columns = list(rows[0])
    return ["batch_size", *columns[columns.index("seed") + 1 : columns.index("steps")]]
