"""How many examples each batch size needs to reach a score, and where a larger batch stops paying."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from siglip_jax.experiments.analysis import Analysis, Condition, Series
from siglip_jax.experiments.grid import BATCH, BUDGET

# Of the best score in the sweep.
_TARGET_SHARES = (0.25, 0.5, 0.75)


class Needed(NamedTuple):
    examples: float
    # Outside the budgets that were run, only a bound is known.
    bound: Literal["", "at most", "more than"] = ""


def examples_to_reach(target: float, scores: Mapping[int, float]) -> Needed:
    """`scores` are those of whole runs, by budget. Between two, the score is taken as linear in the budget's log."""
    budgets = sorted(scores)
    if scores[budgets[0]] >= target:
        return Needed(budgets[0], "at most")
    for low, high in itertools.pairwise(budgets):
        if scores[high] >= target:
            return Needed(low * (high / low) ** ((target - scores[low]) / (scores[high] - scores[low])))
    return Needed(budgets[-1], "more than")


def critical_batch(needed: Mapping[int, Needed]) -> tuple[int, bool] | None:
    """The largest batch that needs at most twice the fewest examples, and whether a larger one may do so too.

    If examples grow as E (1 + B / C), this is C. Past it, no amount of parallelism can halve the steps again.
    """
    reached = {batch: own for batch, own in needed.items() if own.bound != "more than"}
    if not reached or any(own.bound for own in reached.values()):
        return None
    limit = 2 * min(own.examples for own in reached.values())
    batch = max(batch for batch, own in reached.items() if own.examples <= limit)
    larger = [needed[other] for other in sorted(needed) if other > batch]
    return batch, not larger or larger[0].examples < limit


@dataclasses.dataclass(frozen=True)
class View:
    """For one target score, and one value of any other axes."""

    title: str
    needed: dict[Series, dict[int, Needed]]


def by_budget(analysis: Analysis) -> dict[str, dict[int, Condition]]:
    """The conditions that differ only in budget, under the description of the rest."""
    groups: dict[str, dict[int, Condition]] = collections.defaultdict(dict)
    if analysis.x_axis == BATCH and BUDGET in analysis.condition_axes and analysis.headline:
        for condition in analysis.conditions:
            groups[analysis.describe(condition, BUDGET)][condition[analysis.condition_axes.index(BUDGET)]] = condition
    return groups


def views(analysis: Analysis) -> Iterator[View]:
    for rest, conditions in by_budget(analysis).items():
        metric, curves = analysis.headline[0], collections.defaultdict[tuple[Series, int], dict[int, float]](dict)
        for series, batch, budget in itertools.product(analysis.series, analysis.xs, conditions):
            if (mean := analysis.mean(conditions[budget], batch, series, metric)) is not None:
                curves[series, batch][budget] = mean
        best, chance = max((max(own.values()) for own in curves.values()), default=0), analysis.chance(metric)
        for target in (float(f"{share * best:.2g}") for share in _TARGET_SHARES):
            if target > (chance.ceiling if chance else 0):
                needed: dict[Series, dict[int, Needed]] = {series: {} for series in analysis.series}
                for (series, batch), scores in curves.items():
                    needed[series][batch] = examples_to_reach(target, scores)
                yield View(", ".join(filter(None, [f"To reach {target:g}", rest])), needed)
