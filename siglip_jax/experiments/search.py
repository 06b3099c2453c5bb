"""The search for each cell's learning rate: which runs are wanted, given the results so far.

It reads nothing but results, so it decides the same on any hardware, in any order, and after any restart.
"""

import collections
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from siglip_jax.config.loading import resolve
from siglip_jax.experiments.grid import RATE, SEED, Point

Result = Mapping[str, Any]
# While the best rate leads by less than this, all are near chance and the order is noise.
_MIN_LEAD = 0.05


class Job(NamedTuple):
    point: Point
    # The step at which the run leaves off to be compared, if any.
    until: int | None = None

    @property
    def steps(self) -> int:
        return self.until or self.point.steps


class Plan(NamedTuple):
    # The runs that the report lists, those of them that were given up, and those that can be trained now.
    points: list[Point]
    dropped: list[Point]
    jobs: list[Job]


def validation_score(scores: Mapping[str, Any], validation: str | None) -> float:
    """The mean of the set's recall@1 or top-1."""
    own = [value for key, value in scores.items() if key.startswith(f"{validation}/") and key.endswith("1")]
    return statistics.fmean(own) if own and None not in own else -math.inf


def cells_of(points: Sequence[Point]) -> list["Cell"]:
    """Without a search, each run is a cell of its own."""
    varied, cells = (RATE, SEED) if points[0].config.sweep.searches else (), collections.defaultdict(list)
    for point in points:
        cells[repr([value for axis, value in point.values.items() if axis not in varied])].append(point)
    return list(map(Cell, cells.values()))


def _has_ended(result: Result) -> bool:
    return result["status"] in ("done", "diverged")


class Cell:
    """Runs that differ only in seed and rate."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.first, self._settings = points[0], points[0].config.sweep
        self._points = {(point.config.optimizer.learning_rate, point.config.seed): point for point in points}
        self._rates = sorted({rate for rate, _ in self._points})
        self.seeds = list(dict.fromkeys(seed for _, seed in self._points))

    def _at(self, rate: float, seeds: Sequence[int]) -> list[Point]:
        for seed in seeds:
            if (rate, seed) not in self._points:
                changes = {RATE: rate, SEED: seed}
                values = {axis: changes.get(axis, value) for axis, value in self.first.values.items()}
                self._points[rate, seed] = Point(values, resolve(self.first.config, changes))
        return [self._points[rate, seed] for seed in seeds]

    def plan(self, result_of: Callable[[Point], Result]) -> Plan:
        settings, rates = self._settings, list(self._rates)
        tuning = self.seeds[: settings.tuning_seeds]
        later, dropped = self.seeds[len(tuning) :], list[float]()

        def trials(rates: Sequence[float]) -> list[Point]:
            return [point for rate in rates for point in self._at(rate, tuning)]

        def unfinished(points: list[Point]) -> list[Point]:
            return [point for point in points if not _has_ended(result_of(point))]

        def final_score(rate: float) -> float:
            figures = (result_of(point).get("figures", {}) for point in trials([rate]))
            return statistics.fmean(validation_score(own, settings.validation) for own in figures)

        def plan(jobs: list[Job], best: float = rates[len(rates) // 2]) -> Plan:
            """Until a rate is chosen, the later seeds are listed at the middle one."""
            return Plan([*trials(sorted(rates)), *self._at(best, later)], unfinished(trials(dropped)), jobs)

        if settings.drop_after and len(rates) > 1 and (until := int(settings.drop_after * self.first.steps)):
            early = {rate: [result_of(point).get("early", {}) for point in trials([rate])] for rate in rates}
            if left := [p for p in unfinished(trials(rates)) if result_of(p).get("early", {}).get("step", 0) < until]:
                return plan([Job(point, until) for point in left])
            dropped = self._hopeless(early, until)
        while not (left := unfinished(trials([rate for rate in rates if rate not in dropped]))):
            best = max(sorted(set(rates) - set(dropped)), key=final_score)
            may_extend = len(rates) < len(self._rates) + settings.extend_rates
            if not (may_extend and (further := _beyond_the_edge(sorted(rates), best))):
                return plan(list(map(Job, unfinished(self._at(best, later)))), best)
            rates.append(further)
        return plan(list(map(Job, left)))

    def _hopeless(self, early: dict[float, list[Result]], step: int) -> list[float]:
        """Only scores from one step are compared."""
        scores = {
            rate: statistics.fmean(validation_score(own["scores"], self._settings.validation) for own in runs)
            for rate, runs in early.items()
            if all(own.get("step") == step for own in runs)
        }
        best = max(scores.values(), default=0)
        return [rate for rate, own in scores.items() if own < min(self._settings.drop_below * best, best - _MIN_LEAD)]


def _beyond_the_edge(rates: list[float], best: float) -> float | None:
    """One more step of the same ratio."""
    if len(rates) < 2 or best not in (rates[0], rates[-1]) or not rates[0]:
        return None
    return float(f"{best**2 / (rates[1] if best == rates[0] else rates[-2]):.3g}")


class Agenda:
    """The jobs of some cells, each given out once, the longest first."""

    def __init__(self, cells: Sequence[Cell], result_of: Callable[[Point], Result]) -> None:
        self._result_of, self._cell_of, self.waiting = result_of, dict[Job, Cell](), list[Job]()
        for cell in cells:
            self._add(cell)

    def _add(self, cell: Cell) -> None:
        new = [job for job in cell.plan(self._result_of).jobs if job not in self._cell_of]
        self._cell_of |= dict.fromkeys(new, cell)
        self.waiting = sorted([*self.waiting, *new], key=lambda job: -job.point.steps)

    def take(self) -> Job | None:
        return self.waiting.pop(0) if self.waiting else None

    def finish(self, job: Job) -> None:
        """Once its result is recorded, which may call for further jobs."""
        self._add(self._cell_of[job])
