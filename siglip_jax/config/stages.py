"""The form that each step's batch takes. A run compiles one program for each form."""

import collections
import dataclasses
import hashlib

from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """A size that is unset is the model's own."""

    resolution: int | None = None
    text_length: int | None = None
    drop_patches: float = 0.0
    max_patches: int | None = None
    # Whether the terms that start late have started.
    is_late: bool = False


def full_size(config: TrainConfig) -> Form:
    return Form(drop_patches=config.drop_patches)


class Stages:
    def __init__(self, config: TrainConfig, steps: int, late_from: float | None = None) -> None:
        """`late_from` is a fraction of the run below 1, and from 1 up a number of examples."""
        self._seed, self._batch_size, self._budgets = config.seed, config.batch_size, config.patch_budgets
        spans, early = _spans(config, steps), steps
        if late_from is not None:
            unit = (config.planned_steps or steps) if late_from < 1 else 1 / config.batch_size
            early = min(round(late_from * unit), steps)
        # Every part of the run, by its last step.
        self._spans = {
            last: dataclasses.replace(spans[min(end for end in spans if end >= last)], is_late=last > early)
            for last in sorted({*spans, early} - {0})
        }

    def _choices(self, form: Form) -> list[Form]:
        budgets = () if form.max_patches else self._budgets
        return [dataclasses.replace(form, max_patches=budget) for budget in budgets] or [form]

    @property
    def steps(self) -> dict[Form, float]:
        """How many steps each form has, on average where it is drawn."""
        counts, first = collections.defaultdict[Form, float](float), 0
        for last, form in self._spans.items():
            for choice in (choices := self._choices(form)):
                counts[choice] += (last - first) / len(choices)
            first = last
        return dict(counts)

    def at(self, position: int) -> Form:
        """That of the batch in which this position of the stream lies."""
        step = position // self._batch_size + 1
        choices = self._choices(self._spans[next((last for last in self._spans if step <= last), max(self._spans))])
        draw = hashlib.sha256(f"budget {self._seed} {(step - 1) * self._batch_size}".encode()).digest()
        return choices[int.from_bytes(draw) % len(choices)]


def _spans(config: TrainConfig, steps: int) -> dict[int, Form]:
    """By the last step of each. The full size takes what `config.stages` leave."""
    found, reached = dict[int, Form](), 0.0
    for number, stage in enumerate(config.stages):
        end = stage.until * (config.planned_steps or steps) if stage.until <= 1 else stage.until / config.batch_size
        if not reached < end < steps + 1:
            problem = "after the run does" if end > reached else "no later than the one before it"
            raise UserError(f"stages[{number}] has until={stage.until:g}, so it would end {problem}.")
        sizes = {name: size for name, size in dataclasses.asdict(stage).items() if size is not None and name != "until"}
        found.setdefault(min(round(end), steps), dataclasses.replace(full_size(config), **sizes))
        reached = end
    found.setdefault(steps, full_size(config))
    return {last: form for last, form in found.items() if last}
