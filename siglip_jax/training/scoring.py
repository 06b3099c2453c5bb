"""Evaluation during a run, and the choice of its best checkpoint."""

import logging
import math
import statistics
from collections.abc import Callable, Iterable

from siglip_jax import cluster, files
from siglip_jax.config.schema import EvalConfig
from siglip_jax.data import checksums
from siglip_jax.errors import UserError, suggest
from siglip_jax.evaluation.suite import Scores, Suite
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.training.hooks import Row

log = logging.getLogger(__name__)


def shown_metrics(metrics: Iterable[str]) -> list[str]:
    return [metric for metric in metrics if metric.endswith(("@1", "top1", "loss"))]


class Scoreboard:
    def __init__(self, config: EvalConfig, suite: Suite, run: RunFolder) -> None:
        if config.best_metric and config.best_metric not in suite.metrics:
            advice = suggest(config.best_metric, suite.metrics) if suite.metrics else "The run has no evaluation data."
            raise UserError(f"eval.best_metric={config.best_metric} is not one of this run's scores. {advice}")
        if config.patience and not (config.every and suite.metrics):
            raise UserError("eval.patience counts evaluations, so it needs eval.every, and data.eval or data.holdout.")
        self._config, self._suite, self._run = config, suite, run
        self._criteria = [config.best_metric] if config.best_metric else suite.headline_metrics
        # Scores on other data, or by another measure, cannot be compared with these.
        self._basis = files.digest([source.fingerprint for source in suite.sources], self._criteria, config.prompts)
        self._checksums = checksums.joined([source.checksums for source in suite.sources])
        self._best = run.read("best.json")

    @property
    def _is_comparable(self) -> bool:
        best = self._best
        return (
            bool(best)
            and best["basis"] == self._basis
            and not checksums.differ(best.get("checksums", {}), self._checksums)
        )

    @property
    def has_scores(self) -> bool:
        return bool(self._suite.metrics)

    def best_step(self) -> int | None:
        return self._best and self._best["step"]

    def is_due(self, step: int, steps: int) -> bool:
        every = self._config.every
        return self.has_scores and (step == steps or bool(every and step % every == 0))

    def has_scored(self, row: Row) -> bool:
        return set(self._suite.metrics) <= row.keys() and self._is_comparable

    def stops_at(self, step: int, rows: Iterable[Row]) -> bool:
        """Whether `eval.patience` has run out. The run then stands for its best checkpoint."""
        if not (self._config.patience and self._is_comparable):
            return False
        reached = self._best.get("reached", self._best["step"])
        if sum(row["step"] > reached and self.has_scored(row) for row in rows) < self._config.patience:
            return False
        if cluster.is_leader():
            log.info(
                "No better score since step %s, so the run stops with step %s", f"{reached:,}", f"{self.best_step():,}"
            )
            self._run.write("best.json", self._best | {"stopped_at": step})
        return True

    def record(self, step: int, scores: Scores, wait_for_checkpoint: Callable[[], None]) -> None:
        if cluster.is_leader():
            log.info("Step %s: %s", f"{step:,}", "  ".join(f"{key} {scores[key]:.4f}" for key in shown_metrics(scores)))
        if not step:
            return
        score = statistics.fmean(-scores[key] if key.endswith("loss") else scores[key] for key in self._criteria)
        if math.isfinite(score) and (not self._is_comparable or score >= self._best["score"]):
            wait_for_checkpoint()  # best.json must never name a checkpoint that a kill could still undo.
            is_tie = self._is_comparable and score == self._best["score"]
            reached = self._best.get("reached", self._best["step"]) if is_tie else step
            self._best = {"step": step, "score": score, "metrics": self._criteria, "basis": self._basis}
            self._best["reached"] = reached
            self._best["checksums"] = self._checksums
            if cluster.is_leader():
                self._run.write("best.json", self._best)
