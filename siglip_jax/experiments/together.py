"""Sorts a sweep's small runs into cohorts that one program can train, and trains the cohorts side by side."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from siglip_jax.config.loading import code_in, flatten, is_within
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.streams import Incomplete
from siglip_jax.errors import TransportError, UserError
from siglip_jax.experiments.cohort import Cohort, Shared, Unsuited, count_cores
from siglip_jax.experiments.ledger import Ledger
from siglip_jax.experiments.search import Cell
from siglip_jax.training.signals import StopRequest

# What a slot's run has to itself.
_OWN = (
    *("seed", "total_examples", "loss.initial_scale", "loss.initial_bias"),
    *("optimizer.learning_rate", "optimizer.warmup", "optimizer.cooldown", "optimizer.schedule"),
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "eval.every", "eval.at_start"),
)
# What changes the step, but not the examples.
_OF_THE_STEP = ("batch_size", "loss", "optimizer", "freeze", "compute")
# A run that sets any other field is trained alone.
_UNDERSTOOD = (
    *(*_OWN, *_OF_THE_STEP),
    *("task", "epochs", "init_from", "init_towers", "tokenizer", "model", "data", "eval", "sweep"),
)
_DEFAULTS = dict(flatten(dataclasses.asdict(TrainConfig())))
# Up to this batch size, runs with different losses share a program, which computes both.
_CHEAP_LOSS = 512
_MAX_EXAMPLES = 2**24
_COHORTS_ON_A_CHIP = 8
log = logging.getLogger(__name__)


def _is_plain(config: TrainConfig) -> bool:
    fields = flatten(dataclasses.asdict(config))
    return (
        config.sweep.slots != 0
        and config.task in ("image_text", "simclr")  # A slot's loss has no terms over examples.
        and (config.total_examples or 0) <= _MAX_EXAMPLES
        and not code_in(config)
        and all(is_within(field, _UNDERSTOOD) for field, value in fields if value != _DEFAULTS.get(field))
    )


def _grouped(cells: Iterable[Cell], key: Callable[[TrainConfig], Any]) -> list[list[Cell]]:
    groups = collections.defaultdict(list)
    for cell in cells:
        groups[repr(key(cell.first.config))].append(cell)
    return list(groups.values())


def _apart_from(config: TrainConfig, *ignored: str) -> list[Any]:
    return [item for item in flatten(dataclasses.asdict(config)) if not is_within(item[0], ignored)]


def _program_key(config: TrainConfig) -> Any:
    loss = config.loss
    is_apart = config.batch_size > _CHEAP_LOSS or loss.initial_bias is None
    return _apart_from(config, *_OWN, "loss.name"), is_apart and loss.name, loss.initial_bias is None


def train_together(cells: Sequence[Cell], ledger: Ledger, on_result: Callable[[], None]) -> list[Cell]:
    """Returns the cells that are left for one run at a time, in their order."""
    if jax.process_count() > 1:
        return list(cells)
    plain = [cell for cell in cells if cell.plan(ledger.result).jobs and _is_plain(cell.first.config)]
    trained: set[Cell] = set()
    for family in _grouped(plain, lambda config: _apart_from(config, *_OWN, *_OF_THE_STEP)):
        with StopRequest() as stop, contextlib.ExitStack() as held:
            try:
                shared = held.enter_context(contextlib.closing(Shared(family, ledger, stop, on_result)))
            except Exception as error:
                _explain(error)
                continue
            cohorts = []
            for number, group in enumerate(_grouped(family, _program_key)):
                try:
                    cohorts.append(Cohort(group, shared, _devices()[number % len(_devices())]))
                except Exception as error:
                    _explain(error)
            if cohorts:
                shared.streams.start()
                _train(cohorts, stop)
            trained.update(cell for cohort in cohorts if cohort.is_complete for cell in cohort.cells)
    return [cell for cell in cells if cell not in trained]


def _devices() -> Sequence[Any]:
    """Simulated devices are all the same cores."""
    return jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]


def _train(cohorts: list[Cohort], stop: StopRequest) -> None:
    """On an accelerator, one cohort's compiling and files overlap with the others' steps."""
    on_cpu, cores = jax.default_backend() == "cpu", count_cores()
    cohorts = sorted(cohorts, key=lambda cohort: -cohort.steps)

    def attempt(work: Callable[[], None]) -> None:
        try:
            work()
        except TransportError as error:
            stop.fail(error)
        except Exception as error:
            _explain(error)

    stop.defer()
    with concurrent.futures.ThreadPoolExecutor(cores if on_cpu else _COHORTS_ON_A_CHIP * len(_devices())) as pool:
        # A small step keeps only one core busy, so the cores that have no cohort left join the others'.
        working = [pool.submit(attempt, cohort.train) for cohort in cohorts * (cores if on_cpu else 1)]
        attempt(cohorts[0].warm_up)
        for future in working:
            future.result()
    stop.raise_if_asked()


def _explain(error: Exception) -> None:
    """A mistake in a config comes up again when its run is trained alone, and is recorded then."""
    if isinstance(error, TransportError):
        raise error
    is_expected = isinstance(error, Unsuited | Incomplete | UserError)
    log.info("Some runs will be trained one at a time: %s", error if is_expected else repr(error))
