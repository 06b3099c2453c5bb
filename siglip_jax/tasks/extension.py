"""Makes a run longer. It goes on from before its cooldown, and ends as one that was that long from the start."""

import dataclasses
import logging

from siglip_jax.config.length import is_longer
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.training.schedule import Schedule

log = logging.getLogger(__name__)


def as_continuation(config: TrainConfig, run: RunFolder) -> TrainConfig:
    """With the `planned_steps` that keep the run's warm-up and stages where they were."""
    if not (run.is_run and run.has_progress) or config.optimizer.schedule == "cosine":
        return config
    stored = run.config
    planned = stored.planned_steps or (run.last_step if is_longer(config, stored) else None)
    return dataclasses.replace(config, planned_steps=planned or config.planned_steps)


def leave_cooldown(run: RunFolder, steps: int) -> None:
    """For a run that is about to have this many `steps`."""
    if not (run.last_step and steps > run.last_step and (saved := run.steps)):
        return
    stored = run.config
    shared = Schedule.of(stored.optimizer, run.last_step, stored.batch_size, stored.planned_steps).last_before_cooldown
    if not (usable := [step for step in saved if step <= (shared or 0)]):
        raise UserError(
            f"{run.path} has no checkpoint from before its cooldown, so it cannot be made longer. "
            f"Start another run with --config.init_from={run.path}."
        )
    if usable != saved:
        folder = run.go_back(usable[-1])
        log.info("Going back to step %s, before the cooldown. The shorter run is now %s", f"{usable[-1]:,}", folder)
