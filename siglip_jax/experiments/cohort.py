"""Small runs that take their steps in the slots of one program. All else is done by each run's own loop."""

import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from siglip_jax import files, sharding, trees
from siglip_jax.capacity.costs import memory
from siglip_jax.capacity.layout import check_layout
from siglip_jax.config.length import count_steps
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.records import Selection, ShardedSource, Source
from siglip_jax.data.streams import Streams
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import Diverged, Stopped, UserError
from siglip_jax.experiments.ledger import Ledger
from siglip_jax.experiments.search import Agenda, Cell, Job
from siglip_jax.tasks.base import Task
from siglip_jax.tasks.registry import hooks_of, make_task
from siglip_jax.tasks.run import (
    SMALL_MODEL,
    Inputs,
    Prepared,
    local_hardware,
    open_inputs,
    prepare,
    warm_up,
    with_absolute_paths,
)
from siglip_jax.training.signals import StopRequest
from siglip_jax.training.slots import Chunk, Slots
from siglip_jax.training.step import Fixed, Trainer, TrainState

_MAX_STREAM_BYTES, _MAX_SET_BYTES = 2**31, 2**28
# A program with this many rows in a step keeps an accelerator busy.
_MAX_ROWS, _MAX_SLOTS = 16_384, 64
_MAX_EXAMPLES_IN_A_CALL = 2048
log = logging.getLogger(__name__)


class Unsuited(Exception):
    """Says why some runs cannot be trained together."""


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Remembering(Tokenizer):
    """Every epoch and every evaluation has the same captions."""

    @functools.cached_property
    def _known(self) -> dict[str, bytes]:
        return {}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        new = list({text for text in texts if text not in self._known})
        self._known.update(zip(new, map(np.ndarray.tobytes, super().__call__(new)), strict=True))
        return np.frombuffer(bytearray().join(map(self._known.__getitem__, texts)), np.int32).reshape(-1, self.length)


def _in_memory(source: Source) -> Source:
    is_small = isinstance(source, ShardedSource) and source.total_bytes <= _MAX_SET_BYTES
    return Selection(source, list(source)) if is_small else source


class Shared:
    """What is made once for all runs with the same data and model."""

    def __init__(self, cells: Sequence[Cell], ledger: Ledger, stop: StopRequest, on_result: Callable[[], None]) -> None:
        self.ledger, self.stop, self.on_result = ledger, stop, on_result
        # Held for all work on folders: it is Python's anyway, and Orbax takes one save at a time.
        self.lock = threading.RLock()
        config = with_absolute_paths(cells[0].first.config)
        self.inputs = open_inputs(config, ledger.index_folder)
        task = make_task(config, data := self.inputs.data)
        if trees.count(task.shapes()) > SMALL_MODEL:
            raise Unsuited(f"the model has more than {SMALL_MODEL:,} parameters")
        task.check(data)
        task.suite(self.inputs.sets, data).check()
        data.check_sample()
        tokenizer = task.readers(data)[0]
        task.tokenizer = tokenizer and _Remembering(
            tokenizer.definition, length=tokenizer.length, pad_id=tokenizer.pad_id
        )
        sets = {name: _in_memory(source) for name, source in self.inputs.sets.items()}
        self.inputs = Inputs(data, sets, task.tokenizer, are_checked=True)
        lengths: dict[int, int] = {}
        for point in (point for cell in cells for point in cell.plan(ledger.result).points):
            if ledger.result(point)["status"] != "done" or point.config.sweep.searches:
                lengths[point.config.seed] = max(lengths.get(point.config.seed, 0), point.config.total_examples or 0)
        no_context: Any = None  # A dual encoder's examples do not depend on its weights.
        maker, shared = task.examples(data, no_context, lambda: None), None
        if ledger.streams:
            vocabulary = tokenizer and tokenizer.definition.to_str()
            decisive = repr((config.task, config.data, task.description)), data.fingerprint, data.checksums, vocabulary
            shared = ledger.streams / files.digest(*decisive, list(task.example()))
        self.streams = Streams(maker, task.example(), lengths, shared)
        if self.streams.bytes > _MAX_STREAM_BYTES:
            raise Unsuited("their examples would take too much memory")
        self._tables: dict[Any, tuple[int, Any]] = {}

    def tables(self, placement: Any) -> Any:
        """On the device. They are sent again only if a later stream has added rows."""
        rows = self.streams.rows_in_tables
        if placement not in self._tables or self._tables[placement][0] != rows:
            self._tables[placement] = rows, jax.device_put(self.streams.tables, placement)
        return self._tables[placement][1]

    def close(self) -> None:
        self.streams.close()


@dataclasses.dataclass
class _Member:
    """A run in a slot."""

    job: Job
    prepared: Prepared
    held: contextlib.ExitStack
    kind: int


class Cohort:
    def __init__(self, cells: Sequence[Cell], shared: Shared, device: Any) -> None:
        self.cells, self._shared = cells, shared
        self._agenda, self._has_failed = Agenda(cells, shared.ledger.result), False
        make_mesh = functools.partial(sharding.make_mesh, devices=[device])
        self._hardware = dataclasses.replace(local_hardware(), make_mesh=make_mesh, slices=1)
        self._configs = {cell.first.config.loss.name: cell.first.config for cell in cells}
        trainers = list(map(self._trainer, self._configs.values()))
        lengths = [job.point.steps for job in self._agenda.waiting]
        self.steps = sum(lengths)
        self._slots = Slots(trainers, self._width(trainers[0], lengths), self._length(trainers[0].config.batch_size))
        self._compiling, self._is_compiled = threading.Lock(), False
        self._first_states: dict[int, TrainState] = {}

    @property
    def is_complete(self) -> bool:
        return not (self._has_failed or self._agenda.waiting)

    def _trainer(self, config: TrainConfig) -> Trainer:
        check_layout(config, jax.device_count())  # So that `siglip resume` can carry any run on.
        data = self._shared.inputs.data
        task, steps = make_task(config, data), count_steps(config, data.size)
        trainer = Trainer(config, task, hooks_of(config), steps, self._hardware)
        if trainer.passes.microbatches > 1 or trainer.states or len(trainer.loss.terms) > 1:
            raise Unsuited("their step has microbatches, states or several terms")
        return trainer

    def _width(self, trainer: Trainer, lengths: list[int]) -> int:
        """Enough slots for all runs to end with the longest."""
        if slots := trainer.config.sweep.slots:
            return min(slots, len(lengths))
        if sharding.platform_of(trainer.mesh) == "cpu":
            # Two take a tenth less time each, but an empty slot costs as much as a full one.
            return 2 if len(lengths) >= 4 * count_cores() and not trainer.config.sweep.searches else 1
        fitting = self._hardware.device_memory // 8 // memory(trainer.workload, trainer.execution).total
        needed = -(-sum(lengths) // max(lengths))
        return max(min(needed, fitting, _MAX_ROWS // trainer.config.batch_size, _MAX_SLOTS), 1)

    def _length(self, batch_size: int) -> int:
        """The steps in one call. A call costs about two more, and a run that ends in its middle wastes the rest."""
        stretches = {
            min(job.steps, job.point.config.checkpoint_every, job.point.config.eval.every or job.steps)
            for job in self._agenda.waiting
        }
        lengths = range(1, max(_MAX_EXAMPLES_IN_A_CALL // batch_size, 1) + 1)
        return min(lengths, key=lambda length: sum(-(-own // length) * (length + 2) for own in stretches))

    def warm_up(self) -> None:
        """For another thread to call while the step is being compiled."""
        inputs, trainer = self._shared.inputs, self._slots.trainers[0]
        with self._shared.lock:
            task = make_task(trainer.config, inputs.data)
            task.tokenizer = inputs.tokenizer
            context = trainer.snapshot(*self._start(task, trainer, 0), 0)
            warm_up(task, task.suite(inputs.sets, inputs.data), context)

    def train(self) -> None:
        """Until no job is waiting. Several threads may call it, and each has slots of its own."""
        shared, slots = self._shared, self._slots
        if not self._agenda.waiting or self._has_failed or shared.stop.signal:
            return
        members: dict[int, _Member] = {}
        try:
            with self._compiling:
                if not self._is_compiled:
                    started = time.monotonic()
                    slots.compile(shared.streams.tables)
                    log.info(
                        "Batch size %s: compiled %d steps of %d runs at a time, in %.0f s",
                        *(f"{self.cells[0].first.config.batch_size:,}", slots.length, slots.width),
                        time.monotonic() - started,
                    )
                    self._is_compiled = True
            held = slots.empty()
            while True:
                for slot in range(slots.width):
                    if slot not in members and (member := self._admit()):
                        members[slot], loop = member, member.prepared.loop
                        held = slots.put(held, slot, (loop.state, loop.fixed))
                if not members:
                    return
                held = self._advance(held, members)
        except BaseException:
            self._has_failed = True
            raise
        finally:
            with shared.lock:
                for member in members.values():
                    member.held.close()

    def _admit(self) -> _Member | None:
        """The next run that has steps to take."""
        shared = self._shared
        while not shared.stop.signal:
            with shared.lock:
                if not (job := self._agenda.take()):
                    break
            shared.streams[job.point.config.seed]  # It is waited for here, where that holds no other thread up.
            with shared.lock, contextlib.ExitStack() as held:
                try:
                    member = self._open(job, held)
                    if member.prepared.loop.step < member.prepared.loop.last_step:
                        return dataclasses.replace(member, held=held.pop_all())
                    self._end(job, member)
                except (UserError, OSError) as error:
                    self._end(job, error)
                except Stopped:  # While it was scored. The runs in the slots are still to be saved.
                    break
        return None

    def _open(self, job: Job, held: contextlib.ExitStack) -> _Member:
        shared, config = self._shared, with_absolute_paths(job.point.config)
        run, kind = shared.ledger.run_of(job.point), list(self._configs).index(config.loss.name)
        if run.has_legacy_data:
            raise Unsuited(f"{run.path.name} reads its data as an earlier format did")
        prepared = prepare(config, run, shared.inputs, held, self._hardware, shared.stop)
        own, common = prepared.task.tokenizer, shared.inputs.tokenizer
        if own is not common and own.definition.get_vocab() != common.definition.get_vocab():
            raise Unsuited(f"{run.path.name} began with another tokenizer")
        loop = prepared.loop
        loop.until, loop.start = job.until, functools.partial(self._start, prepared.task, loop.trainer, kind)
        held.enter_context(loop.opened())
        loop.begin_steps(shared.inputs.data.size)
        return _Member(job, prepared, held, kind)

    def _start(self, task: Task, trainer: Trainer, kind: int) -> tuple[TrainState, Fixed]:
        """The built-in optimisers all start from zeros, so one compiled start serves every run."""
        params = task.initial_params(trainer.mesh)
        if kind not in self._first_states:
            self._first_states[kind] = trainer.start(params)[0]
        trained, frozen = trainer.freezing.split(params)
        return self._first_states[kind]._replace(trained=trained), Fixed(frozen, {})

    def _advance(self, held: Any, members: dict[int, _Member]) -> Any:
        """One call. A run goes as far as its next checkpoint, and leaves `members` if it ends."""
        shared, slots, asked = self._shared, self._slots, time.perf_counter()
        chunk = slots.blank_chunk(list(shared.streams.tables))
        counts = {slot: self._fill(chunk, slot, member) for slot, member in members.items()}
        held, results = slots.advance(held, shared.tables(slots.placement), chunk)
        times = np.linspace(asked, time.perf_counter(), slots.length + 1)
        for slot, member in list(members.items()):
            loop = member.prepared.loop
            try:
                loop.record_many({name: own[: counts[slot]] for name, own in results[slot].items()}, times)
                if not loop.needs_state(loop.step):
                    continue
                loop.state = slots.take(held, slot, member.kind)
                with shared.lock:
                    try:
                        loop.end_step(loop.step)
                    finally:
                        loop.wait_for_checkpoint()
                    if loop.step == loop.last_step:
                        self._end(member.job, member)
                        del members[slot]
            except (Diverged, Stopped) as error:
                with shared.lock:
                    members.pop(slot).held.close()
                    if isinstance(error, Diverged):
                        self._end(member.job, error)
        return held

    def _fill(self, chunk: Chunk, slot: int, member: _Member) -> int:
        """Returns the number of steps."""
        loop = member.prepared.loop
        config, last = loop.trainer.config, min(loop.next_checkpoint(loop.step + 1), loop.step + self._slots.length)
        steps, positions = (
            range(loop.step + 1, last + 1),
            slice(loop.step * config.batch_size, last * config.batch_size),
        )
        for name, rows in self._shared.streams[config.seed].items():
            chunk.rows[name][: len(steps), slot] = rows[positions].reshape(len(steps), -1, *rows.shape[1:])
        chunk.rates[: len(steps), slot] = list(map(loop.trainer.schedule, steps))
        chunk.numbers[: len(steps), slot], chunk.kinds[slot] = steps, member.kind
        return len(steps)

    def _end(self, job: Job, ending: _Member | Exception) -> None:
        shared = self._shared
        if isinstance(ending, Exception):
            shared.ledger.record_failure(job.point, ending)
        else:
            outcome = ending.prepared.outcome()
            ending.held.close()
            shared.ledger.record(job.point, outcome, shared.streams[job.point.config.seed])
        self._agenda.finish(job)
        shared.on_result()
