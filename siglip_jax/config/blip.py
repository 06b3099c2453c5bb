"""The config's `blip` section."""

import dataclasses

from siglip_jax.config.fields import Amount, Count, Positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlipConfig:
    # The layers of the fusion encoder and of the captioning decoder. Unset: half as many as the text tower has.
    fusion_depth: Count | None = None
    decoder_depth: Count | None = None
    # Beside the contrastive loss at 1. Without captioning, the model has no decoder.
    matching_weight: Positive = 1.0
    captioning_weight: Amount = 1.0
