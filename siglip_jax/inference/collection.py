"""Stored image embeddings, and exact searches among them. Nothing here needs the model."""

import concurrent.futures
import dataclasses
import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from siglip_jax import files
from siglip_jax.data.location import Location
from siglip_jax.data.records import as_texts
from siglip_jax.data.sources import parquet
from siglip_jax.data.sources.listing import list_data
from siglip_jax.errors import UserError, suggest
from siglip_jax.storage.vector_column import PagedVectors, open_vectors

Paths = files.PathLike | Iterable[files.PathLike]
Filter = str | Iterable[str] | None
# The side of a tile of cosines.
_TILE = 2048
# Rows that are read from a file at once. They are still in the cache when they are used.
_BLOCK = 1024
_MAX_DUPLICATES = 1_000_000


@dataclasses.dataclass(frozen=True)
class Hit:
    image: str
    score: float  # The cosine.
    captions: list[str]
    label: str | None = None
    # The embedding file that holds it, and its row of `vectors`.
    file: str = ""
    row: int = 0
    # That it fits the query, if a fusion model has reranked it.
    probability: float | None = None


@dataclasses.dataclass(frozen=True)
class Duplicate:
    """Two rows that are nearly alike. The `score` of both is their cosine with each other."""

    first: Hit
    second: Hit
    score: float


def embedding_files(paths: Paths) -> list[str]:
    """One path or several, each of which may be a glob."""
    found = list[str]()
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = files.absolute(given)
        if path.is_file():
            found.append(str(path))
        elif re.search(r"[*?[{]", str(path)):
            found += (file.path for file in list_data(Location.parse(str(path))).files)
        else:
            raise UserError(f"There is no file {given}. `siglip embed` writes one.")
    if not found:
        raise UserError("Name at least one file from `siglip embed`.")
    return list(dict.fromkeys(found))


class Collection:
    """The rows of one or more embedding files, in order. A large file's vectors stay there until they are needed."""

    def __init__(self, paths: Paths) -> None:
        self.paths = embedding_files(paths)
        # What each file says of itself.
        self.descriptions = list[dict[str, Any]]()
        self._tables, self._parts = list[pa.Table](), list[PagedVectors | np.ndarray]()
        lengths = dict[int, str]()
        for path in self.paths:
            with parquet.open_file(path) as file:
                if not {"image", "embedding"} <= set(names := file.schema_arrow.names):
                    raise UserError(
                        f"{path} needs rows with an image and an embedding. Its columns are: {', '.join(names)}."
                    )
                self.descriptions.append(parquet.embedding_model(file.schema_arrow, path) or {})
                self._tables.append(file.read([name for name in ("image", "caption", "label") if name in names]))
                if file.metadata.num_rows:
                    part = open_vectors(file, path)
                    self._parts.append(part if isinstance(part, PagedVectors) else _make_unit(part))
                    lengths.setdefault(part.shape[1], path)
        makers = dict(zip(self.paths, (own.get("image_fingerprint") for own in self.descriptions), strict=True))
        fullest = max(makers, key=lambda path: len(makers[path] or ""))
        self.image_fingerprint: str | None = makers[fullest]
        if others := [path for path in makers if not parquet.is_same_tower(makers[path], makers[fullest])]:
            raise UserError(f"{fullest} and {others[0]} were made by different models. Embed them with one.")
        if not lengths:
            raise UserError(f"{self.paths[0]} needs rows with an image and an embedding, and has no rows.")
        if len(lengths) > 1:
            raise UserError(f"{' and '.join(lengths.values())} hold embeddings of different lengths.")
        (self.embedding_dim,) = lengths
        self._starts = np.cumsum([0, *map(len, self._tables)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def vectors(self) -> Float[np.ndarray, "rows dim"]:
        """All of them, of unit length and read-only. From then on they are searched in memory."""
        if len(self._parts) > 1 or isinstance(self._parts[0], PagedVectors):
            whole = np.empty((len(self), self.embedding_dim), np.float32)
            for start, block in self._tiles(_TILE):
                whole[start : start + len(block)] = block
            self._parts = [whole]
        vectors = np.asarray(self._parts[0]).view()
        vectors.flags.writeable = False
        return vectors

    @property
    def names(self) -> list[str]:
        """The image of each row of `vectors`."""
        return self._column("image").to_pylist()

    @property
    def labels(self) -> list[str | None]:
        return self._column("label").to_pylist()

    def _column(self, name: str) -> pa.ChunkedArray:
        columns = (
            table[name].cast(pa.string()).chunks if name in table.column_names else [pa.nulls(len(table), pa.string())]
            for table in self._tables
        )
        return pa.chunked_array(list(itertools.chain(*columns)), pa.string())

    def _numbered_parts(self) -> Iterator[tuple[int, PagedVectors | np.ndarray]]:
        """Each with the number of its first row."""
        starts = itertools.accumulate((part.shape[0] for part in self._parts), initial=0)
        return zip(starts, self._parts, strict=False)

    def _tiles(self, rows: int) -> Iterator[tuple[int, np.ndarray]]:
        for first, part in self._numbered_parts():
            for start in range(0, part.shape[0], rows):
                tile = part[start : start + rows]
                yield first + start, _make_unit(tile) if isinstance(part, PagedVectors) else tile

    def _cosines(self, queries: np.ndarray) -> Iterator[tuple[int, Float[np.ndarray, "queries rows"]]]:
        """In tiles, each with the number of its first row."""
        if len(queries) > 1:
            yield from ((start, queries @ tile.T) for start, tile in self._tiles(_TILE))
            return
        for first, part in self._numbered_parts():
            yield (
                first,
                _cosines_from_file(queries[0], part)[None] if isinstance(part, PagedVectors) else queries @ part.T,
            )

    def _hit(self, row: int, score: float) -> Hit:
        file = int(np.searchsorted(self._starts, row, side="right")) - 1
        (own,) = self._tables[file].slice(row - self._starts[file], 1).to_pylist()
        label = None if own.get("label") is None else str(own["label"])
        return Hit(own["image"], float(score), list(as_texts(own.get("caption"))), label, self.paths[file], int(row))

    def _chosen(self, name: Filter, label: Filter) -> Bool[np.ndarray, " rows"]:
        chosen = np.ones(len(self), bool)
        if name is not None:
            patterns = [re.compile(fnmatch.translate(own)) for own in ([name] if isinstance(name, str) else name)]
            chosen &= [any(pattern.match(own or "") for pattern in patterns) for own in self.names]
        if label is not None:
            wanted, labels = [label] if isinstance(label, str) else list(map(str, label)), self._column("label")
            known = pc.unique(labels).drop_null().to_pylist()
            if unknown := [own for own in wanted if own not in known]:
                advice = suggest(unknown[0], known) if 0 < len(known) <= 100 else f"There are {len(known):,} labels."
                raise UserError(f"No image has the label {unknown[0]!r}. {advice}")
            chosen &= pc.is_in(labels, pa.array(wanted, pa.string())).to_numpy()
        return chosen

    def nearest(
        self, vectors: ArrayLike, *, top: int = 10, name: Filter = None, label: Filter = None
    ) -> list[list[Hit]]:
        """For each vector, the `top` rows by cosine. Of rows that tie, the earlier comes first."""
        queries = np.array(vectors, np.float32)
        if queries.ndim != 2 or queries.shape[1] != self.embedding_dim:
            raise UserError(f"Each query must be a vector of length {self.embedding_dim}, not {queries.shape[1:]}.")
        if top < 1:
            raise UserError(f"top is at least 1, not {top}.")
        if not (np.isfinite(queries).all() and queries.any(axis=1).all()):
            raise UserError("A query's vector is zero or not finite, so it has no cosine with anything.")
        _make_unit(queries)
        chosen = self._chosen(name, label)
        blocks = (queries[start : start + _TILE] for start in range(0, len(queries), _TILE))
        return [hits for block in blocks for hits in self._nearest(block, top, chosen)]

    def _nearest(self, queries: np.ndarray, top: int, chosen: np.ndarray) -> list[list[Hit]]:
        best = [(np.empty(0, np.float32), np.empty(0, int))] * len(queries)
        for start, tile in self._cosines(queries):
            # A vector that is not finite is near nothing.
            tile[np.isnan(tile) | ~chosen[start : start + tile.shape[1]]] = -np.inf
            for query, (cosines, (scores, rows)) in enumerate(zip(tile, best, strict=True)):
                if len(scores) == top:
                    entering = np.flatnonzero(cosines > scores[-1])
                else:
                    lowest = np.partition(cosines, -top)[-top] if len(cosines) > top else -np.inf
                    entering = np.flatnonzero((cosines >= lowest) & (cosines > -np.inf))
                if len(entering):
                    scores, rows = np.append(scores, cosines[entering]), np.append(rows, start + entering)
                    order = np.argsort(-scores, kind="stable")[:top]
                    best[query] = scores[order], rows[order]
        return [list(map(self._hit, rows.tolist(), scores.tolist())) for scores, rows in best]

    def duplicates(self, threshold: float = 0.95, *, name: Filter = None, label: Filter = None) -> list[Duplicate]:
        """Every pair of rows whose cosine is at least `threshold`, the closest first."""
        if not -1 <= threshold <= 1:
            raise UserError(f"The threshold is a cosine, from -1 to 1, and not {threshold}.")
        rows, pairs = np.flatnonzero(self._chosen(name, label)), list[tuple[float, int, int]]()
        tiles = [rows[start : start + _TILE] for start in range(0, len(rows), _TILE)]
        for down, across in itertools.combinations_with_replacement(tiles, 2):
            cosines = self.vectors[down] @ self.vectors[across].T
            # Copies of one picture come out a rounding error short of 1.
            i, j = np.nonzero(cosines >= min(threshold, 1 - 1e-6))
            i, j = np.stack([i, j])[:, down[i] < across[j]]
            if len(pairs) + len(i) > _MAX_DUPLICATES:
                raise UserError(f"More than {_MAX_DUPLICATES:,} pairs have a cosine of {threshold} or more. Raise it.")
            pairs += zip(cosines[i, j].tolist(), down[i].tolist(), across[j].tolist(), strict=True)
        pairs.sort(key=lambda pair: (-pair[0], pair[1:]))
        return [
            Duplicate(self._hit(first, cosine), self._hit(second, cosine), cosine) for cosine, first, second in pairs
        ]


def duplicates(paths: Paths, *, threshold: float = 0.95, name: Filter = None, label: Filter = None) -> list[Duplicate]:
    """The pairs of images in files from `siglip embed` whose cosine is at least `threshold`, the closest first."""
    return Collection(paths).duplicates(threshold, name=name, label=label)


def _cosines_from_file(query: np.ndarray, vectors: PagedVectors) -> np.ndarray:
    def of_block(start: int) -> np.ndarray:
        block = vectors[start : start + _BLOCK]
        # Not a matrix product, whose own threads would compete with these.
        with np.errstate(invalid="ignore", over="ignore"):
            return np.vecdot(block, query) / _lengths(block)

    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.concatenate(list(pool.map(of_block, range(0, vectors.shape[0], _BLOCK))))


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.vecdot(vectors, vectors)), np.float32(1e-30))


def _make_unit(vectors: np.ndarray) -> np.ndarray:
    """In place, because they may fill much of the memory."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.divide(vectors, _lengths(vectors)[:, None], out=vectors)
