"""The config's `chat` section."""

import dataclasses
from typing import Annotated

from pydantic import Field

from siglip_jax.config.fields import Count


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatConfig:
    # The tokens of a whole conversation, its images' included, and its pictures. Unset, they are measured on the data.
    length: Annotated[int, Field(ge=2)] | None = None
    images: Count | None = None
    # Whether pictures are also cut into tiles or crops, each of which costs a pass of the image tower.
    crops: bool = False
