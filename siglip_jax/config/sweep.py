"""The config's `sweep` section. docs/ablations.md explains it."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig:
    # Shaped like the config itself, with a list of values at each field that varies.
    axes: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The evaluation set on which each cell's learning rate is chosen: a name in eval.sets, or "holdout".
    validation: str | None = None
    paper_table: Literal["siglip", "siglit"] | None = None
    topology: str | None = None
