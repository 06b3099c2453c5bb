"""The config's `sweep` section. docs/ablations.md explains it."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig:
    # Shaped like the config itself, with a list of values at each field that varies.
    axes: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The evaluation set on which each cell's learning rate is chosen: a name in eval.sets, or "holdout".
    validation: str | None = None
    # Only this many seeds try every rate. The others run at the chosen one.
    tuning_seeds: Annotated[int, Field(gt=0)] | None = None
    # How many further rates a cell may try, while its best one is its highest or its lowest.
    extend_rates: Annotated[int, Field(ge=0)] = 0
    # After this share of a run, a rate is dropped if it scores less than `drop_below` times the best one.
    drop_after: Annotated[float, Field(gt=0, lt=1)] | None = None
    drop_below: Annotated[float, Field(ge=0, le=1)] = 0.25
    # How many small runs one program trains at a time. Unset, it suits the device. With 0, each is trained alone.
    slots: Annotated[int, Field(ge=0)] | None = None
    paper_table: Literal["siglip", "siglit"] | None = None
    topology: str | None = None

    @property
    def searches(self) -> bool:
        """Whether results decide which runs are made."""
        return bool(self.tuning_seeds or self.extend_rates or self.drop_after)
