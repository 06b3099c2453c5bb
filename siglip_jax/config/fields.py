"""The kinds of number that config fields take."""

from typing import Annotated

from pydantic import Field

# Attention takes memory by the square of this.
MAX_PATCHES = 2**14

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Patches = Annotated[int, Field(gt=0, le=MAX_PATCHES)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
# (Pattern over parameter names, factor). The first pattern that matches applies.
Multipliers = tuple[tuple[str, Amount], ...]
