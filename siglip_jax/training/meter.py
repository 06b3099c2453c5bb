"""Throughput between logged steps. Times are those of `time.perf_counter`."""

import contextlib
import time
from collections.abc import Iterator


class Meter:
    def __init__(self, batch_size: int, *, peak_flops: float | None) -> None:
        self._batch_size, self._peak = batch_size, peak_flops
        self._since = self._last_finished = time.perf_counter()
        self._steps, self._waited = 0, 0.0

    def count_step(self, *, asked: float, arrived: float, finished: float, steps: int = 1) -> None:
        """When the step's batch was asked for, when it came, and when the step ended."""
        self._steps += steps
        # A wait costs nothing while the device is still busy with the step before.
        self._waited += max(arrived - max(asked, self._last_finished), 0)
        self._last_finished = finished

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def read(self, flops_per_example: float) -> dict[str, float]:
        """The figures since the last reading."""
        seconds = max(self._last_finished - self._since, 1e-9)
        rate = self._steps * self._batch_size / seconds
        figures = {"examples_per_second": rate, "data_wait": min(self._waited / seconds, 1.0)}
        self._since, self._steps, self._waited = self._last_finished, 0, 0.0
        return figures | ({"mfu": rate * flops_per_example / self._peak} if self._peak and flops_per_example else {})
