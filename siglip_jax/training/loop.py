"""The one training loop. A sweep takes the steps of many small runs at once, and leaves all else to each one's loop."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from siglip_jax import cluster, sharding, trees
from siglip_jax.allocator import release_freed_memory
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
from siglip_jax.training.sizing import LARGE_MODEL_PARAMETERS
from siglip_jax.training.step import REPORTED, Fixed, Trainer, TrainState

_MAX_SKIPPED_IN_A_ROW = 5
log = logging.getLogger(__name__)


@dataclasses.dataclass
class Loop:
    run: RunFolder
    trainer: Trainer
    scoreboard: Scoreboard
    stop: StopRequest
    start: Callable[[], tuple[TrainState, Fixed]]
    examples: Callable[[Context], ExampleMaker]
    evaluate: Callable[[Context], Scores]
    callbacks: Sequence[Callable[[Row], Any]] = ()
    # Called while the step is being compiled, to get the evaluation ready.
    warm_up: Callable[[Context], None] = lambda context: None
    # The step at which to save and leave off, if that comes before the run's last.
    until: int | None = None
    # By eval.patience. The state is then that of the best checkpoint.
    has_stopped_early: bool = False
    step: int = dataclasses.field(init=False)
    state: TrainState = dataclasses.field(init=False)
    fixed: Fixed = dataclasses.field(init=False)
    _saved: int = dataclasses.field(init=False)

    @property
    def last_step(self) -> int:
        return min(self.until or self.trainer.steps, self.trainer.steps)

    @property
    def has_ended(self) -> bool:
        return self.has_stopped_early or self.step == self.trainer.steps

    @property
    def rows(self) -> list[Row]:
        return self._metrics.rows

    def train(self) -> None:
        """Goes from the latest checkpoint to the last step."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            # The compiler needs no Python, so it works while the weights are made or read and the loader starts.
            programs = self._lowered() if max(self.run.steps, default=0) < self.last_step else []
            compiling = [pool.submit(program.compile) for program in programs]
            with self.opened():
                if self.step < self.last_step:
                    self._take_steps(compiling)
        if self.has_stopped_early:
            self._saved = self.scoreboard.best_step() or self._saved
            del self.state, self.fixed
            self._read_checkpoint()

    def _lowered(self) -> list[jax.stages.Lowered]:
        """With a rate and a step like those of `take_step`, which then finds the programs compiled."""
        programs = [] if self.trainer.execution.host_fed else self.trainer.programs()
        return [step.lower(*arguments[:-2], np.float32(0), np.int32(0)) for step, arguments in programs]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Within it, `state` and `step` are those of the latest checkpoint, and the run's files can be written."""
        self._restore()
        self.step = first = self._saved
        self._metrics = MetricsLog(self.run, self._saved, writes=cluster.is_leader())
        cluster.barrier("all have read the run")
        self._writer = checkpoints.CheckpointWriter(
            self.run.checkpoints,
            keep=self.trainer.config.keep_checkpoints,
            needed=lambda: {
                self.scoreboard.best_step(),
                self.trainer.schedule.last_before_cooldown,
                *self.run.pinned_steps,
            },
        )
        with self._metrics, contextlib.closing(self._writer):
            self._catch_up_on_evaluation()
            yield
            if self._saved > first:
                self._writer.prune()

    def snapshot(self) -> Context:
        return self.trainer.snapshot(self.state, self.fixed, self._saved)

    def _restore(self) -> None:
        """From the latest checkpoint that is whole."""
        steps = self.run.steps
        self._saved = max(steps, default=0)
        if not steps:
            self.state, self.fixed = self.start()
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
        if self.run.has_frozen:
            frozen = checkpoints.read_item(self.run.frozen, 0, "params", trainer.fixed_shapes.frozen)
            weights = read("params", trainer.state_shapes.trained)
        else:
            weights, frozen = trainer.split(read("params", sharding.abstract_state(trainer.shapes, trainer.mesh)))
        self.state, self.fixed = trainer.resume(weights, frozen, read)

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
        else:
            self._stop_if_stalled()

    def _score_last_row(self) -> None:
        self._metrics.add_to_last(self._evaluate(self._saved))
        self._call_back()
        self._stop_if_stalled()

    def _stop_if_stalled(self) -> None:
        if self._saved < self.trainer.steps and self.scoreboard.stops_at(self._saved, self.rows):
            self.until, self.has_stopped_early = self._saved, True

    def _call_back(self) -> None:
        """With the last row, once it is complete."""
        try:
            for callback in self.callbacks if cluster.is_leader() else ():
                callback(dict(self.rows[-1]))
        except Exception as error:
            self.stop.fail(error)

    def _evaluate(self, step: int) -> Scores:
        scores = self.evaluate(self.snapshot())
        self.scoreboard.record(step, scores, self._writer.wait)
        return scores

    def _save(self, step: int) -> None:
        self._metrics.sync()
        items, frozen = self.trainer.checkpoint(self.state), self.fixed.frozen
        if frozen and not self._saved:
            with contextlib.closing(checkpoints.CheckpointWriter(self.run.frozen, keep=1, needed=set)) as writer:
                writer.save(0, params=frozen)
        elif frozen and not self.run.has_frozen:  # A run that began in format 3 keeps its checkpoints whole.
            items["params"] = self.trainer.join(items["params"], frozen)
        self._writer.save(step, **items)
        self._saved, self._saved_at, self._is_save_due = step, time.monotonic(), False

    def _batches(self, maker: ExampleMaker) -> contextlib.AbstractContextManager[Iterator[Rows]]:
        parts = self.trainer.feeds[1]
        return loader.batches(
            maker,
            batch_size=self.trainer.config.batch_size // parts,
            steps=range(self._saved * parts, self.last_step * parts),
            workers=loader.count_workers(maker, sharding.platform_of(self.trainer.mesh)),
            host=jax.process_index(),
            hosts=jax.process_count(),
            deliver=functools.partial(cluster.from_host_rows, sharding=sharding.row_sharding(self.trainer.mesh)),
        )

    def begin_steps(self, data_size: int) -> None:
        trainer, config = self.trainer, self.trainer.config
        self._tally = loader.BrokenTally(limit=config.data.max_broken, data_size=data_size)
        peak = peak_flops(jax.devices()[0].device_kind)
        self._meter = Meter(
            config.batch_size,
            peak_flops=peak and peak * trainer.mesh.size,
        )
        self._skipped_in_a_row, self._stopping, self._note = 0, False, ""
        self._broken = self.rows[-1].get("broken_examples", 0) if self.rows else 0
        self._saved_at, self._is_save_due = time.monotonic(), False

    def next_checkpoint(self, step: int) -> int:
        """The first step from `step` on that is saved, whatever the time."""
        config = self.trainer.config
        periods = filter(None, [config.checkpoint_every, self.scoreboard.has_scores and config.eval.every])
        # A run that is made longer goes on from there.
        before_cooldown = [own for own in [self.trainer.schedule.last_before_cooldown] if own and own >= step]
        return min(self.last_step, *before_cooldown, *(step + -step % period for period in periods))

    def needs_state(self, step: int) -> bool:
        """Whether `end_step` has work to do. All results up to `step` must be recorded before it does."""
        return step == self.next_checkpoint(step) or self._is_save_due or self._stopping

    def end_step(self, step: int) -> None:
        """Saves, scores or stops, with the `state` after `step`."""
        if self._stopping and step < self.last_step:
            log.info("Saving step %s before stopping", f"{step:,}")
            self._save(step)
            raise self.stop.error()
        scoring = self.scoreboard.is_due(step, self.trainer.steps)
        # Weights that have just given a NaN must not push out the last good checkpoints.
        if not self._skipped_in_a_row or step == self.last_step:
            self._save(step)
            if scoring:
                with self._meter.paused():
                    self._score_last_row()
        elif scoring:
            self._call_back()

    def wait_for_checkpoint(self) -> None:
        self._writer.wait()

    @property
    def has_gone_unsaved(self) -> bool:
        minutes = self.trainer.config.checkpoint_minutes
        return bool(minutes and time.monotonic() - self._saved_at > 60 * minutes)

    def _take_steps(self, compiling: list[concurrent.futures.Future[Any]]) -> None:
        trainer, config = self.trainer, self.trainer.config
        maker = self.examples(self.snapshot())
        self.begin_steps(maker.data.size)
        unread: list[tuple[int, concurrent.futures.Future[Any]]] = []
        if maker.streams and maker.streams < jax.process_count() and cluster.is_leader():
            log.warning(
                "The data is read in %d streams, so several hosts fetch each. Use more shards or data.lanes.",
                maker.streams,
            )
        # Such a step takes far longer than it takes to get its scratch memory anew.
        has_slow_steps = (
            sharding.platform_of(trainer.mesh) == "cpu" and trees.count(trainer.shapes) >= LARGE_MODEL_PARAMETERS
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
            self.warm_up(self.snapshot())
            for program in compiling:
                program.result()
            for step in range(self._saved + 1, self.last_step + 1):
                profiler.before(step, self.state)
                unread.append((step, collector.submit(_collect, *self._dispatch(step, feeds))))
                # Results are read one step late, so that the device never waits for the host.
                while len(unread) > (0 if self.needs_state(step) or step == 1 else 1):
                    number, collected = unread.pop(0)
                    results, times = collected.result()
                    self.record(number, results, times)
                    show(number, f"loss {results['loss']:.4f}  {self._note}")
                if self.needs_state(step):
                    self.end_step(step)
                if step == self._saved or has_slow_steps:
                    release_freed_memory()
                if self.has_stopped_early:
                    break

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
            report = np.zeros((jax.local_device_count(), len(REPORTED)), np.int32)
            report[0] = self.stop.signal is not None, broken, self.has_gone_unsaved
            return cluster.from_host_rows(report, sharding.row_sharding(self.trainer.mesh))

        self.state, results = self.trainer.take_step(self.state, self.fixed, list(map(arrays, feeds)), reports, step)
        return results, arrived - waited, arrived

    def record_many(self, results: dict[str, np.ndarray], times: np.ndarray) -> None:
        """Takes the results of the next steps, up to a checkpoint. `times` has their start, and then each one's end."""
        first, applied = self.step + 1, results["applied"]
        steps = np.arange(first, first + len(applied))
        matters = (steps % self.trainer.config.log_every == 0) | (steps == 1) | (steps == steps[-1]) | ~applied
        matters |= np.append(self._skipped_in_a_row > 0, ~applied[:-1])
        self._is_save_due |= self.has_gone_unsaved
        for index in np.flatnonzero(matters).tolist():
            moments = {"asked": times[0], "arrived": times[0], "finished": times[index + 1]}
            self.record(first + index, {name: own[index].item() for name, own in results.items()}, moments)

    def record(self, step: int, results: Row, times: dict[str, float]) -> None:
        """Takes a step's results. Steps may be left out if they were applied and are not due in the log."""
        config, steps = self.trainer.config, self.trainer.steps
        taken, self.step = step - self.step, step
        applied, broken = results.pop("applied"), results.pop("broken")
        self._stopping |= bool(results.pop("stop"))
        self._is_save_due |= bool(results.pop("save"))
        self._broken += broken
        self._tally.count(taken * config.batch_size, broken)
        self._meter.count_step(**times, steps=taken)
        if step in (1, steps) or step % config.log_every == 0 or self.scoreboard.is_due(step, steps) or not applied:
            speed = self._meter.read(self.trainer.phase_of(step).workload.flops_per_example)
            counts = {"examples_seen": step * config.batch_size, "broken_examples": self._broken}
            self._metrics.add({"step": step, "loss": results["loss"]} | results | counts | speed)
            if not self.scoreboard.is_due(step, steps):
                self._call_back()
            self._note = f"{speed['examples_per_second']:,.0f} pairs/s"
        self._stopping |= bool(self.stop.signal and jax.process_count() == 1)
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
