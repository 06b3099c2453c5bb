"""`eval.merge_weights`: a fine-tune's scores along the line from its first weights to its last."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from siglip_jax import cluster, trees
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.evaluation.suite import Scores, Suite
from siglip_jax.inference.merging import interpolate
from siglip_jax.models import lora
from siglip_jax.training import averaging
from siglip_jax.training.loop import Loop
from siglip_jax.training.scoring import shown_metrics
from siglip_jax.trees import Tree


def check(config: TrainConfig, suite: Suite) -> None:
    if config.eval.merge_weights and not (config.init_from and suite.metrics):
        raise UserError("eval.merge_weights scores a fine-tune, so it needs init_from, and data.eval or data.holdout.")


def trade_off(loop: Loop, suite: Suite, first_params: Callable[[], Tree], last: Scores) -> list[Scores]:
    """A row of scores for each "weight", with both ends. They are written to merging.json, and drawn."""
    trainer, final = loop.trainer, loop.snapshot()
    start = trees.by_name(trainer.split(first_params())[0])
    end = trees.by_name(averaging.as_stored(loop.state.trained, loop.state.extra)[0])
    # An adapter's second factor starts at zero, so with the first one held, their product moves along the line.
    start |= {name: array for name, array in end.items() if name.endswith(lora.DOWN)}
    before = loop.run.read("before.json") or {}
    known = {1.0: last} | ({0.0: before} if before.keys() == last.keys() and trainer.config.eval.at_start else {})
    rows = []
    for weight in sorted({0.0, 1.0, *trainer.config.eval.merge_weights}):
        if not (scores := known.get(weight)):
            trained = trees.from_names(jax.tree.map(functools.partial(interpolate, weight=weight), start, end))
            scores = loop.evaluate(dataclasses.replace(final, params=trainer.join(trained, loop.fixed.frozen)))
        rows.append({"weight": weight} | {key: scores[key] for key in suite.metrics})
    if cluster.is_leader():
        from siglip_jax.training.figures import draw_trade_off  # Matplotlib is slow to import.

        loop.run.write("merging.json", rows)
        draw_trade_off(rows, shown_metrics(suite.metrics), loop.run.path / "merging.png")
    return rows
