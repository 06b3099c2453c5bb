"""Checks everything, prepares the run's folder, and hands over to the loop."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath
from PIL import Image

from siglip_jax import cluster, files, sharding, trees
from siglip_jax.capacity.costs import memory
from siglip_jax.capacity.layout import check_layout
from siglip_jax.config.length import count_steps
from siglip_jax.config.loading import flatten
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.location import absolute_data
from siglip_jax.data.records import Selection, Source
from siglip_jax.data.sources import announce
from siglip_jax.data.sources.shard_index import Scan, scanning
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.evaluation.scorers import Retrieval, ZeroShot
from siglip_jax.evaluation.suite import Scores, Suite, evaluation_sets
from siglip_jax.inference.dual_encoder import DualEncoderModel
from siglip_jax.storage import saved_model
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks import agreement, trade_off
from siglip_jax.tasks.base import Task
from siglip_jax.tasks.extension import leave_cooldown
from siglip_jax.tasks.registry import hooks_of, make_task
from siglip_jax.training import trackers
from siglip_jax.training.hooks import Context
from siglip_jax.training.loop import Loop
from siglip_jax.training.scoring import Scoreboard
from siglip_jax.training.signals import StopRequest
from siglip_jax.training.sizing import Hardware
from siglip_jax.training.step import Trainer

# Up to this many parameters, a call to the device costs more than its arithmetic.
SMALL_MODEL = 4_000_000
_ROWS_OF_A_SMALL_MODEL = 1024
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    workdir: str
    steps: int
    loss: float | None
    scores: Scores
    # The scores before the first step, with eval.at_start.
    before: Scores | None
    # The estimate for one device.
    memory_bytes: int
    # For eval.merge_weights: the scores at each "weight".
    merging: Sequence[Scores] = ()


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a run reads. Runs with the same data and model can share them."""

    data: TrainingSet
    sets: dict[str, Source]
    # One that was trained on this data already.
    tokenizer: Any = None
    are_checked: bool = False


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run that has its folder."""

    task: Task
    suite: Suite
    loop: Loop

    def outcome(self) -> Outcome:
        """A run that has left off before its end is scored on `sweep.validation` alone, and that is not logged."""
        loop, trainer = self.loop, self.loop.trainer
        step = loop.scoreboard.best_step() if loop.has_stopped_early else loop.step
        last = next((row for row in reversed(loop.rows) if row["step"] <= step), {})
        if not loop.has_ended:
            name = trainer.config.sweep.validation
            scores = Suite({name: self.suite.scorers[name]} if name else {})(_model(self.task, loop.snapshot()))
        else:
            scores = {
                key: value
                for key, value in last.items()
                if key in self.suite.metrics or key.rpartition("/")[2].startswith(("num_", "eval_"))
            }
        needed = memory(trainer.workload, trainer.execution).total
        return Outcome(str(loop.run.path), loop.step, last.get("loss"), scores, loop.run.read("before.json"), needed)


def run_to_end(config: TrainConfig, run: RunFolder, until: int | None = None) -> Outcome:
    """The code that `config` names has been loaded. With `until`, it saves that step and leaves off."""
    config = with_absolute_paths(config)
    if any(flatten(config.sweep.axes)):
        raise UserError("This config is a sweep. Run it with `siglip sweep`.")
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("This machine is one of several hosts. Add --cluster tpu, and run the command on all of them.")
    agreement.check_config_and_code(config)
    check_layout(config, jax.device_count())
    trackers.check_installed(config)
    hardware = local_hardware()
    with StopRequest() as stop, contextlib.ExitStack() as held:
        run.check_is_for(config)
        inputs = open_inputs(config, files.lasting_cache("index", run.path), legacy=run.has_legacy_data)
        with cluster.leader_first("prepare the run"):
            prepared = prepare(config, run, inputs, held, hardware, stop)
            task, suite, loop = prepared.task, prepared.suite, prepared.loop
            if cluster.is_leader():
                _announce(loop.trainer, inputs.data, suite)
                loop.callbacks = [*held.enter_context(trackers.tracking(config, run)), *loop.callbacks]
        if jax.process_count() > 1:
            cluster.check_hosts_agree(hooks=files.digest(loop.trainer.signature))
        loop.until = until
        with _explaining_lack_of_memory(loop.trainer):
            loop.train()
            outcome = prepared.outcome()
            if loop.has_ended:
                task.show_results(_model(task, loop.snapshot()), suite, run.path)
            if loop.has_ended and config.eval.merge_weights:
                first = functools.partial(task.initial_params, loop.trainer.mesh)
                outcome = dataclasses.replace(outcome, merging=trade_off.trade_off(loop, suite, first, outcome.scores))
        stop.raise_if_asked()  # Even after the last step: a sweep must not go on to its next run.
    if loop.has_ended and cluster.is_leader():
        from siglip_jax.training.figures import draw_curves  # Matplotlib is slow to import.

        draw_curves(loop.rows, outcome.before, suite.metrics, run.path / "loss.png")
    return outcome


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that the stored config means the same from any working folder."""
    data: dict[str, Any] = {
        role: absolute_data(where) for role in ("train", "eval") if (where := getattr(config.data, role))
    }
    data |= {"scores": str(files.absolute(config.data.scores))} if config.data.scores else {}
    data |= {"train": None} if config.data.rows else {}
    sets = {name: absolute_data(where) for name, where in config.eval.sets.items() if where}
    stored = config.distill.embeddings
    return dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, **data),
        eval=dataclasses.replace(config.eval, sets=sets),
        distill=dataclasses.replace(config.distill, embeddings=stored and absolute_data(stored)),
    )


def local_hardware() -> Hardware:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    # Simulated devices share the machine's memory, with the data and with everything else.
    limit = limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * jax.local_device_count())
    # Hosts must make the same choices.
    return Hardware(
        sharding.make_mesh, cluster.leaders_value(limit // 2**20) * 2**20, sharding.count_slices(jax.devices())
    )


def open_inputs(config: TrainConfig, index_folder: epath.Path, *, legacy: bool = False) -> Inputs:
    """On all hosts at once, so that they share any scan."""
    with scanning(Scan.TOGETHER):
        data = TrainingSet(config.data, index_folder=index_folder, legacy=legacy)
        sets = evaluation_sets(config, data, index_folder)
    agreement.check_data([*data.sources, *sets.values()])
    return Inputs(data, sets)


def prepare(
    config: TrainConfig,
    run: RunFolder,
    inputs: Inputs,
    held: contextlib.ExitStack,
    hardware: Hardware,
    stop: StopRequest,
) -> Prepared:
    """Nothing is written until every check has passed. Other hosts find the leader's files, and read them."""
    leads, data, checks = cluster.is_leader(), inputs.data, not inputs.are_checked
    if leads:
        run.check_is_for(config, data)
    steps = count_steps(config, data.size)
    resumes = bool(run.steps) or not leads
    task = make_task(config, data, run if resumes else None)
    if inputs.tokenizer and not resumes:
        task.tokenizer = inputs.tokenizer
    if checks:
        task.check(data)
    suite = task.suite(inputs.sets, data)
    if leads and checks:
        suite.check()
    trainer = Trainer(config, task, hooks_of(config, run if resumes else None), steps, hardware)
    trade_off.check(config, suite)
    scoreboard = Scoreboard(config.eval, suite, run)
    if clash := {term.name for term in trainer.loss.terms} & set(suite.metrics):
        raise UserError(f"The name {min(clash)} is taken by a score. Give the term another.")
    if leads:
        if checks and not resumes:
            data.check_sample()
        signature = trainer.signature
        held.enter_context(run.locked())
        run.check_is_for(config, data, signature)  # Another process may have got in first.
        leave_cooldown(run, steps)
        run.write_config(config, data, signature, steps)
        if not resumes:
            run.clear_start()
            task.write_model(run, data)
            for name, helper in trainer.hooks.helpers.items():
                saved_model.save(helper, run.helpers / name)
    loop = Loop(
        *(run, trainer, scoreboard, stop),
        start=lambda: trainer.start(task.initial_params(trainer.mesh)),
        examples=lambda context: task.examples(data, context, stop.raise_if_asked),
        evaluate=lambda context: suite(_model(task, context, stop.raise_if_asked)),
        warm_up=lambda context: warm_up(task, suite, context),
        callbacks=trainer.hooks.callbacks,
    )
    return Prepared(task, suite, loop)


def _model(task: Task, context: Context, between_batches: Callable[[], None] = lambda: None) -> Any:
    model = task.model(context, between_batches)
    is_small = isinstance(model, DualEncoderModel) and trees.count(model.params) <= SMALL_MODEL
    if is_small and sharding.platform_of(model.mesh) != "cpu":
        model.batch_size = _ROWS_OF_A_SMALL_MODEL // model.mesh.size or 1
    return model


def warm_up(task: Task, suite: Suite, context: Context) -> None:
    """Imports Matplotlib and compiles the towers for evaluation, which the end of the run would otherwise wait for."""
    importlib.import_module("siglip_jax.training.figures")
    if any(isinstance(scorer, Retrieval | ZeroShot) for scorer in suite.scorers.values()):
        model = _model(task, context)
        model.encode_texts([""] * model.rows_in_a_pass("text"))
        if not all(source.embedding_dim for source in suite.sources):
            model.encode_images([Image.new("RGB", (1, 1))] * model.rows_in_a_pass("image"))


def _announce(trainer: Trainer, data: TrainingSet, suite: Suite) -> None:
    for source in (*data.sources, *(own for own in suite.sources if not isinstance(own, Selection))):
        announce(source)
    workload, execution, steps, batch = trainer.workload, trainer.execution, trainer.steps, trainer.config.batch_size
    log.info(
        "%s",
        f"{workload.parameters:,} parameters ({workload.trained_parameters:,} trained) on {data.size:,} images: "
        f"{steps:,} steps of {batch:,}, {steps * batch:,} examples in all\n"
        f"{trainer.mesh.size} x {jax.devices()[0].device_kind}, {trainer.compute.dtype}, "
        f"mesh.data={trainer.mesh.shape['data']}, mesh.fsdp={execution.fsdp}, "
        f"microbatch_size={execution.microbatch_size}, compute.remat={execution.remat}"
        + ", compute.feed=microbatch"
        * execution.host_fed,
    )


@contextlib.contextmanager
def _explaining_lack_of_memory(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if not isinstance(error, MemoryError) and not any(
            sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise
        execution = trainer.execution
        mends = [f"--config.microbatch_size={size}" for size in sharding.divisors(execution.microbatch_size)[-2:-1]]
        mends += ["--config.compute.feed=microbatch"] * (not execution.host_fed)
        mends += ["--config.compute.remat=full"] * (execution.remat != "full")
        raise UserError(
            f"Out of memory at microbatch_size={execution.microbatch_size} and mesh.fsdp={execution.fsdp}. "
            f"Try {' or '.join([*mends, 'a larger mesh.fsdp'])}; the result stays the same. {str(error)[:200]}"
        ) from error
