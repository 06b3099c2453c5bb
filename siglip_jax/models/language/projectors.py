"""From an image tower's tokens to what a decoder reads."""

import math

import einops
import flax.linen as nn
from jaxtyping import Array, Float

from siglip_jax.models.language.architecture import Projector, VlmArchitecture
from siglip_jax.models.language.flamingo import PerceiverResampler
from siglip_jax.models.layers import ACTIVATIONS, RmsNorm, dense


def merge_patches(tokens: Float[Array, "views patches width"], projector: Projector) -> Array:
    """The part that has no parameters. It works on the 2-D grid: the flat sequence would give strips of one row."""
    if projector.merge == 1:
        return tokens
    side = math.isqrt(tokens.shape[1]) // projector.merge
    squares = einops.rearrange(tokens, "b (h i w j) d -> b (h w) (i j) d", h=side, w=side, i=projector.merge)
    return squares.reshape(*squares.shape[:2], -1) if projector.kind == "space_to_depth" else squares.mean(axis=2)


class Projection(nn.Module):
    architecture: VlmArchitecture
    dtype: str = "float32"

    @nn.compact
    def __call__(self, features: Float[Array, "views tokens features"]) -> Float[Array, "views outputs width"]:
        projector, width = self.architecture.projector, self.architecture.decoder.width
        if projector.resampler:
            return PerceiverResampler(projector.resampler, self.dtype, name="resampler")(features)
        if projector.kind == "mlp":
            hidden = dense("hidden", features, width, self.dtype, use_bias=projector.use_bias)
            return dense(
                "out", ACTIVATIONS[projector.activation](hidden), width, self.dtype, use_bias=projector.use_bias
            )
        if projector.kind == "gemma3":
            features = RmsNorm(self.architecture.image.norm_epsilon, offset=True, name="norm")(features)
        return dense("out", features, width, self.dtype, use_bias=False)
