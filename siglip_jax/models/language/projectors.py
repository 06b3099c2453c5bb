"""From an image tower's tokens to what a decoder reads."""

import functools
import math

import einops
import flax.linen as nn
from jaxtyping import Array, Float

from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import BY_INPUTS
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
    compute: Compute

    @nn.compact
    def __call__(self, features: Float[Array, "views tokens features"]) -> Float[Array, "views outputs width"]:
        projector, width = self.architecture.projector, self.architecture.decoder.width
        linear = functools.partial(dense, features=width, compute=self.compute, kernel_init=BY_INPUTS)
        if projector.resampler:
            return PerceiverResampler(projector.resampler, self.compute, name="resampler")(features)
        if projector.kind == "mlp":
            hidden = linear("hidden", axes=("embed", "mlp"), use_bias=projector.use_bias)(features)
            return linear("out", axes=("mlp", "embed"), use_bias=projector.use_bias)(
                ACTIVATIONS[projector.activation](hidden)
            )
        if projector.kind == "gemma3":
            features = RmsNorm(self.architecture.image.norm_epsilon, self.compute, offset=True, name="norm")(features)
        return linear("out", axes=("mlp", "embed"), use_bias=projector.kind == "linear")(features)
