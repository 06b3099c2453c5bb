"""Everything that fixes a vision-language model's parameters and what it computes."""

import dataclasses
from typing import Literal

from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Activation, ImageTower

ProjectorKind = Literal["gemma3", "linear", "mlp", "space_to_depth", "resampler"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotary:
    base: float = 10_000.0
    # Positions are divided by this.
    factor: float = 1.0
    # Llama 3 divides them only for waves longer than the second length, and blends down to the first.
    wavelengths: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab_size: int
    width: int
    depth: int
    mlp_width: int
    heads: int
    key_heads: int
    head_width: int
    context_length: int
    query_scale: float
    activation: Activation | Literal["silu"] = "silu"
    norm_epsilon: float = 1e-6
    # Which of "query", "key", "value", "out" and "mlp" have a bias.
    biases: tuple[str, ...] = ()
    # The token table is the output layer too.
    tied: bool = False
    rotary: Rotary = Rotary()
    # These layers see only the tokens within `window` positions, and have their own rotary positions.
    local_layers: tuple[int, ...] = ()
    window: int | None = None
    local_rotary: Rotary = Rotary()
    # Gemma's: gains stored less one, scaled token embeddings, and the further norms of its version.
    gemma_norms: bool = False
    gemma_version: int = 3
    # A cap of c turns x into c tanh(x / c).
    logit_cap: float | None = None
    attention_cap: float | None = None

    @property
    def norms_after_branches(self) -> bool:
        return self.gemma_norms and self.gemma_version >= 2

    @property
    def norms_on_heads(self) -> bool:
        """On queries and on keys."""
        return self.gemma_norms and self.gemma_version >= 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resampler:
    latents: int
    depth: int
    heads: int
    head_width: int
    # A gated cross-attention layer goes before one in this many of the decoder's layers.
    every: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Projector:
    kind: ProjectorKind
    # Squares of this many patches a side become one token: stacked for space_to_depth, and otherwise averaged.
    merge: int = 1
    activation: Activation = "gelu"
    use_bias: bool = True
    resampler: Resampler | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class VlmArchitecture:
    # Only as deep as it is read.
    image: ImageTower
    projector: Projector
    decoder: Decoder
    final_norm: bool = True
    drop_first_token: bool = False
    # The tokens of one view attend to each other in both directions.
    bidirectional: bool = False
    # So do all tokens before the first answer, images and text alike.
    prefix_lm: bool = False

    def __post_init__(self) -> None:
        if self.projector.merge > 1 and (self.patches != self.image.grid**2 or self.image.grid % self.projector.merge):
            raise UserError(f"{self.patches} patches cannot be merged in squares of {self.projector.merge}.")

    @property
    def patches(self) -> int:
        return self.image.tokens - self.drop_first_token

    @property
    def feature_shape(self) -> tuple[int, int]:
        """Of one view, where the projector's parameters first meet it."""
        area = self.projector.merge**2
        return self.patches // area, self.image.width * (area if self.projector.kind == "space_to_depth" else 1)

    @property
    def tokens_per_view(self) -> int:
        """The positions that a view takes in the sequence. A resampler's latents stay outside it."""
        return 0 if self.projector.resampler else self.feature_shape[0]

    @property
    def gated_layers(self) -> range:
        resampler = self.projector.resampler
        return range(0, self.decoder.depth, resampler.every) if resampler else range(0)
