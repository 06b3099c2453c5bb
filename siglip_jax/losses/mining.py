"""Hard negatives from the whole batch, and the matching loss over them.

BLIP draws a wrong text for each image, and a wrong image for each text, each from a softmax over the batch. The second
draw would send pictures between devices and microbatches. So here each image draws that pair instead: a text j, in
proportion to the chance P(image | j) that j would have drawn it, with the sum of those chances as the pair's weight.
The loss has the same expectation, only token ids travel, and each image is encoded once for its three texts.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer, UInt32

from siglip_jax.losses.infonce import negative_logits, negative_normalisers
from siglip_jax.losses.pairs import Keys, Method
from siglip_jax.tiling import Ring, default_tile_size


class Negatives(NamedTuple):
    """Two wrong texts for each image. An image that has none gets its own text, at weight 0."""

    ids: Integer[Array, "batch 2 length"]
    weights: Float[Array, "batch 2"]


def hard_negatives(
    image_embeddings: Float[Array, "batch dim"],
    text_embeddings: Float[Array, "batch dim"],
    scale: ArrayLike,
    ids: Integer[Array, "batch length"],
    random_keys: UInt32[Array, "batch 2"],
    mesh: Mesh | None = None,
    *,
    duplicates: Keys = (),
    precision: str = "highest",
    tile_size: int | None = None,
) -> Negatives:
    """Rows that agree in any one of `duplicates` are never drawn for each other. No gradient passes through this.

    A pair's noise comes from the `random_keys` of its two rows alone, so no mesh, tile or order changes the draw.
    """
    draw = functools.partial(_draw, Method(Ring.on(mesh, tile_size or default_tile_size()), precision))
    if mesh is not None:
        split = P(mesh.axis_names)
        draw = jax.shard_map(draw, mesh=mesh, in_specs=(split, P()), out_specs=split, check_vma=False)  # type: ignore[assignment]
    rows = image_embeddings, text_embeddings, ids, random_keys, duplicates
    return draw(*jax.lax.stop_gradient((rows, jnp.asarray(scale, jnp.float32))))


def _draw(method: Method, rows: Any, scale: Array) -> Negatives:
    images, texts, ids, random_keys, duplicates = rows
    keys = (method.ring.row_numbers(len(ids))[:, None], *duplicates)
    _, by_text = negative_normalisers(method, images, texts, keys, scale)

    def visit(rows: Any, columns: Any, fresh: Array, drawn: Any, nothing: Any) -> Any:
        (*_, row_keys), (*_, column_keys, their_ids, by_text), (best, chosen, weight) = rows, columns, drawn
        logits = negative_logits(method, rows, columns, fresh, scale)
        by_column = logits - by_text
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        scores = jnp.stack([logits, by_column], axis=1) + _gumbel(row_keys, column_keys)
        peak = scores.max(axis=2)
        chosen = jnp.where((peak > best)[..., None], their_ids[scores.argmax(axis=2)], chosen)
        return (jnp.maximum(best, peak), chosen, weight + jnp.exp(by_column).sum(axis=1)), nothing

    start = jnp.full((len(ids), 2), -jnp.inf), ids[:, None].repeat(2, axis=1), jnp.zeros(len(ids))
    columns = texts, keys, random_keys, ids, by_text
    (best, chosen, weight), _ = method.ring.sweep(visit, (images, keys, random_keys), columns, start, ())
    return Negatives(chosen, jnp.stack([best[:, 0] > -jnp.inf, weight], axis=1))


def _gumbel(rows: UInt32[Array, "rows 2"], columns: UInt32[Array, "columns 2"]) -> Float[Array, "rows 2 columns"]:
    def of_pair(row: Array, column: Array) -> Array:
        return jax.random.gumbel(jax.random.fold_in(row, column[0] ^ column[1]), (2,))

    return jax.vmap(jax.vmap(of_pair, (None, 0), 1), (0, None))(rows, columns)


def matching_losses(logits: Float[Array, "batch 3"], weights: Float[Array, "batch 2"]) -> Float[Array, " batch"]:
    """Each image's mean cross-entropy over its own text, which comes first, and its two `Negatives`."""
    return (jax.nn.softplus(-logits[:, 0]) + jnp.sum(weights * jax.nn.softplus(logits[:, 1:]), axis=1)) / 3
