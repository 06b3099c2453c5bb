"""The learning rate as a curve over examples seen, so that it is the same at every batch size."""

import dataclasses
import math

from siglip_jax.config.schema import OptimizerConfig
from siglip_jax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    peak: float
    # Both are fractions of the run.
    warmup: float
    cooldown: float = 0.0
    kind: str = "cosine"

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int, batch_size: int, planned_steps: int | None = None) -> "Schedule":
        """In a run that has grown beyond `planned_steps`, the warm-up keeps the length that it had."""
        total, planned = steps * batch_size, planned_steps or steps
        warmup = _fraction("warmup", config.warmup, planned * batch_size) * (planned / steps)
        cooldown = _fraction("cooldown", config.cooldown, total) if config.schedule in ("wsd", "rsqrt") else 0.0
        if warmup + cooldown > 1:
            raise UserError("optimizer.warmup and optimizer.cooldown together are longer than the run. Lower either.")
        if config.schedule == "rsqrt" and not warmup:
            raise UserError("optimizer.schedule=rsqrt falls from the end of the warm-up, so it needs optimizer.warmup.")
        return cls(steps=steps, peak=config.learning_rate, warmup=warmup, cooldown=cooldown, kind=config.schedule)

    @property
    def last_before_cooldown(self) -> int | None:
        """The last step whose rate would be the same in any longer run. A cosine has none."""
        return None if self.kind == "cosine" else math.floor(self.steps * (1 - self.cooldown) + 0.5)

    def __call__(self, step: int) -> float:
        """`step` counts from 1. The curve is read at the middle of its examples, so no step has a rate of zero."""
        seen = (step - 0.5) / self.steps
        if seen < self.warmup:
            return self.peak * seen / self.warmup
        if self.kind == "cosine":
            return self.peak * (1 + math.cos(math.pi * (seen - self.warmup) / (1 - self.warmup))) / 2
        rate = self.peak * (math.sqrt(self.warmup / seen) if self.kind == "rsqrt" else 1)
        return rate * (1 - seen) / self.cooldown if 1 - seen < self.cooldown else rate


def _fraction(field: str, value: float, total_examples: int) -> float:
    if value >= total_examples and value >= 1:
        raise UserError(
            f"optimizer.{field}={value:,.0f} examples is no less than the run's {total_examples:,}. "
            f"Lower it, or give a fraction such as --config.optimizer.{field}=0.1."
        )
    return value if value < 1 else value / total_examples
