"""The config's `caption` section."""

import dataclasses
from typing import Annotated

from pydantic import Field

from siglip_jax.config.fields import Count
from siglip_jax.models.language.architecture import ProjectorKind


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResamplerConfig:
    latents: Count = 64
    depth: Count = 6
    heads: Count = 8
    head_width: Count = 64
    every: Count = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptionConfig:
    language_model: str | None = None
    # Unset: "mlp", or that of a vision-language model in init_from.
    projector: ProjectorKind | None = None
    merge: Count | None = None
    length: Annotated[int, Field(ge=2)] = 64
    prompt: str = "Describe this image."
    chat_template: bool = False
    resampler: ResamplerConfig = ResamplerConfig()
