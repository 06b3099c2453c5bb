"""The one training loop."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from siglip_jax import cluster, sharding
from siglip_jax.capacity.chips import peak_flops
from siglip_jax.data import loader
from siglip_jax.data.examples import ExampleMaker, Rows
from siglip_jax.errors import Diverged
from siglip_jax.evaluation.suite import Scores
from siglip_jax.progress import progress
from siglip_jax.storage import checkpoints
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.training.hooks import Batch, Context, Row
from siglip_jax.training.meter import Meter
from siglip_jax.training.metrics import MetricsLog
from siglip_jax.training.scoring import Scoreboard
from siglip_jax.training.signals import StopRequest
from siglip_jax.training.step import REPORTED, Trainer
from siglip_jax.trees import Tree

_MAX_SKIPPED_IN_A_ROW = 5
log = logging.getLogger(__name__)


@dataclasses.dataclass
class Loop:
    run: RunFolder
    trainer: Trainer
    scoreboard: Scoreboard
    stop: StopRequest
    initial_params: Callable[[jax.sharding.Mesh], Tree]
    examples: Callable[[Context], ExampleMaker]
    evaluate: Callable[[Context], Scores]
    callbacks: Sequence[Callable[[Row], Any]] = ()

    def train(self) -> tuple[list[Row], Context]:
        """Goes from the latest checkpoint to the last step, and returns the run's rows and how it ended."""
        config = self.trainer.config
        self._restore()
        self._metrics = MetricsLog(self.run, self._saved, writes=cluster.is_leader())
        cluster.barrier("all have read the run")
        self._writer = checkpoints.CheckpointWriter(
            self.run.checkpoints,
            keep=config.keep_checkpoints,
            needed=lambda: {self.scoreboard.best_step(), *self.run.pinned_steps},
        )
        with self._metrics, contextlib.closing(self._writer):
            self._catch_up_on_evaluation()
            if self._saved < self.trainer.steps:
                self._take_steps()
                self._writer.prune()
        return self._metrics.rows, self._snapshot()

    def _snapshot(self) -> Context:
        return self.trainer.snapshot(self._state, self._fixed, self._saved)

    def _restore(self) -> None:
        """From the latest checkpoint that is whole."""
        steps = self.run.steps
        self._saved = max(steps, default=0)
        if not steps:
            self._state, self._fixed = self.trainer.start(self.initial_params(self.trainer.mesh))
            return
        for self._saved in reversed(steps):
            try:
                self._read_checkpoint()
                break
            except checkpoints.DamagedCheckpoint as error:
                if self._saved == steps[0]:
                    raise
                log.warning("%s", error)
        cluster.barrier("all have found a whole checkpoint")
        for step in steps[steps.index(self._saved) + 1 :] if cluster.is_leader() else ():
            self.run.set_aside(step)
        log.info("Resuming after step %s of %s", f"{self._saved:,}", f"{self.trainer.steps:,}")

    def _read_checkpoint(self) -> None:
        trainer, read = self.trainer, functools.partial(checkpoints.read_item, self.run.checkpoints, self._saved)
        params = read("params", sharding.abstract_state(trainer.shapes, trainer.mesh))
        self._state, self._fixed = trainer.start(params, read)

    def _catch_up_on_evaluation(self) -> None:
        rows = self._metrics.rows
        if not self._saved and self.trainer.config.eval.at_start and self.scoreboard.has_scores:
            scores = self._evaluate(0)
            if cluster.is_leader():
                self.run.write("before.json", scores)
        # A stop may have come between a step's checkpoint and its scores.
        is_due = rows and rows[-1]["step"] == self._saved and self.scoreboard.is_due(self._saved, self.trainer.steps)
        if is_due and not self.scoreboard.has_scored(rows[-1]):
            self._score_last_row()

    def _score_last_row(self) -> None:
        self._metrics.add_to_last(self._evaluate(self._saved))
        self._call_back()

    def _call_back(self) -> None:
        """With the last row, once it is complete."""
        try:
            for callback in self.callbacks if cluster.is_leader() else ():
                callback(dict(self._metrics.rows[-1]))
        except Exception as error:
            self.stop.fail(error)

    def _evaluate(self, step: int) -> Scores:
        scores = self.evaluate(self._snapshot())
        self.scoreboard.record(step, scores, self._writer.wait)
        return scores

    def _save(self, step: int) -> None:
        self._metrics.sync()
        self._writer.save(step, **self.trainer.checkpoint(self._state, self._fixed))
        self._saved, self._saved_at, self._is_save_due = step, time.monotonic(), False

    def _batches(self, maker: ExampleMaker) -> contextlib.AbstractContextManager[Iterator[Rows]]:
        workers = self.trainer.config.data.workers
        if workers is None:
            # On a CPU the cores are better spent on the model.
            needs_none = sharding.platform_of(self.trainer.mesh) == "cpu" or maker.caches_pixels
            cores = (os.cpu_count() or 1) // int(os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
            workers = 0 if needs_none else min(2 ** (max(cores - 1, 1).bit_length() - 1), 16)
        parts = self.trainer.feeds[1]
        return loader.batches(
            maker,
            batch_size=self.trainer.config.batch_size // parts,
            steps=range(self._saved * parts, self.trainer.steps * parts),
            workers=workers,
            host=jax.process_index(),
            hosts=jax.process_count(),
            deliver=functools.partial(cluster.from_host_rows, sharding=sharding.row_sharding(self.trainer.mesh)),
        )

    def _take_steps(self) -> None:
        trainer, config = self.trainer, self.trainer.config
        maker = self.examples(self._snapshot())
        self._tally = loader.BrokenTally(limit=config.data.max_broken, data_size=maker.data.size)
        peak = peak_flops(jax.devices()[0].device_kind)
        self._meter = Meter(
            config.batch_size,
            flops_per_example=trainer.workload.flops_per_example,
            peak_flops=peak and peak * trainer.mesh.size,
        )
        self._skipped_in_a_row, self._stopping, self._note = 0, False, ""
        self._broken = self._metrics.rows[-1].get("broken_examples", 0) if self._metrics.rows else 0
        unread: list[tuple[int, concurrent.futures.Future[Any]]] = []
        self._saved_at, self._is_save_due = time.monotonic(), False
        if maker.streams and maker.streams < jax.process_count() and cluster.is_leader():
            log.warning(
                "The data is read in %d streams, so several hosts fetch each. Use more shards or data.lanes.",
                maker.streams,
            )
        self.stop.defer()
        with (
            contextlib.ExitStack() as loaders,
            concurrent.futures.ThreadPoolExecutor(1) as collector,
            progress("Step", trainer.steps, done=self._saved, visible=cluster.is_leader()) as show,
            _Profiler(config.profile_steps, self.run) as profiler,
        ):
            makers = [maker, *(maker.twin() for _ in range(trainer.feeds[0] - 1))]
            feeds = [loaders.enter_context(self._batches(own)) for own in makers]
            for step in range(self._saved + 1, trainer.steps + 1):
                profiler.before(step, self._state)
                unread.append((step, collector.submit(_collect, *self._dispatch(step, feeds))))
                scoring = self.scoreboard.is_due(step, trainer.steps)
                saving = scoring or step == trainer.steps or step % config.checkpoint_every == 0 or self._is_save_due
                # Results are read one step late, so that the device never waits for the host.
                while len(unread) > (0 if saving or self._stopping or step == 1 else 1):
                    self._read(*unread.pop(0), show)
                if self._stopping and step < trainer.steps:
                    log.info("Saving step %s before stopping", f"{step:,}")
                    self._save(step)
                    raise self.stop.error()
                # Weights that have just given a NaN must not push out the last good checkpoints.
                if saving and (not self._skipped_in_a_row or step == trainer.steps):
                    self._save(step)
                    if scoring:
                        with self._meter.paused():
                            self._score_last_row()
                elif scoring:
                    self._call_back()

    def _dispatch(self, step: int, feeds: list[Iterator[Rows]]) -> tuple[Any, float, float]:
        """The step's results, when its examples were asked for, and when they came."""
        broken, waited, arrived = 0, 0.0, 0.0

        def arrays(feed: Iterator[Rows]) -> Iterator[Batch]:
            nonlocal broken, waited, arrived
            while True:
                asked, rows, arrived = time.perf_counter(), next(feed), time.perf_counter()
                waited += arrived - asked
                if feed is feeds[0]:
                    self._tally.name(rows.broken)
                    broken += len(rows.broken)
                yield rows.arrays

        def reports() -> jax.Array:
            minutes, report = (
                self.trainer.config.checkpoint_minutes,
                np.zeros((jax.local_device_count(), len(REPORTED)), np.int32),
            )
            report[0] = (
                self.stop.signal is not None,
                broken,
                bool(minutes and time.monotonic() - self._saved_at > 60 * minutes),
            )
            return cluster.from_host_rows(report, sharding.row_sharding(self.trainer.mesh))

        self._state, results = self.trainer.take_step(self._state, self._fixed, list(map(arrays, feeds)), reports, step)
        return results, arrived - waited, arrived

    def _read(self, step: int, collected: concurrent.futures.Future[Any], show: Callable[..., None]) -> None:
        config, steps = self.trainer.config, self.trainer.steps
        results, times = collected.result()
        applied, broken = results.pop("applied"), results.pop("broken")
        self._stopping |= bool(results.pop("stop"))
        self._is_save_due |= bool(results.pop("save"))
        self._broken += broken
        self._tally.count(config.batch_size, broken)
        self._meter.count_step(**times)
        if step in (1, steps) or step % config.log_every == 0 or self.scoreboard.is_due(step, steps) or not applied:
            speed = self._meter.read()
            counts = {"examples_seen": step * config.batch_size, "broken_examples": self._broken}
            self._metrics.add({"step": step, "loss": results["loss"]} | results | counts | speed)
            if not self.scoreboard.is_due(step, steps):
                self._call_back()
            self._note = f"{speed['examples_per_second']:,.0f} pairs/s"
        self._stopping |= bool(self.stop.signal and jax.process_count() == 1)
        show(step, f"loss {results['loss']:.4f}  {self._note}")
        self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        if not applied:
            log.warning(
                "Step %d was skipped: its loss is %g and its gradient norm %g",
                step,
                results["loss"],
                results["grad_norm"],
            )
        if self._skipped_in_a_row >= min(_MAX_SKIPPED_IN_A_ROW, max(steps - 1, 1)):
            raise Diverged(
                f"The run diverged: the loss or gradient was not finite in {self._skipped_in_a_row} steps in a row, "
                f"up to step {step}. None was applied. Lower optimizer.learning_rate, or lengthen optimizer.warmup."
            )


def _collect(on_device: Any, asked: float, arrived: float) -> tuple[dict[str, Any], dict[str, float]]:
    """Waits for a step in the background, to see when it really ends."""
    results = {key: value.item() for key, value in jax.device_get(on_device).items()}
    return results, {"asked": asked, "arrived": arrived, "finished": time.perf_counter()}


class _Profiler(contextlib.ExitStack):
    """Traces the steps from the first to the last of `steps` into the run's `tensorboard/`."""

    def __init__(self, steps: tuple[int, int] | None, run: RunFolder) -> None:
        super().__init__()
        self._steps, self._folder = steps, str(run.path / "tensorboard")

    def before(self, step: int, state: Any) -> None:
        if self._steps and cluster.is_leader() and step in (self._steps[0], self._steps[1] + 1):
            jax.block_until_ready(state)
            self.close()
            if step == self._steps[0]:
                self.enter_context(jax.profiler.trace(self._folder))
