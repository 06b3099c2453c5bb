"""The divergence of a student's similarities from a teacher's, as in MobileCLIP."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from siglip_jax.losses.pairs import Keys, Method, batch_loss

# One side's embeddings by the student, and by the teacher.
Both = tuple[Array, Array]


def distillation_loss(
    image_embeddings: Float[Array, "batch dim"],
    text_embeddings: Float[Array, "batch dim"],
    scale: ArrayLike,
    teacher_images: Float[Array, "batch teacher_dim"],
    teacher_texts: Float[Array, "batch teacher_dim"],
    teacher_scale: ArrayLike,
    mesh: Mesh | None = None,
    *,
    precision: str = "highest",
    tile_size: int | None = None,
) -> Float[Array, ""]:
    """KL(teacher || student) of the softmaxes of `scale * cosine`, averaged over rows and over both directions.

    No gradient reaches the teacher. Duplicates need no mask, since the teacher gives them equal shares.
    """
    return batch_loss(
        _MeanLoss(jnp.shape(image_embeddings)[-1]),
        jnp.concatenate([image_embeddings, teacher_images], axis=1),
        jnp.concatenate([text_embeddings, teacher_texts], axis=1),
        (scale, teacher_scale),
        (),
        mesh=mesh,
        precision=precision,
        tile_size=tile_size,
    )


@dataclasses.dataclass(frozen=True)
class _MeanLoss:
    student_dim: int

    def __call__(self, method: Method, images: Array, texts: Array, _: Keys, *scales: Array) -> Array:
        sides = (tuple(jnp.split(side, [self.student_dim], axis=1)) for side in (images, texts))
        return _summed_divergence(method, *sides, scales) / (2 * len(images))


class _Softmax(NamedTuple):
    """A softmax over the logits met so far, and the mean of some values under it."""

    peak: Array
    total: Array
    weighted: Array

    def add(self, logits: Array, values: Array, axis: int) -> "_Softmax":
        peak = jnp.maximum(self.peak, logits.max(axis))
        earlier, weights = jnp.exp(self.peak - peak), jnp.exp(logits - jnp.expand_dims(peak, axis))
        return _Softmax(
            peak, self.total * earlier + weights.sum(axis), self.weighted * earlier + (weights * values).sum(axis)
        )

    @property
    def normaliser(self) -> Array:
        return self.peak + jnp.log(self.total)


def _logits(method: Method, images: Both, texts: Both, scales: Both) -> list[Array]:
    return [scale * method.dot(x, y.T) for x, y, scale in zip(images, texts, scales, strict=True)]


def _forward(method: Method, images: Both, texts: Both, scales: Both) -> Any:
    def visit(images: Both, texts: Both, fresh: Array, by_image: Any, by_text: Any) -> Any:
        student, teacher = both = _logits(method, images, texts, scales)
        counted = [jnp.where(fresh, logits, -jnp.inf) for logits in both]

        def added(running: tuple[_Softmax, _Softmax], axis: int) -> tuple[_Softmax, _Softmax]:
            return running[0].add(counted[0], jnp.zeros(()), axis), running[1].add(counted[1], teacher - student, axis)

        return added(by_image, 1), added(by_text, 0)

    zeros = jnp.zeros_like(images[0][:, 0])
    empty = (_Softmax(zeros - 1e30, zeros, zeros),) * 2
    sides = method.ring.sweep(visit, images, texts, empty, empty)
    divergence = sum(
        jnp.sum(teacher.weighted / teacher.total + student.normaliser - teacher.normaliser)
        for student, teacher in sides
    )
    return divergence, (images, texts, scales, [[own.normaliser for own in side] for side in sides])


def _backward(method: Method, residuals: Any, cotangent: Array) -> Any:
    images, texts, scales, (by_image, by_text) = residuals

    def visit(rows: Any, columns: Any, fresh: Array, image_gradient: Array, text_gradient: Array) -> Any:
        (images, by_image), (texts, by_text) = rows, columns
        student, teacher = (
            jnp.exp(logits - of_rows[:, None]) + jnp.exp(logits - of_columns)
            for logits, of_rows, of_columns in zip(
                _logits(method, images, texts, scales), by_image, by_text, strict=True
            )
        )
        logit_gradients = jnp.where(fresh, student - teacher, 0)
        return (
            image_gradient + method.dot(logit_gradients, texts[0]),
            text_gradient + method.dot(logit_gradients.T, images[0]),
        )

    image_gradient, text_gradient = method.ring.sweep(
        visit, (images, by_image), (texts, by_text), jnp.zeros_like(images[0]), jnp.zeros_like(texts[0])
    )
    weight, scale_gradient = cotangent * scales[0], cotangent * jnp.sum(image_gradient * images[0])
    return (weight * image_gradient, None), (weight * text_gradient, None), (scale_gradient, None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed_divergence(method: Method, images: Any, texts: Any, scales: Any) -> Array:
    """Over this device's images, and over its texts."""
    return _forward(method, images, texts, scales)[0]


_summed_divergence.defvjp(_forward, _backward)
