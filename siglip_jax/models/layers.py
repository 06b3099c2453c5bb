"""Dense layers, norms and activations, in the forms that XLA runs fastest."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def exact_dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, precision="highest")


class Affine(NamedTuple):
    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None = None

    def apply(self, x: Float[Array, "*batch inputs"], dtype: str) -> Float[Array, "*batch outputs"]:
        # With two batch axes, XLA would copy the activations transposed to find the kernel's gradient.
        rows = x.reshape(-1, x.shape[-1]).astype(dtype) @ self.kernel.astype(dtype)
        return (rows if self.bias is None else rows + self.bias.astype(dtype)).reshape(*x.shape[:-1], -1)

    def after_shift(self, shift: Float[Array, " inputs"] | None) -> "Affine":
        """The one layer that adds `shift` to its input, and then is this one."""
        if shift is None:
            return self
        return Affine(self.kernel, exact_dot(shift, self.kernel) + (0 if self.bias is None else self.bias))


class Linear(nn.Module):
    """A dense layer's parameters, for code that applies them in its own order."""

    use_bias: bool = True

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> Affine:
        kernel = self.param("kernel", nn.initializers.zeros, (inputs, outputs))
        return Affine(kernel, self.param("bias", nn.initializers.zeros, (outputs,)) if self.use_bias else None)


def dense(name: str, x: Array, outputs: int, dtype: str, *, use_bias: bool = True) -> Array:
    """For use inside a module, which gets the parameters."""
    return Linear(use_bias, name=name)(x.shape[-1], outputs).apply(x, dtype)


class Normed(NamedTuple):
    """A layer norm's result, with its scale and shift still to be applied."""

    standardised: Float[Array, "*batch width"]
    scale: Float[Array, " width"]
    shift: Float[Array, " width"]

    @property
    def value(self) -> Array:
        return self.standardised * self.scale + self.shift

    def feed(self, *layers: Affine) -> tuple[Array, list[Affine]]:
        """An input and layers that give what `layers` make of `value`.

        With many rows it is cheaper to scale and shift the weights, and the norm's gradients then need no pass over
        the rows either.
        """
        if math.prod(self.standardised.shape[:-1]) < 4 * len(self.scale):
            return self.value, list(layers)
        shifted = (layer.after_shift(self.shift) for layer in layers)
        return self.standardised, [Affine(self.scale[:, None] * kernel, bias) for kernel, bias in shifted]


class LayerNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Normed:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        shift = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return Normed(_standardise(x.astype(jnp.float32), self.epsilon), scale, shift)


class RmsNorm(nn.Module):
    epsilon: float
    # Gemma stores the gain less one.
    offset: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x = x.astype(jnp.float32)
        stored = self.param("excess" if self.offset else "scale", nn.initializers.zeros, x.shape[-1:])
        gain = stored.astype(jnp.float32) + self.offset
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * gain


def _standardise_forward(x: Array, epsilon: float) -> tuple[Array, tuple[Array, Array]]:
    # Two passes: the one-pass variance loses digits on the outlier channels of trained models.
    centred = x - x.mean(axis=-1, keepdims=True)
    inverse_deviation = jax.lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + epsilon)
    result = centred * inverse_deviation
    return result, (result, inverse_deviation)


def _standardise_backward(_: float, residuals: tuple[Array, Array], pull: Array) -> tuple[Array]:
    result, inverse_deviation = residuals
    along = result * jnp.mean(pull * result, axis=-1, keepdims=True)
    return (inverse_deviation * (pull - pull.mean(axis=-1, keepdims=True) - along),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _standardise(x: Array, epsilon: float) -> Array:
    """Its gradient needs only its result, which the next layer keeps anyway."""
    return _standardise_forward(x, epsilon)[0]


_standardise.defvjp(_standardise_forward, _standardise_backward)


@jax.custom_vjp
def _gelu_tanh(x: Array) -> Array:
    return jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype)


def _gelu_tanh_backward(given: Array, pull: Array) -> tuple[Array]:
    # The tanh is found again, in a form that XLA does not recognise. It would otherwise store the first one.
    x, linear = given.astype(jnp.float32), math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear * x * x
    tanh = jnp.tanh(x * (linear + cubic))
    return ((pull * (1 + tanh) * (0.5 + (1 - tanh) * x * (0.5 * linear + 1.5 * cubic))).astype(given.dtype),)


_gelu_tanh.defvjp(lambda x: (_gelu_tanh(x), x), _gelu_tanh_backward)


@jax.custom_vjp
def softmax(scores: Array) -> Array:
    """Over the last axis. Its gradient needs only its result."""
    return jax.nn.softmax(scores)


softmax.defvjp(
    lambda scores: (softmax(scores),) * 2,
    lambda shares, pull: (shares * (pull - jnp.sum(shares * pull, axis=-1, keepdims=True)),),
)

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": _gelu_tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
}


def attend(
    queries: Float[Array, "*heads queries head"],
    keys: Float[Array, "*heads keys head"],
    values: Float[Array, "*heads keys head"],
    visible: Array | None = None,
) -> Float[Array, "*heads queries head"]:
    """The queries come already scaled. One that may see no key reads the mean of all values."""
    scores = jnp.einsum("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32)
    shares = softmax(scores if visible is None else jnp.where(visible, scores, -1e30))
    return jnp.einsum("...qk,...kd->...qd", shares.astype(values.dtype), values)
