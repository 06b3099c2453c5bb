"""The symmetric InfoNCE (softmax) loss of CLIP."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from siglip_jax.losses.pairs import Keys, Method, are_negatives, batch_loss

# Stands for log 0. It is finite, so that a row without negatives gives no NaN.
_FLOOR = -1e30


def infonce_loss(
    image_embeddings: Float[Array, "batch dim"],
    text_embeddings: Float[Array, "batch dim"],
    scale: ArrayLike,
    mesh: Mesh | None = None,
    *,
    image_keys: ArrayLike | None = None,
    text_keys: ArrayLike | None = None,
    precision: str = "highest",
    tile_size: int | None = None,
) -> Float[Array, ""]:
    """The cross-entropy of `scale * cosine`, averaged over rows and over both directions.

    The arguments are those of `sigmoid_loss`, less the bias, which a softmax ignores.
    """
    return batch_loss(
        _mean_loss,
        image_embeddings,
        text_embeddings,
        (scale,),
        (image_keys, text_keys),
        mesh=mesh,
        precision=precision,
        tile_size=tile_size,
    )


def _mean_loss(method: Method, images: Array, texts: Array, keys: Keys, scale: Array) -> Array:
    positives = scale * jnp.sum(images * texts, axis=1)
    by_image, by_text = negative_normalisers(method, images, texts, keys, scale)
    # Equal to logsumexp(all) - positive, but it keeps its digits when the loss is near zero.
    return jnp.mean(jax.nn.softplus(by_image - positives) + jax.nn.softplus(by_text - positives)) / 2


def negative_logits(method: Method, rows: Any, columns: Any, fresh: Array, scale: Array) -> Array:
    counted = fresh & are_negatives(rows[1], columns[1])
    return jnp.where(counted, scale * method.dot(rows[0], columns[0].T), -jnp.inf)


def _add_to_normaliser(running: tuple[Array, Array], logits: Array, axis: int) -> tuple[Array, Array]:
    peak, total = running
    new_peak = jnp.maximum(peak, logits.max(axis))
    return new_peak, total * jnp.exp(peak - new_peak) + jnp.exp(logits - jnp.expand_dims(new_peak, axis)).sum(axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def negative_normalisers(method: Method, images: Array, texts: Array, keys: Keys, scale: Array) -> tuple[Array, Array]:
    """The logsumexp over the negatives of each image, and of each text."""

    def visit(rows: Any, columns: Any, fresh: Array, by_image: Any, by_text: Any) -> Any:
        logits = negative_logits(method, rows, columns, fresh, scale)
        return _add_to_normaliser(by_image, logits, 1), _add_to_normaliser(by_text, logits, 0)

    empty = jnp.full_like(images[:, 0], _FLOOR), jnp.ones_like(images[:, 0])
    by_image, by_text = method.ring.sweep(visit, (images, keys), (texts, keys), empty, empty)
    return by_image[0] + jnp.log(by_image[1]), by_text[0] + jnp.log(by_text[1])


def _normalisers_forward(method: Method, images: Array, texts: Array, keys: Keys, scale: Array) -> Any:
    normalisers = negative_normalisers(method, images, texts, keys, scale)
    return normalisers, (images, texts, keys, scale, normalisers)


def _transposed(tile: Array) -> Array:
    """On a CPU, a copy: XLA would fold the transpose into the product, which then gets a slower kernel."""
    return jax.lax.platform_dependent(tile.T, cpu=jax.lax.optimization_barrier, default=lambda tile: tile)


def _normalisers_backward(method: Method, residuals: Any, cotangents: tuple[Array, Array]) -> Any:
    images, texts, keys, scale, (by_image, by_text) = residuals

    def visit(rows: Any, columns: Any, fresh: Array, image_gradient: Array, text_gradient: Array) -> Any:
        (images, _, by_image, image_weight), (texts, _, by_text, text_weight) = rows, columns
        logits = negative_logits(method, rows, columns, fresh, scale)
        by_row, by_column = jnp.exp(logits - by_image[:, None]), jnp.exp(logits - by_text)
        logit_gradients = image_weight[:, None] * by_row + text_weight * by_column
        return (
            image_gradient + method.dot(logit_gradients, texts),
            text_gradient + method.dot(_transposed(logit_gradients), images),
        )

    rows, columns = (images, keys, by_image, cotangents[0]), (texts, keys, by_text, cotangents[1])
    image_gradient, text_gradient = method.ring.sweep(
        visit, rows, columns, jnp.zeros_like(images), jnp.zeros_like(texts)
    )
    return scale * image_gradient, scale * text_gradient, None, jnp.sum(image_gradient * images)


negative_normalisers.defvjp(_normalisers_forward, _normalisers_backward)
