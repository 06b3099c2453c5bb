"""A run's length in steps."""

from siglip_jax.config.schema import TrainConfig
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
