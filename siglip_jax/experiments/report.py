"""Writes a sweep's `report.md` and figures, from the rows of its `results.csv` alone."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from siglip_jax import markdown, outputs
from siglip_jax.experiments import efficiency, figures, table
from siglip_jax.experiments.analysis import Analysis, Condition, Difference, Series
from siglip_jax.experiments.grid import BATCH, RATE, show
from siglip_jax.experiments.paper import CURVES
from siglip_jax.experiments.table import Row

_NOT_RECORDED = "not recorded"


def write_report(folder: epath.Path, rows: list[Row], *, with_table: bool = True) -> None:
    analysis = Analysis(rows)
    folder.mkdir(parents=True, exist_ok=True)
    if with_table:
        chosen = [row | {"chosen": row["index"] in analysis.used} for row in rows]
        table.write(folder / "results.csv", chosen if analysis.chooses_rate else rows)
    views = list(efficiency.views(analysis))
    paper = rows[0].get("paper_table") or ("siglip" if analysis.x_axis == BATCH else None)
    paper = paper if analysis.headline and paper in CURVES else None
    if analysis.headline:
        figures.draw_summary(analysis, folder / "results.png")
        figures.draw_all_metrics(analysis, folder / "all_metrics.png")
    if views:
        figures.draw_efficiency(analysis, views, folder / "examples_needed.png")
    if paper:
        figures.draw_paper(paper, folder / "paper.png")
    text = "\n\n".join(_paragraphs(analysis, views, has_paper=bool(paper)))
    outputs.write_sealed(folder / "report.md", f"{text}\n".encode())


def _figure(title: str, name: str) -> str:
    return f"![{title}]({name}.png)\n\n[As PDF]({name}.pdf)"


def _digits(spread: float) -> int:
    """Enough for it not to be rounded to zero."""
    return max(3, -math.floor(math.log10(spread)))


def mean_and_spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else "-"
    if (spread := statistics.stdev(values)) < 1e-9:
        return f"{values[0]:.3f} in every seed"
    return f"{statistics.fmean(values):.{_digits(spread)}f} ± {spread:.{_digits(spread)}f}"


def _interval(gap: Difference | None) -> str:
    if gap is None:
        return "-"
    if gap.margin is None:
        return f"{gap.mean:+.3f} ({'one seed' if gap.seeds == 1 else 'in every seed'}): {gap.verdict}"
    numbers = gap.mean, gap.mean - gap.margin, gap.mean + gap.margin
    digits = max(_digits(abs(number)) for number in (*numbers, gap.margin) if abs(number) > gap.margin / 100)
    return "{} ({} to {}): {}".format(*(f"{number:+.{digits}f}" for number in numbers), gap.verdict)


def _score_table(analysis: Analysis, condition: Condition, metric: str) -> str:
    def row(x: Any) -> list[str]:
        cells = {series: analysis.values(condition, x, series, metric) for series in analysis.series}
        scores = [
            mean_and_spread(cell) + " (at chance)" * analysis.is_at_chance(condition, x, series, metric)
            for series, cell in cells.items()
        ]
        counts = [str(len(cell)) for cell in cells.values()]
        gaps = [_interval(analysis.difference(condition, x, series, metric)) for series in analysis.compared]
        return [show(x), *scores, " / ".join(counts if len(set(counts)) > 1 else counts[:1]), *gaps]

    header = [analysis.x_axis, *(series.name for series in analysis.series), "seeds"]
    return markdown.table(
        header + [f"{series.name} minus InfoNCE" for series in analysis.compared], map(row, analysis.xs)
    )


def _cost_table(analysis: Analysis, condition: Condition) -> str:
    def row(x: Any, series: Series) -> list[Any]:
        first = analysis.runs(condition, x, series)[0]
        speed, memory, duplicates = (
            analysis.mean(condition, x, series, key) or 0
            for key in ("examples_per_second", "memory_bytes", "duplicate_rate")
        )
        masked = "masked" if first["duplicates_masked"] else "not masked"
        own = [f"{first['steps']:,}", f"{speed:,.0f}", f"{memory / 2**20:,.0f}", f"{duplicates:.1%}, {masked}"]
        if analysis.chooses_rate:
            tried = analysis.rates_tried(condition, x, series)
            edge = {tried[0]: ", the lowest tried", tried[-1]: ", the highest tried"} if len(tried) > 1 else {}
            own.append(show(first[RATE]) + edge.get(first[RATE], ""))
        return [show(x), series.name, *own]

    header = [analysis.x_axis, "loss", "steps", "pairs/s", "MiB per device (estimate)", "rows with a duplicate"]
    cells = [cell for cell in itertools.product(analysis.xs, analysis.series) if analysis.runs(condition, *cell)]
    return markdown.table(header + ["chosen learning rate"] * analysis.chooses_rate, [row(*cell) for cell in cells])


def _setup(analysis: Analysis) -> str:
    def listed(key: str) -> str:
        return "; ".join(dict.fromkeys(str(row[key]) for row in analysis.rows if row.get(key))) or _NOT_RECORDED

    def size(prefix: str) -> str:
        counts = {name: listed(f"{prefix}num_{name}") for name in ("images", "texts", "classes")}
        return ", ".join(f"{count} {name}" for name, count in counts.items() if count != _NOT_RECORDED) or _NOT_RECORDED

    facts = {"Training data": listed("train_data"), "Test data": f"{listed('test_data')}: {size('')}"}
    if analysis.validation:
        facts["Validation data"] = f"{analysis.validation}: {size(f'{analysis.validation}/')}"
    facts |= {"Model": listed("network"), "Optimiser": listed("optimiser")}
    if RATE in analysis.rows[0]:
        facts["Learning rates"] = ", ".join(map(show, sorted({row[RATE] for row in analysis.rows})))
    facts["Seeds"] = ", ".join(map(str, sorted({row["seed"] for row in analysis.rows})))
    if chances := {metric: chance for metric in analysis.headline if (chance := analysis.chance(metric))}:
        facts["Chance"] = "; ".join(f"{metric} {chance.mean:.2g}" for metric, chance in chances.items())
    return markdown.table(["", "setup"], [*facts.items(), ("Device", listed("device")), ("Version", listed("version"))])


def _method(analysis: Analysis) -> Iterator[str]:
    yield (
        "Scores are from the last step, as mean ± standard deviation over seeds. A cell is marked as at chance if a "
        "random ranking would reach its mean in more than 1 try of 100."
    )
    if analysis.comparisons:
        yield (
            f"Differences are paired by seed. Their intervals are Student's, widened by Bonferroni's rule so that all "
            f"{analysis.comparisons} of one score hold at once with 95% confidence. They cover the choice of seed, "
            "and not the choice of test examples."
        )
    if analysis.chooses_rate:
        seeds = sorted({row["seed"] for row in analysis.done if row["index"] not in analysis.used})
        yield (
            f"Each cell's learning rate was chosen on the validation set {markdown.escaped(analysis.validation)}"
            + f", with seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}" * bool(seeds)
            + "."
        )


def _planning(analysis: Analysis, views: Sequence[efficiency.View]) -> Iterator[str]:
    metric, names = analysis.headline[0], [series.name for series in analysis.series]

    def best_batch(condition: Condition, series: Series) -> str:
        means = {x: mean for x in analysis.xs if (mean := analysis.mean(condition, x, series, metric)) is not None}
        return f"{(best := max(means, key=means.__getitem__)):,} ({means[best]:.3f})" if means else "-"

    def examples(needed: efficiency.Needed | None, batch: int) -> str:
        if not needed or needed.bound:
            return f"{needed.bound} {needed.examples:,}" if needed else "-"
        return f"{float(f'{needed.examples:.2g}'):,.0f} in {float(f'{needed.examples / batch:.2g}'):,.0f} steps"

    def critical(needed: dict[int, efficiency.Needed]) -> str:
        return f"{found[0]:,}{' or more' * found[1]}" if (found := efficiency.critical_batch(needed)) else "unknown"

    yield from ("## Planning", f"The batch size with the best mean {markdown.escaped(metric)}:")
    yield markdown.table(
        ["budget", *names],
        [
            [analysis.describe(own), *(best_batch(own, series) for series in analysis.series)]
            for own in analysis.conditions
        ],
    )
    yield (
        "The examples that a run needs to end at a given score are interpolated between the budgets, on a log scale, "
        "so they are no finer than those. The critical batch is the largest that needs at most twice the fewest "
        "examples. A larger one buys its fewer steps with more than twice the compute."
    )
    yield _figure("Examples needed", "examples_needed")
    for view in views:
        rows = [[x, *(examples(own.get(x), x) for own in view.needed.values())] for x in analysis.xs]
        yield f"### {markdown.escaped(view.title)}"
        yield markdown.table([BATCH, *names], [*rows, ["critical batch", *map(critical, view.needed.values())]])


def _paragraphs(analysis: Analysis, views: Sequence[efficiency.View], *, has_paper: bool) -> Iterator[str]:
    rows, counts = analysis.rows, collections.Counter(row["status"] for row in analysis.rows)
    yield "# Sweep report"
    dropped = f" Another {counts['dropped']} were dropped early, for a hopeless learning rate." * bool(
        counts["dropped"]
    )
    yield f"{counts['done']} of {len(rows)} runs have finished.{dropped}"
    yield _setup(analysis)
    yield " ".join(_method(analysis))
    if analysis.headline:
        yield _figure("Scores", "results")
        yield "Every score: [results.csv](results.csv), [PNG](all_metrics.png), [PDF](all_metrics.pdf)."
    for condition in analysis.conditions:
        budgets = ", ".join(f"{budget:,}" for budget in sorted({row["examples_seen"] for row in rows}))
        yield f"## {markdown.escaped(analysis.describe(condition)) or f'{budgets} examples'}"
        for metric in analysis.headline:
            yield from (f"### {markdown.escaped(metric)}", _score_table(analysis, condition, metric))
        yield from ("### Cost and duplicates", _cost_table(analysis, condition))
    if views:
        yield from _planning(analysis, views)
    if has_paper:
        yield from ("## For comparison: the paper", "Other data, another model and another score.")
        yield _figure("The published curve, which is not from this sweep", "paper")
    if unfinished := [row for row in rows if row["status"] not in ("done", "dropped")]:
        yield "## Runs without a result"
        yield markdown.table(
            ["run", "status", "reason"], [(row["run"], row["status"], row.get("error") or "") for row in unfinished]
        )
