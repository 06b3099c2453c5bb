"""The curves that a run ends with."""

from etils import epath

from siglip_jax import plotting
from siglip_jax.training.hooks import Row
from siglip_jax.training.scoring import shown_metrics


def draw_trade_off(rows: list[Row], metrics: list[str], path: epath.Path) -> None:
    with plotting.figure(path, 5.5, 3.6) as figure:
        axes = figure.subplots()
        for key in metrics:
            axes.plot([row["weight"] for row in rows], [row[key] for row in rows], marker="o", markersize=3, label=key)
        axes.set(title="From the first weights to the fine-tuned ones", xlabel="Share of the fine-tuned weights")
        axes.grid()
        axes.legend()


def draw_curves(rows: list[Row], before: Row | None, metrics: list[str], path: epath.Path) -> None:
    """`before` are the scores before the first step."""
    shown, rows = shown_metrics(metrics), [{**(before or {}), "loss": None, "examples_seen": 0}, *rows]
    with plotting.figure(path, 9 if shown else 5, 3.4) as figure:
        panels = figure.subplots(1, 1 + bool(shown), squeeze=False)[0]
        for axes, keys, title in zip(panels, (["loss"], shown), ("Training loss", "Evaluation"), strict=False):
            for key in keys:
                points = [(row["examples_seen"], row[key]) for row in rows if row.get(key) is not None]
                axes.plot(
                    *zip(*points, strict=True),
                    marker="o" if len(points) < 30 else None,
                    markersize=3,
                    linewidth=1.2,
                    label=key,
                    clip_on=False,
                )
            axes.set(title=title, xlabel="Examples seen", xlim=(0, None))
            axes.set_ylim(bottom=min(axes.dataLim.ymin, 0))
            axes.grid()
        if shown:
            panels[1].legend()
