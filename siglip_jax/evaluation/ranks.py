"""Ranks over all image-text pairs, tiled and sharded like the losses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Bool, Float, Integer

from siglip_jax import cluster, sharding
from siglip_jax.tiling import Ring, default_tile_size

# Equal inputs in different rows of a batch can come out a rounding error apart. They are still a tie.
_TIE, _LOGIT_TIE = 1e-6, 1e-5
_PADDING = -1
_NEVER = 2**29


class Ranks(NamedTuple):
    """For each query, the candidates around its best match."""

    # Wrong candidates that score higher. A query whose matches are all NaN has more than any k.
    ahead: np.ndarray
    # Wrong candidates, and matches, that score the same.
    tied_wrong: np.ndarray
    tied_right: np.ndarray

    def recall(self, k: int) -> float:
        """The expected share of queries with a match in the top `k`, if ties are broken at random."""
        missed = np.ones(len(self.ahead))
        for drawn in range(k):  # The chance that each position left in the top k goes to a wrong candidate.
            wrong = np.maximum(self.tied_wrong - drawn, 0)
            missed *= np.where(self.ahead < k - drawn, wrong / np.maximum(wrong + self.tied_right, 1), 1)
        return float(np.mean(1 - missed))

    def reranked(self, logits: Float[np.ndarray, "queries top"], matches: Bool[np.ndarray, "queries top"]) -> "Ranks":
        """Once each query's top candidates are in the order of their `logits`. The others stay behind them."""
        best, top = np.where(matches, logits, -np.inf).max(axis=1, keepdims=True), logits.shape[1]
        tied = np.abs(logits - best) <= _LOGIT_TIE
        within = (~tied & (logits > best)).sum(axis=1), (tied & ~matches).sum(axis=1), (tied & matches).sum(axis=1)
        # Wrong candidates that tied with the match, and took its place among the top, are now ahead of it.
        passed = np.maximum(top - self.ahead, 0)
        behind = self.ahead + passed, np.maximum(self.tied_wrong - passed, 0), self.tied_right
        return Ranks(*np.where(matches.any(axis=1), within, behind))


def match_ranks(
    images: Float[np.ndarray, "images dim"],
    image_ids: Integer[np.ndarray, " images"],
    texts: Float[np.ndarray, "texts dim"],
    text_ids: Integer[np.ndarray, " texts"],
    mesh: Mesh,
    *,
    tile_size: int | None = None,
) -> tuple[Ranks, Ranks]:
    """Of each image among the texts, and of each text among the images. They match when their ids are equal."""

    ring = Ring.on(mesh, tile_size or default_tile_size())
    by_image, by_text = sharded_ranks(ring, mesh, _placed(images, image_ids, mesh), _placed(texts, text_ids, mesh))
    return Ranks(*np.asarray(by_image)[: len(images)].T), Ranks(*np.asarray(by_text)[: len(texts)].T)


def best_candidates(
    images: Float[np.ndarray, "images dim"],
    texts: Float[np.ndarray, "texts dim"],
    count: int,
    mesh: Mesh,
    *,
    tile_size: int | None = None,
) -> tuple[Integer[np.ndarray, "images count"], Integer[np.ndarray, "texts count"]]:
    """The numbers of each image's best texts, and of each text's best images. Of two that tie, the earlier is first."""
    ring, count = Ring.on(mesh, tile_size or default_tile_size()), min(count, max(len(images), len(texts)))
    sides = (_placed(own, np.arange(len(own)), mesh) for own in (images, texts))
    by_image, by_text = map(np.asarray, _sharded_best(ring, mesh, count, *sides))
    return by_image[: len(images), : len(texts)], by_text[: len(texts), : len(images)]


def _placed(embeddings: np.ndarray, ids: np.ndarray, mesh: Mesh) -> tuple[jax.Array, ...]:
    extra = -len(ids) % mesh.size
    padded = (
        np.pad(embeddings.astype(np.float32), ((0, extra), (0, 0))),
        np.pad(ids.astype(np.int32), (0, extra), constant_values=_PADDING),
    )
    return tuple(cluster.from_whole(array, sharding.row_sharding(mesh)) for array in padded)


def _on_each_device(function: Any, mesh: Mesh, images: Any, texts: Any) -> Any:
    split = P(mesh.axis_names)
    found = jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)(images, texts)
    return jax.lax.with_sharding_constraint(found, sharding.replicated(mesh))


@functools.partial(jax.jit, static_argnums=(0, 1))
def sharded_ranks(ring: Ring, mesh: Mesh, images: Any, texts: Any) -> Any:
    return _on_each_device(functools.partial(_ranks, ring), mesh, images, texts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sharded_best(ring: Ring, mesh: Mesh, count: int, images: Any, texts: Any) -> Any:
    return _on_each_device(functools.partial(_best, ring, count), mesh, images, texts)


def _best(ring: Ring, count: int, images: Any, texts: Any) -> tuple[jax.Array, jax.Array]:
    def merged(best: Any, scores: jax.Array, numbers: jax.Array) -> Any:
        """`best` has negated scores and their numbers, so that one sort orders by score and then by number."""
        scores, columns = jax.lax.top_k(scores, min(count, scores.shape[1]))
        tile = -scores, jnp.where(scores > -jnp.inf, numbers[columns], _NEVER)
        both = [jnp.concatenate(parts, axis=1) for parts in zip(best, tile, strict=True)]
        return tuple(own[:, :count] for own in jax.lax.sort(both, num_keys=2))

    def visit(rows: Any, columns: Any, fresh: jax.Array, by_row: Any, by_column: Any) -> Any:
        scores, real = _cosines(rows, columns, fresh)
        scores = jnp.where(real, scores, -jnp.inf)
        return merged(by_row, scores, columns[1]), merged(by_column, scores.T, rows[1])

    shapes = ((len(side[1]), count) for side in (images, texts))
    by_image, by_text = ring.sweep(visit, images, texts, *((jnp.full(s, jnp.inf), jnp.full(s, _NEVER)) for s in shapes))
    return by_image[1], by_text[1]


def _cosines(rows: Any, columns: Any, fresh: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of a tile, and which of them count."""
    real = fresh & (rows[1] != _PADDING)[:, None] & (columns[1] != _PADDING)
    return jnp.dot(rows[0], columns[0].T, precision="highest"), real


def _ranks(ring: Ring, images: Any, texts: Any) -> tuple[jax.Array, jax.Array]:
    def compare(rows: Any, columns: Any, fresh: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scores, real = _cosines(rows, columns, fresh)
        same = rows[1][:, None] == columns[1]
        return scores, real & same, real & ~same

    def find_best(rows: Any, columns: Any, fresh: jax.Array, by_row: jax.Array, by_column: jax.Array) -> Any:
        scores, matches, _ = compare(rows, columns, fresh)
        scores = jnp.where(matches & ~jnp.isnan(scores), scores, -jnp.inf)
        return jnp.maximum(by_row, scores.max(axis=1)), jnp.maximum(by_column, scores.max(axis=0))

    def count_rivals(rows: Any, columns: Any, fresh: jax.Array, by_row: jax.Array, by_column: jax.Array) -> Any:
        scores, matches, wrong = compare(rows, columns, fresh)

        def count(best: jax.Array, axis: int) -> jax.Array:
            tied = jnp.abs(scores - best) <= _TIE
            kinds = wrong & ~tied & (scores > best), wrong & tied, matches & tied
            return jnp.stack([kind.sum(axis=axis, dtype=jnp.int32) for kind in kinds], axis=1)

        return by_row + count(rows[2][:, None], 1), by_column + count(columns[2], 0)

    best = ring.sweep(find_best, images, texts, *(jnp.full(len(side[1]), -jnp.inf) for side in (images, texts)))
    zeros = (jnp.zeros((len(side[1]), 3), jnp.int32) for side in (images, texts))
    counts = ring.sweep(count_rivals, (*images, best[0]), (*texts, best[1]), *zeros)
    by_image, by_text = (jnp.where(own[:, None] > -jnp.inf, n, _NEVER) for own, n in zip(best, counts, strict=True))
    return by_image, by_text
