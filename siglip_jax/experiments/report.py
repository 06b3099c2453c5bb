"""Writes a sweep's `results.csv`, `report.md` and figures."""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from siglip_jax import outputs
from siglip_jax.config.sweep import SweepConfig
from siglip_jax.experiments import table
from siglip_jax.experiments.analysis import Analysis, Condition, Row
from siglip_jax.experiments.figures import LOSS_NAMES, draw_all_metrics, draw_summary
from siglip_jax.experiments.grid import RATE, show


def write_report(folder: epath.Path, rows: list[Row], axes: Sequence[str], config: SweepConfig) -> None:
    analysis = Analysis(rows, axes, config.validation)
    folder.mkdir(parents=True, exist_ok=True)
    if analysis.chooses_rate:
        rows = [row | {"chosen": row["index"] in analysis.used} for row in rows]
    table.write(folder / "results.csv", rows)
    if analysis.headline:
        draw_summary(analysis, config.paper_table, folder / "results.png")
        draw_all_metrics(analysis, folder / "all_metrics.png")
    outputs.write_sealed(folder / "report.md", ("\n\n".join(_paragraphs(analysis, rows, config)) + "\n").encode())


def _escaped(text: Any) -> str:
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(str(text).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(_escaped, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _mean_and_spread(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else "-"
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"


def _score_table(analysis: Analysis, condition: Condition, metric: str) -> str:
    compares, rows = len(analysis.losses) == 2, []
    for x in analysis.xs:
        cells = [analysis.values(condition, x, loss, metric) for loss in analysis.losses]
        row = [show(x), *map(_mean_and_spread, cells), " / ".join(dict.fromkeys(str(len(cell)) for cell in cells))]
        if compares and (gap := analysis.difference(condition, x, metric)):
            interval = (
                "(one seed)"
                if gap.margin is None
                else f"({gap.mean - gap.margin:+.3f} to {gap.mean + gap.margin:+.3f})"
            )
            row += [f"{gap.mean:+.3f} {interval}", gap.verdict]
        rows.append(row + ["-", "-"] * (compares and not gap))
    header = [analysis.x_axis, *(LOSS_NAMES[loss] for loss in analysis.losses), "seeds"]
    return _table(header + ["sigmoid minus InfoNCE (95% interval)", "verdict"] * compares, rows)


def _cost_table(analysis: Analysis, condition: Condition) -> str:
    def row(x: Any, loss: str) -> list[Any]:
        first = analysis.runs(condition, x, loss)[0]
        speed, duplicates = (
            statistics.fmean(analysis.values(condition, x, loss, key))
            for key in ("examples_per_second", "duplicate_rate")
        )
        masked = "masked" if first["duplicates_masked"] else "not masked"
        figures = [
            f"{first['steps']:,}",
            f"{speed:,.0f}",
            f"{first['memory_bytes'] / 2**20:,.0f}",
            f"{duplicates:.1%}, {masked}",
        ]
        return [show(x), LOSS_NAMES[loss], *figures, *([show(first[RATE])] if analysis.chooses_rate else [])]

    header = [analysis.x_axis, "loss", "steps", "pairs/s", "MiB per device (estimate)", "rows with a duplicate"]
    cells = [(x, loss) for x in analysis.xs for loss in analysis.losses if analysis.runs(condition, x, loss)]
    return _table(header + ["chosen learning rate"] * analysis.chooses_rate, [row(*cell) for cell in cells])


def _paragraphs(analysis: Analysis, rows: list[Row], config: SweepConfig) -> Iterator[str]:
    unfinished = [row for row in rows if row["status"] != "done"]
    yield "# Sweep report"
    yield (
        f"{len(rows) - len(unfinished)} of {len(rows)} runs have finished. Scores are from the last step, as mean "
        "± standard deviation over seeds. Differences are paired by seed, with Student's 95% interval and no "
        "correction for the number of comparisons."
    )
    if analysis.chooses_rate:
        yield f"Each cell's learning rate was chosen on the validation set {_escaped(config.validation)}."
    if analysis.headline:
        yield "![Scores](results.png)"
        yield "[all_metrics.png](all_metrics.png) and [results.csv](results.csv) have every score."
    for condition in analysis.conditions:
        budgets = ", ".join(f"{budget:,}" for budget in sorted({row["examples_seen"] for row in rows}))
        yield f"## {_escaped(analysis.describe(condition)) or f'{budgets} examples'}"
        for metric in analysis.headline:
            yield from (f"### {_escaped(metric)}", _score_table(analysis, condition, metric))
        yield from ("### Cost and duplicates", _cost_table(analysis, condition))
    if unfinished:
        yield "## Runs without a result"
        yield _table(
            ["run", "status", "reason"], [(row["run"], row["status"], row.get("error", "")) for row in unfinished]
        )
