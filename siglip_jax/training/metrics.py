"""Writes `metrics.jsonl` and TensorBoard events."""

import contextlib
import json
import math
import tempfile
import time
from pathlib import Path

from siglip_jax import files
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.training import events
from siglip_jax.training.hooks import Row

# An object in a bucket cannot be appended to, so it is written whole, and seldom.
_UPLOAD_SECONDS = 30


class MetricsLog:
    """One row for each logged step. All hosts keep the rows, and the one that `writes` keeps the files."""

    def __init__(self, run: RunFolder, step: int, *, writes: bool) -> None:
        # Rows past the checkpoint are made again.
        self.rows: list[Row] = [row for row in run.rows() if row["step"] <= step]
        self._run, self._step, self._writes, self._remote = run, step, writes, files.is_remote(run.path)
        self._synced = time.monotonic()
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "MetricsLog":
        if self._writes:
            folder = self._resources.enter_context(tempfile.TemporaryDirectory()) if self._remote else self._run.path
            self._events_path = Path(folder, "tensorboard", f"events.out.tfevents.{time.time_ns()}.siglip")
            self._events_path.parent.mkdir(exist_ok=True)
            self._events = self._resources.enter_context(self._events_path.open("wb", buffering=0))
            self._events.write(events.start(self._step + 1))
            self._rewrite()
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self.sync()

    def add(self, row: Row) -> None:
        self.rows.append(_without_nan(row))
        if not self._writes:
            return
        self._add_scalars(row["step"], row)
        if not self._remote:
            with self._run.metrics.open("a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
        elif time.monotonic() - self._synced > _UPLOAD_SECONDS:
            self.sync()

    def add_to_last(self, scores: Row) -> None:
        """Puts scores in their step's own row, so that each step appears once."""
        self.rows[-1] |= _without_nan(scores)
        if self._writes:
            self._add_scalars(self.rows[-1]["step"], scores)
            self._rewrite()

    def sync(self) -> None:
        """Called before a checkpoint, so that none is ahead of its rows."""
        if self._writes and self._remote:
            self._rewrite()

    def _rewrite(self) -> None:
        files.write_atomically(self._run.metrics, "".join(json.dumps(row) + "\n" for row in self.rows))
        if self._remote:
            files.write_atomically(
                self._run.path / "tensorboard" / self._events_path.name, self._events_path.read_bytes()
            )
        self._synced = time.monotonic()

    def _add_scalars(self, step: int, values: Row) -> None:
        self._events.write(events.scalars(step, {key: value for key, value in values.items() if key != "step"}))


def _without_nan(row: Row) -> Row:
    return {key: value if math.isfinite(value) else None for key, value in row.items()}  # JSON has none.
