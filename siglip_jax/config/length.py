"""A run's length in steps, and where its stages end."""

import dataclasses

from siglip_jax.config.schema import Stage, TrainConfig
from siglip_jax.errors import UserError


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


def is_longer(config: TrainConfig, than: TrainConfig) -> bool:
    if config.total_examples or than.total_examples:
        return 0 < (than.total_examples or 0) < (config.total_examples or 0)
    return (than.epochs or 0) < (config.epochs or 0)


def full_size(config: TrainConfig) -> Stage:
    return Stage(until=1, drop_patches=config.drop_patches)


def stages_of(config: TrainConfig, steps: int) -> dict[int, Stage]:
    """Every part of the run by its last step, in order. The full size takes what `config.stages` leave."""
    found, reached = dict[int, Stage](), 0.0
    for number, stage in enumerate(config.stages):
        end = stage.until * (config.planned_steps or steps) if stage.until <= 1 else stage.until / config.batch_size
        if not reached < end < steps + 1:
            problem = "after the run does" if end > reached else "no later than the one before it"
            raise UserError(f"stages[{number}] has until={stage.until:g}, so it would end {problem}.")
        dropped, reached = config.drop_patches if stage.drop_patches is None else stage.drop_patches, end
        found.setdefault(min(round(end), steps), dataclasses.replace(stage, drop_patches=dropped))
    found.setdefault(steps, full_size(config))
    return {last: stage for last, stage in found.items() if last}
