"""The config's `siglip2` section. docs/siglip2.md says which defaults are the paper's."""

import dataclasses
from typing import Annotated

from pydantic import Field

from siglip_jax.config.fields import Amount, Count, Decay, Positive, Share

Area = Annotated[float, Field(gt=0, le=1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Siglip2Config:
    """A term with the weight 0 is not computed, and has no parameters."""

    caption_weight: Amount = 1.0
    # The share of captions that are predicted from mask tokens alone.
    parallel: Share = 0.5
    # Unset: half that of the text tower.
    decoder_depth: Count | None = None
    # Of a phrase's box and of a box's phrase, for the examples that have boxes.
    box_weight: Amount = 1.0
    box_bins: Annotated[int, Field(ge=2)] = 500

    # Where the next two terms start: below 1, a fraction of the run; from 1 up, a number of examples.
    distill_from: Amount = 0.8
    # The paper's 1 and 0.25, times its factor for size B.
    consistency_weight: Amount = 0.25
    masked_weight: Amount = 0.0625
    masked_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    local_views: Count = 8
    # Unset: 3/8 of the image tower's, in whole patches.
    local_resolution: Count | None = None
    # A local view covers from `min_area` to `local_area` of the picture, and the global one from there to all of it.
    min_area: Area = 0.05
    local_area: Area = 0.4
    prototypes: Count = 65_536
    head_width: Count = 2048
    head_dim: Count = 256
    teacher_decay: Decay = 0.966
    centre_decay: Decay = 0.9
    teacher_temperature: Positive = 0.04
    student_temperature: Positive = 0.1
