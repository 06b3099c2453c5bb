"""A sweep's rows, arranged for comparison."""

import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import scipy.special

from siglip_jax.experiments.chance import Chance, chance_of
from siglip_jax.experiments.grid import BATCH, BIAS, BUDGET, RATE, show
from siglip_jax.experiments.search import validation_score
from siglip_jax.experiments.table import Row, axes_of

Condition = tuple[Any, ...]
_SCORE_NAMES = ("recall@", "top1", "top5")


class Series(NamedTuple):
    """One line of a figure."""

    loss: str
    # The start of the bias, where several are compared with InfoNCE.
    bias: str = ""

    @property
    def name(self) -> str:
        return "InfoNCE" if self.loss == "infonce" else f"sigmoid (bias {self.bias})" if self.bias else "sigmoid"


INFONCE = Series("infonce")


@dataclasses.dataclass(frozen=True)
class Difference:
    """Sigmoid minus InfoNCE, paired by seed."""

    mean: float
    # Half the width of Student's interval. There is none without a spread between seeds.
    margin: float | None
    seeds: int

    @classmethod
    def of(cls, differences: Sequence[float], comparisons: int = 1) -> "Difference":
        """By Bonferroni's rule, the intervals of all `comparisons` hold at once with a probability of 95%."""
        count = len(differences)
        spread = statistics.stdev(differences) if count > 1 else 0
        quantile = float(scipy.special.stdtrit(count - 1, 1 - 0.025 / comparisons))
        return cls(statistics.fmean(differences), quantile * spread / count**0.5 if spread > 1e-9 else None, count)

    @property
    def verdict(self) -> str:
        if self.margin is None or abs(self.mean) <= self.margin:
            return "no clear difference"
        return "sigmoid is better" if self.mean > 0 else "InfoNCE is better"


class Analysis:
    """One axis runs along x: the batch size if it varies. The axes other than that, series and seed make conditions."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.validation, axes = rows, rows[0].get("validation"), axes_of(rows)
        self.chooses_rate = bool(self.validation) and RATE in axes
        varying = [axis for axis in axes if len({row[axis] for row in rows}) > 1]
        self._splits_bias = BIAS in varying and len({row["loss"] for row in rows}) > 1
        varying = [axis for axis in varying if not {RATE: self.chooses_rate, BIAS: self._splits_bias}.get(axis)]
        self.x_axis = BATCH if BATCH in varying or not varying else varying[0]
        self.condition_axes = [axis for axis in varying if axis != self.x_axis]
        self.xs = list(dict.fromkeys(row[self.x_axis] for row in rows))
        self.xs = sorted(self.xs) if self.x_axis == BATCH else self.xs
        self.conditions = list(dict.fromkeys(map(self._condition, rows)))
        self.conditions = sorted(self.conditions) if self.condition_axes == [BUDGET] else self.conditions
        self.series = sorted(dict.fromkeys(map(self._series, rows)), key=lambda series: series == INFONCE)
        # Those that are compared with InfoNCE.
        self.compared = self.series[:-1] if INFONCE in self.series else []
        self.done = [row for row in rows if row["status"] == "done"]
        keys = dict.fromkeys(key for row in self.done for key in row if any(name in key for name in _SCORE_NAMES))
        self.metrics = [key for key in keys if not key.startswith(f"{self.validation}/")]
        self.headline = sorted([key for key in self.metrics if key.endswith("1")][:2], reverse=True)
        self._tried: dict[Any, list[Row]] = collections.defaultdict(list)
        for row in rows:
            self._tried[self._condition(row), row[self.x_axis], self._series(row)].append(row)
        self._cells = {cell: self._reported(runs) for cell, runs in self._tried.items()}
        self.used = {row["index"] for runs in self._cells.values() for row in runs}

    def _condition(self, row: Row) -> Condition:
        return tuple(row[axis] for axis in self.condition_axes)

    def _series(self, row: Row) -> Series:
        return Series(row["loss"], show(row[BIAS]) if self._splits_bias and row["loss"] == "sigmoid" else "")

    def _reported(self, runs: list[Row]) -> list[Row]:
        """Those at the best rate. A rate at which fewer seeds finished cannot win on the luck of the rest."""
        by_rate = collections.defaultdict(list)
        for row in runs:
            if row["status"] == "done":
                by_rate[row[RATE] if self.chooses_rate else None].append(row)
        return max(
            by_rate.values(),
            key=lambda rows: (len(rows), statistics.fmean(validation_score(row, self.validation) for row in rows)),
            default=[],
        )

    def describe(self, condition: Condition, without: str = "") -> str:
        return ", ".join(
            f"{value:,} examples" if axis == BUDGET else f"{axis}={show(value)}"
            for axis, value in zip(self.condition_axes, condition, strict=True)
            if axis != without
        )

    def runs(self, condition: Condition, x: Any, series: Series) -> list[Row]:
        return self._cells.get((condition, x, series), [])

    def rates_tried(self, condition: Condition, x: Any, series: Series) -> list[float]:
        return sorted({row[RATE] for row in self._tried[condition, x, series] if row["status"] != "pending"})

    def values(self, condition: Condition, x: Any, series: Series, key: str) -> list[float]:
        return [row[key] for row in self.runs(condition, x, series) if row.get(key) is not None]

    def mean(self, condition: Condition, x: Any, series: Series, key: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(condition, x, series, key)) else None

    def chance(self, metric: str) -> Chance | None:
        """None if the runs were scored on sets of different sizes."""
        found = {chance_of(metric, row) for row in self.done if row.get(metric) is not None}
        return found.pop() if len(found) == 1 else None

    def is_at_chance(self, condition: Condition, x: Any, series: Series, metric: str) -> bool:
        runs, mean = self.runs(condition, x, series), self.mean(condition, x, series, metric)
        return mean is not None and (chance := chance_of(metric, runs[0])) is not None and mean <= chance.ceiling

    def _paired(self, condition: Condition, x: Any, series: Series, metric: str) -> list[float]:
        ours, infonce = (
            {row["seed"]: row[metric] for row in self.runs(condition, x, own) if row.get(metric) is not None}
            for own in (series, INFONCE)
        )
        return [ours[seed] - infonce[seed] for seed in ours if seed in infonce]

    @functools.cached_property
    def comparisons(self) -> int:
        """How many intervals one score has."""
        cells = itertools.product(self.conditions, self.xs, self.compared, self.headline[:1])
        return sum(len(self._paired(*cell)) > 1 for cell in cells)

    def difference(self, condition: Condition, x: Any, series: Series, metric: str) -> Difference | None:
        paired = self._paired(condition, x, series, metric)
        return Difference.of(paired, self.comparisons or 1) if paired else None
