"""Checks everything, prepares the run's folder, and hands over to the loop."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax

from siglip_jax import cluster, files, sharding
from siglip_jax.capacity.costs import memory
from siglip_jax.capacity.layout import check_layout
from siglip_jax.config.loading import flatten
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.location import absolute_data
from siglip_jax.data.records import Selection, Source
from siglip_jax.data.sources import announce
from siglip_jax.data.sources.shard_index import Scan, scanning
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.evaluation.suite import Scores, Suite, evaluation_sets
from siglip_jax.storage import saved_model
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks import agreement
from siglip_jax.tasks.base import Task
from siglip_jax.tasks.registry import hooks_of, make_task
from siglip_jax.training import trackers
from siglip_jax.training.loop import Loop
from siglip_jax.training.scoring import Scoreboard
from siglip_jax.training.signals import StopRequest
from siglip_jax.training.sizing import Hardware
from siglip_jax.training.step import Trainer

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


def run_to_end(config: TrainConfig, run: RunFolder) -> Outcome:
    """The code that `config` names has been loaded."""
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
        data, sets = _open_data(config, run)
        with cluster.leader_first("prepare the run"):
            task, suite, trainer, scoreboard = _prepare(config, run, data, sets, held, hardware)
            sinks = held.enter_context(trackers.tracking(config, run)) if cluster.is_leader() else []
        if jax.process_count() > 1:
            cluster.check_hosts_agree(hooks=files.digest(trainer.signature))
        loop = Loop(
            *(run, trainer, scoreboard, stop),
            initial_params=task.initial_params,
            examples=lambda context: task.examples(data, context, stop.raise_if_asked),
            evaluate=lambda context: suite(task.model(context, stop.raise_if_asked)),
            callbacks=[*sinks, *trainer.hooks.callbacks],
        )
        with _explaining_lack_of_memory(trainer):
            rows, context = loop.train()
            task.show_results(task.model(context, lambda: None), suite, run.path)
        stop.raise_if_asked()  # Even after the last step: a sweep must not go on to its next run.
    if cluster.is_leader():
        from siglip_jax.training.figures import draw_curves  # Matplotlib is slow to import.

        draw_curves(rows, suite.metrics, run.path / "loss.png")
    last = rows[-1] if rows else {}
    scores = {
        key: value
        for key, value in last.items()
        if key in suite.metrics or key.rpartition("/")[2].startswith(("num_", "eval_"))
    }
    needed = memory(trainer.workload, trainer.execution).total
    return Outcome(str(run.path), trainer.steps, last.get("loss"), scores, run.read("before.json"), needed)


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that the stored config means the same from any working folder."""
    data: dict[str, Any] = {
        role: absolute_data(where) for role in ("train", "eval") if (where := getattr(config.data, role))
    }
    data |= {"train": None} if config.data.rows else {}
    sets = {name: absolute_data(where) for name, where in config.eval.sets.items() if where}
    return dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, **data),
        eval=dataclasses.replace(config.eval, sets=sets),
    )


def count_steps(config: TrainConfig, data_size: int | None) -> int:
    """Whole batches within the budget."""
    if config.total_examples:
        if config.total_examples < config.batch_size:
            raise UserError(
                f"total_examples={config.total_examples} is less than one batch_size={config.batch_size}. Raise it."
            )
        return config.total_examples // config.batch_size
    if not (config.epochs and data_size):
        raise UserError("The run has no length. Set --config.total_examples=N.")
    return max(round(config.epochs * data_size / config.batch_size), 1)


def local_hardware() -> Hardware:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    # Simulated devices share the machine's memory, with the data and with everything else.
    limit = limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * jax.local_device_count())
    # Hosts must make the same choices.
    return Hardware(
        sharding.make_mesh, cluster.leaders_value(limit // 2**20) * 2**20, sharding.count_slices(jax.devices())
    )


def _open_data(config: TrainConfig, run: RunFolder) -> tuple[TrainingSet, dict[str, Source]]:
    """On all hosts at once, so that they share any scan."""
    run.check_is_for(config)
    index_folder = files.lasting_cache("index", run.path)
    with scanning(Scan.TOGETHER):
        data = TrainingSet(config.data, index_folder=index_folder, legacy=run.has_legacy_data)
        sets = evaluation_sets(config, data, index_folder)
    agreement.check_data([*data.sources, *sets.values()])
    return data, sets


def _prepare(
    config: TrainConfig,
    run: RunFolder,
    data: TrainingSet,
    sets: dict[str, Source],
    held: contextlib.ExitStack,
    hardware: Hardware,
) -> tuple[Task, Suite, Trainer, Scoreboard]:
    """Nothing is written until every check has passed. Other hosts find the leader's files, and read them."""
    leads = cluster.is_leader()
    if leads:
        run.check_is_for(config, data)
    steps = count_steps(config, data.size)
    resumes = bool(run.steps) or not leads
    task = make_task(config, data, run if resumes else None)
    task.check(data)
    suite = task.suite(sets, data)
    if leads:
        suite.check()
    trainer = Trainer(config, task, hooks_of(config, run if resumes else None), steps, hardware)
    scoreboard = Scoreboard(config.eval, suite, run)
    if clash := {term.name for term in trainer.loss.terms} & set(suite.metrics):
        raise UserError(f"The name {min(clash)} is taken by a score. Give the term another.")
    if leads:
        if not resumes:
            data.check_sample()
        signature = trainer.signature
        held.enter_context(run.locked())
        run.check_is_for(config, data, signature)  # Another process may have got in first.
        run.write_config(config, data, signature, steps)
        for source in (*data.sources, *(own for own in suite.sources if not isinstance(own, Selection))):
            announce(source)
        if not resumes:
            (run.path / "before.json").unlink(missing_ok=True)  # Of a run that never made a step.
            task.write_model(run, data)
            for name, helper in trainer.hooks.helpers.items():
                saved_model.save(helper, run.helpers / name)
        workload, execution = trainer.workload, trainer.execution
        log.info(
            "%s",
            f"{workload.parameters:,} parameters ({workload.trained_parameters:,} trained) on {data.size:,} images: "
            f"{steps:,} steps of {config.batch_size:,}, {steps * config.batch_size:,} examples in all\n"
            f"{trainer.mesh.size} x {jax.devices()[0].device_kind}, {trainer.compute.dtype}, "
            f"mesh.data={trainer.mesh.shape['data']}, mesh.fsdp={execution.fsdp}, "
            f"microbatch_size={execution.microbatch_size}, compute.remat={execution.remat}"
            + ", compute.feed=microbatch"
            * execution.host_fed,
        )
    return task, suite, trainer, scoreboard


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
