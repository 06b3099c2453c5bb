"""A dual encoder with what self-distillation and masked prediction add while it trains."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.initializers import BY_INPUTS, BY_WIDTH, ZEROS, with_axes
from siglip_jax.models.towers import unit_length
from siglip_jax.sharding import gathered


class PrototypeHead(nn.Module):
    """DINO's head: an MLP to a short vector, and prototypes to compare that with. Both have unit length.

    Its matrices are not called kernels, so that weight decay does not wear them away before their terms start.
    """

    widths: tuple[int, ...]
    prototypes: int
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch width"]
    ) -> tuple[Float[Array, "*batch dim"], Float[Array, "prototypes dim"]]:
        compute = self.compute
        for number, width in enumerate(self.widths):
            weights = self.param(
                f"weights_{number}", with_axes(BY_INPUTS, ("embed", "mlp"), compute), (x.shape[-1], width)
            )
            bias = self.param(f"bias_{number}", with_axes(ZEROS, ("mlp",), compute), (width,))
            operands = (jax.nn.gelu(x) if number else x), gathered(weights, compute.mesh)
            x = jnp.dot(*(own.astype(compute.dtype) for own in operands), precision=compute.precision) + bias
        shape = (self.prototypes, x.shape[-1])
        return unit_length(x), unit_length(
            self.param("prototypes", with_axes(BY_WIDTH, ("vocabulary", None), compute), shape)
        )


class SelfDistilling(DualEncoder):
    """Adds the parameters "consistency_head", and "masked_head" with "mask_token", for those in `heads`."""

    heads: tuple[str, ...] = ()
    head_widths: tuple[int, ...] = ()
    prototypes: int = 0

    def setup(self) -> None:
        super().setup()
        for name in self.heads:
            setattr(self, f"{name}_head", PrototypeHead(self.head_widths, self.prototypes, self.compute))
        if "masked" in self.heads:
            assert self.architecture.image
            self.mask_token = self.param(
                "mask_token", with_axes(ZEROS, ("embed",), self.compute), (self.architecture.image.width,)
            )

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        images, texts, out = super().__call__(*inputs, **options)
        for name in self.heads if self.is_initializing() else ():
            self.head(name, out["image_tokens"])
        return images, texts, out

    def head(self, name: str, features: Array) -> tuple[Array, Array]:
        return getattr(self, f"{name}_head")(features)
