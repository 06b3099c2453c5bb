"""The runs of a sweep."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from siglip_jax.config.loading import ConfigLike, field_value, flatten, resolve
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError

LOSS, BATCH, SEED, RATE = "loss.name", "batch_size", "seed", "optimizer.learning_rate"
BIAS, BUDGET = "loss.initial_bias", "total_examples"
_MAX_RUNS = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    values: dict[str, Any]  # By axis.
    config: TrainConfig

    @property
    def steps(self) -> int:
        return (self.config.total_examples or 0) // self.config.batch_size

    @property
    def label(self) -> str:
        return ",".join(
            f"{axis.rpartition('.')[2].replace('name', axis.partition('.')[0])}={show(value)}"
            for axis, value in self.values.items()
        )


def show(value: Any) -> str:
    if isinstance(value, Mapping):
        return "+".join(f"{key}:{show(inner)}" for key, inner in value.items()) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def expand(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> list[Point]:
    """Every combination of the axes' values. Seeds vary slowest, so half a sweep already shows the whole curve."""
    base = resolve(config, overrides)
    axes = {}
    for axis, values in sorted(flatten(base.sweep.axes), key=lambda item: (item[0] != SEED, item[0] == LOSS, item[0])):
        if axis in (overrides or {}):  # An override reaches every run.
            values = [field_value(base, axis)]
        axes[axis] = list(values) if isinstance(values, list | tuple) else [values]
        if not axes[axis]:
            raise UserError(f"sweep.axes.{axis} has no values.")
    combinations = list(itertools.islice(itertools.product(*axes.values()), _MAX_RUNS + 1))
    if len(combinations) > _MAX_RUNS:
        raise UserError(f"This sweep has more than the limit of {_MAX_RUNS:,} runs.")
    plain = dataclasses.replace(base, sweep=dataclasses.replace(base.sweep, axes={}))
    points: dict[str, Point] = {}
    for combination in combinations:
        given = dict(zip(axes, combination, strict=True))
        own = resolve(plain, given)
        values = {
            axis: value if isinstance(value, Mapping) else functools.reduce(_part, axis.split("."), own)
            for axis, value in given.items()
        }
        point = Point(values, own)
        # InfoNCE has no bias, so one of its runs stands for every start of the bias.
        ignored = {BIAS: None} if own.loss.name == "infonce" and LOSS in axes else {}
        points.setdefault(repr(point.values | ignored), point)
    return list(points.values())


def _part(section: Any, name: str) -> Any:
    return section[name] if isinstance(section, Mapping) else getattr(section, name)


def check_budgets(points: list[Point]) -> None:
    for point in points:
        budget, batch = point.config.total_examples, point.config.batch_size
        if not budget:
            raise UserError("A sweep compares runs at equal numbers of examples. Set --config.total_examples=N.")
        if point.config.eval.patience:
            raise UserError(
                "A sweep compares runs at equal numbers of examples, so none stops early. Unset eval.patience."
            )
        if budget % batch:
            unit = math.lcm(*(other.config.batch_size for other in points))
            raise UserError(
                f"batch_size={batch} does not divide total_examples={budget}, so the runs would not see the same "
                f"examples. Use a multiple of {unit}, such as {max(round(budget / unit), 1) * unit}."
            )
