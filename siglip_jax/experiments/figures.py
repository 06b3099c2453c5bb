"""A sweep's figures. Each is written as PNG and as PDF."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from siglip_jax import plotting
from siglip_jax.experiments import efficiency
from siglip_jax.experiments.analysis import INFONCE, Analysis, Condition, Series
from siglip_jax.experiments.grid import BATCH, show
from siglip_jax.experiments.paper import CURVES

_SIGMOID_COLOURS = (plotting.BLUE, plotting.GREEN, plotting.PINK, "#56B4E9", "#E69F00")
_LINES, _MARKERS = ("-", "--", ":", "-."), "osDPX"
_MAX_PANELS = 12
_CHANCE: Any = {"color": plotting.GREY, "linestyle": ":", "linewidth": 1, "label": "chance"}
_AT_CHANCE: Any = {"color": "black", "marker": "x", "markersize": 7, "linestyle": "none", "label": "at chance"}


def _figure(path: epath.Path, rows: int, columns: int) -> Any:
    return plotting.figure(path, max(3.6 * columns, 6), 2.9 * rows + 0.6, also_as="pdf")


def _style(analysis: Analysis, series: Series) -> dict[str, Any]:
    number = analysis.series.index(series)
    colour = plotting.ORANGE if series == INFONCE else _SIGMOID_COLOURS[number % len(_SIGMOID_COLOURS)]
    return {"color": colour, "marker": _MARKERS[number % len(_MARKERS)], "markersize": 4}


def _add_legend(figure: Any, *more: Line2D) -> None:
    """Below the panels, where it covers no data."""
    lines = [*(line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]), *more]
    named = {str(line.get_label()): line for line in lines}
    columns = max(int(figure.get_figwidth() / (0.6 + 0.06 * max(map(len, named)))), 1)
    figure.legend(named.values(), named, loc="outside lower center", ncols=columns, fontsize=8)


def title_of(metric: str) -> str:
    words = metric.replace("_to_", "-to-").replace("_recall@", " recall@").replace("/", ": ")
    return words[0].upper() + words[1:]


def draw_summary(analysis: Analysis, path: epath.Path) -> None:
    """A panel for each condition, with its differences under it."""
    metric, conditions = analysis.headline[0], analysis.conditions[:_MAX_PANELS]
    kinds, columns = 1 + bool(analysis.compared), min(len(conditions), 4 if len(conditions) % 3 else 3)
    rows = kinds * -(-len(conditions) // columns)
    shape = (1, kinds) if len(conditions) == 1 else (rows, columns)
    with _figure(path, *shape) as figure:
        grid = figure.subplots(*shape, squeeze=False, sharey=len(conditions) > 1 and "row").reshape(-1, kinds, columns)
        for number, (scores, *differences) in enumerate(np.concatenate(grid.transpose(0, 2, 1))):
            if number >= len(conditions):
                for axes in (scores, *differences):
                    axes.remove()
                continue
            _draw_scores(scores, analysis, conditions[number : number + 1], metric)
            scores.set(title=analysis.describe(conditions[number]), ylabel="" if number % columns else title_of(metric))
            for axes in differences:
                _draw_differences(axes, analysis, conditions[number], metric)
                axes.set_ylabel("" if number % columns else "Sigmoid minus InfoNCE\n(simultaneous 95% intervals)")
        if data := analysis.rows[0].get("train_data"):
            figure.suptitle(plotting.wrapped(f"Trained on {data}", 40 * shape[1], 2))
        _add_legend(figure)


def draw_all_metrics(analysis: Analysis, path: epath.Path) -> None:
    rows, columns = -(-len(analysis.metrics) // 3), min(len(analysis.metrics), 3)
    with _figure(path, rows, columns) as figure:
        for number, metric in enumerate(analysis.metrics, 1):
            _draw_scores(axes := figure.add_subplot(rows, columns, number), analysis, analysis.conditions, metric)
            axes.set_title(title_of(metric))
        _add_legend(figure)


def _batch_axis(axes: Any, sizes: Sequence[int]) -> np.ndarray:
    axes.set_xticks(
        np.log2(sizes), [f"{size // 1024}k" if size >= 1024 and size % 1024 == 0 else size for size in sizes]
    )
    axes.set_xlabel("Batch size")
    margin = 0.07 * np.ptp(np.log2(sizes)) or 1  # The same limits in a panel that lacks some sizes.
    axes.set_xlim(np.log2(min(sizes)) - margin, np.log2(max(sizes)) + margin)
    axes.grid()
    return np.log2(sizes)


def _x_axis(axes: Any, analysis: Analysis) -> np.ndarray:
    if analysis.x_axis == BATCH:
        return _batch_axis(axes, analysis.xs)
    axes.set_xticks(range(len(analysis.xs)), list(map(show, analysis.xs)), rotation=45 * (len(analysis.xs) > 6))
    axes.set_xlabel(analysis.x_axis)
    axes.grid()
    return np.arange(len(analysis.xs), dtype=float)


def _side_by_side(positions: np.ndarray, number: int, count: int) -> np.ndarray:
    return positions + (number - (count - 1) / 2) * 0.025 * np.ptp(positions)


def _draw_scores(axes: Any, analysis: Analysis, conditions: Sequence[Condition], metric: str) -> None:
    """Lines join the means; the small marks are the seeds."""
    positions, flagged = _x_axis(axes, analysis), []
    for number, condition in enumerate(conditions):
        for side, series in enumerate(analysis.series):
            cells = [analysis.values(condition, x, series, metric) for x in analysis.xs]
            means, style = [np.mean(cell) if cell else np.nan for cell in cells], _style(analysis, series)
            if len(analysis.series) == 1 and len(conditions) > 1:
                style["color"] = plotting.COLOURS[number % len(plotting.COLOURS)]
            label = f"{series.name}, {analysis.describe(condition)}" if len(conditions) > 1 else series.name
            axes.plot(positions, means, **style, linestyle=_LINES[number % len(_LINES)], label=label)
            beside = np.repeat(_side_by_side(positions, side, len(analysis.series)), list(map(len, cells)))
            axes.scatter(beside, np.concatenate(cells), s=7, color=style["color"], alpha=0.35, linewidths=0)
            flagged += [
                (position, mean)
                for x, position, mean in zip(analysis.xs, positions, means, strict=True)
                if analysis.is_at_chance(condition, x, series, metric)
            ]
    if chance := analysis.chance(metric):
        axes.axhline(chance.mean, **_CHANCE)
    if flagged:
        axes.plot(*zip(*flagged, strict=True), **_AT_CHANCE)


def _draw_differences(axes: Any, analysis: Analysis, condition: Condition, metric: str) -> None:
    positions = _x_axis(axes, analysis)
    axes.axhline(0, color="black", linewidth=0.8)
    for number, series in enumerate(analysis.compared):
        gaps = [analysis.difference(condition, x, series, metric) for x in analysis.xs]
        axes.errorbar(
            _side_by_side(positions, number, len(analysis.compared)),
            [gap.mean if gap else np.nan for gap in gaps],
            [gap.margin if gap and gap.margin else np.nan for gap in gaps],
            **_style(analysis, series),
            linestyle="none",
            capsize=2,
        )


def draw_efficiency(analysis: Analysis, views: Sequence[efficiency.View], path: epath.Path) -> None:
    views = views[:_MAX_PANELS]
    rows, columns = -(-len(views) // 3), min(len(views), 3)
    with _figure(path, rows, columns) as figure:
        for number, view in enumerate(views):
            axes = figure.add_subplot(rows, columns, number + 1, sharey=figure.axes[0] if number else None)
            positions = _batch_axis(axes, analysis.xs)
            for side, (series, needed) in enumerate(view.needed.items()):
                at = dict(zip(analysis.xs, _side_by_side(positions, side, len(view.needed)), strict=True))
                style = _style(analysis, series)
                known = [np.nan if own.bound else own.examples for own in needed.values()]
                axes.plot([at[batch] for batch in needed], known, **style, label=series.name)
                for batch, own in needed.items():
                    if own.bound:
                        marker = "v" if own.bound == "at most" else "^"
                        axes.plot(at[batch], own.examples, color=style["color"], marker=marker, fillstyle="none")
                if critical := efficiency.critical_batch(needed):
                    ring = {"marker": "o", "markersize": 11, "fillstyle": "none", "color": style["color"]}
                    axes.plot(at[critical[0]], needed[critical[0]].examples, **ring)
            axes.set(title=view.title, yscale="log", ylabel="" if number % 3 else "Examples needed")
            budgets = sorted({row["examples_seen"] for row in analysis.rows})
            axes.set_yticks(budgets, [f"{budget:,}" for budget in budgets])
            axes.yaxis.set_minor_formatter(NullFormatter())
        figure.suptitle(title_of(analysis.headline[0]))
        keys = {"o": "largest batch within 2x of the fewest", "^": "more than this", "v": "at most this"}
        hollow: Any = {"color": "black", "fillstyle": "none", "linestyle": "none"}
        _add_legend(figure, *(Line2D([], [], marker=marker, label=text, **hollow) for marker, text in keys.items()))


def draw_paper(table: str, path: epath.Path) -> None:
    """In a file of its own, and in grey, so that nobody takes it for a result of the sweep."""
    curve = CURVES[table]
    with _figure(path, 1, 1) as figure:
        axes = figure.add_subplot(facecolor="#f0f0f0")
        positions = _batch_axis(axes, curve.batch_sizes)
        axes.plot(positions, curve.sigmoid, color="black", marker="o", markersize=4, label="sigmoid, as published")
        axes.plot(positions, curve.infonce, "--s", color=plotting.GREY, markersize=4, label="InfoNCE, as published")
        figure.suptitle("Not from this sweep: published by Zhai et al. (2023)", fontweight="bold")
        axes.set(title=curve.title, ylabel="ImageNet zero-shot top-1 (%)")
        axes.legend(fontsize=8)
