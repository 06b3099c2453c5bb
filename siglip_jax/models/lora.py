"""Low-rank adapters (LoRA). A dense layer's kernel acts as `kernel + lora_scale * lora_down @ lora_up`."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

# Beside the layer's kernel, and stacked along the same first axis if that is.
DOWN, UP, SCALE = ADAPTER = "lora_down", "lora_up", "lora_scale"


class AdaptedDense(nn.Dense):
    """Applies the adapter, if its parameters hold one, without forming the sum or the kernel's gradient."""

    def __call__(self, inputs: Array) -> Array:
        outputs = super().__call__(inputs)
        if not self.has_variable("params", DOWN):
            return outputs
        down, up, scale = (jnp.asarray(self.get_variable("params", name)) for name in ADAPTER)
        assert self.dot_general
        for factor in (down, scale * up):
            contracted = (((inputs.ndim - 1,), (0,)), ((), ()))
            operands = inputs.astype(outputs.dtype), factor.astype(outputs.dtype)
            inputs = self.dot_general(*operands, contracted, precision=self.precision)
        return outputs + inputs


def merged(
    kernel: Float[Array, "*layers inputs outputs"],
    down: Float[Array, "*layers inputs rank"],
    up: Float[Array, "*layers rank outputs"],
    scale: Float[Array, "*layers"],
) -> Float[Array, "*layers inputs outputs"]:
    return kernel + jnp.matmul(down, scale[..., None, None] * up, precision="highest")
