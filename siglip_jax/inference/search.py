"""Search by text or by image in files of embeddings."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from siglip_jax import files, outputs
from siglip_jax.data.images import BrokenExample, ImageLike
from siglip_jax.data.location import Location
from siglip_jax.data.records import Source
from siglip_jax.data.sources import open_source, parquet
from siglip_jax.errors import UserError
from siglip_jax.inference.collection import Collection, Filter, Hit, Paths, embedding_files
from siglip_jax.inference.dual_encoder import DualEncoderModel, check_finite
from siglip_jax.inference.fusion import FusionModel, count_reranked, sigmoid
from siglip_jax.inference.loading import as_reranker, load
from siglip_jax.inference.pictures import find_records, location_of
from siglip_jax.storage.models import ModelLike, open_model

log = logging.getLogger(__name__)


class Index(Collection):
    """Files from `siglip embed`, with their model. `model` is needed only if the one that made them has moved.

    With `rerank`, a fusion model reads the pictures of each text's best `rerank_top` hits, and reorders them.
    """

    def __init__(
        self,
        path: Paths,
        model: ModelLike | None = None,
        *,
        rerank: ModelLike | None = None,
        rerank_top: int | None = None,
    ) -> None:
        count_reranked(rerank, rerank_top)
        super().__init__(path)
        recorded = {
            path: own["model"] for path, own in zip(self.paths, self.descriptions, strict=True) if own.get("model")
        }
        path, maker = next(iter(recorded.items()), (self.paths[0], None))
        if not (model or maker):
            raise UserError(f"{path} does not record the model that made it. Name that with --model.")
        try:
            stored = open_model(model or str(maker), "dual_encoder")
        except UserError as error:
            raise UserError(
                str(error) if model else f"{error} It made {path}; if it has moved, name it with --model."
            ) from None
        if self.image_fingerprint and not parquet.is_same_tower(
            (model if isinstance(model, DualEncoderModel) else stored).image_fingerprint, self.image_fingerprint
        ):
            raise UserError(
                f"{path} was made by {maker or 'a model that was not saved'}, and {stored.reference} is "
                "another model, or has changed. Search with the first, or embed the images again."
            )
        if (length := stored.description.architecture.embed_dim) != self.embedding_dim:
            raise UserError(f"{path} holds embeddings of length {self.embedding_dim}, and this model's have {length}.")
        self._stored = stored
        self._models = dict.fromkeys(model.params, model) if isinstance(model, DualEncoderModel) else {}
        self._reranker = None if rerank is None else as_reranker(rerank)
        self._rerank_top, self._sources = rerank_top, dict[str, Source]()
        if isinstance(self._reranker, DualEncoderModel) and self._reranker.reference == stored.reference:
            self._models["text"] = self._reranker

    def _model(self, tower: str) -> DualEncoderModel:
        if tower not in self._models:
            self._models[tower] = load(self._stored, towers=[tower])
        return self._models[tower]

    def search(
        self,
        text: str | None = None,
        *,
        image: ImageLike | None = None,
        vector: ArrayLike | None = None,
        top: int = 10,
        name: Filter = None,
        label: Filter = None,
    ) -> list[Hit]:
        """The `top` images that are closest to a text, an image or a vector. Only the tower that it needs is loaded.

        `name` keeps the images whose names match a pattern such as "shoes/*", and `label` those with that label. Either
        may be a list.
        """
        queries: dict[str, Any] = {"texts": None if text is None else str(text), "images": image, "vectors": vector}
        given: dict[str, Any] = {kind: [query] for kind, query in queries.items() if query is not None}
        return self.search_many(**given, top=top, name=name, label=label)[0]

    def search_many(
        self,
        texts: Iterable[str] | None = None,
        *,
        images: Iterable[ImageLike] | None = None,
        vectors: ArrayLike | None = None,
        top: int = 10,
        name: Filter = None,
        label: Filter = None,
    ) -> list[list[Hit]]:
        """`search` for each of many queries, in one sweep over the vectors."""
        if sum(queries is not None for queries in (texts, images, vectors)) != 1 or top < 1:
            raise UserError("Search for either a text or an image, or in Python a vector, and for at least one hit.")
        if self._reranker and texts is None:
            raise UserError("A fusion model reads a text with each picture, so --rerank needs a text as the query.")
        if texts is not None:
            texts = [texts] if isinstance(texts, str) else list(texts)
            vectors = check_finite(self._model("text").encode_texts(texts))
        elif images is not None:
            vectors = check_finite(self._model("image").encode_images(images))
        assert vectors is not None
        count = count_reranked(self._reranker, self._rerank_top, top)
        hits = self.nearest(vectors, top=max(top, count), name=name, label=label)
        if not (self._reranker and texts):
            return hits
        reranked = self._reranked(self._reranker, texts, [own[:count] for own in hits])
        return [(best + own[count:])[:top] for best, own in zip(reranked, hits, strict=True)]

    def _reranked(self, model: FusionModel, texts: list[str], hits: list[list[Hit]]) -> list[list[Hit]]:
        """Each picture is encoded once, for all queries that found it. One that has gone comes last."""
        by_row, queries = dict[int, Hit](), collections.defaultdict[int, list[int]](list)
        for query, own in enumerate(hits):
            for hit in own:
                by_row[hit.row] = hit
                queries[hit.row].append(query)
        rows = list[int]()

        def pairs() -> Iterator[tuple[bytes, list[int]]]:
            for hit, picture in self._pictures(by_row.values()):
                rows.append(hit.row)
                yield picture, queries[hit.row]

        scores = list(model.score_pairs(pairs(), model.token_rows(texts)))
        if by_row and not rows:
            raise UserError("None of the hits' pictures can be read any more, so they cannot be reranked.")
        for row in sorted(by_row.keys() - rows):
            log.warning("%s is not reranked, since its picture can no longer be read.", by_row[row].image)
        logits: list[dict[int, float]] = [{} for _ in hits]
        for row, own_scores in zip(rows, scores, strict=True):
            for query, logit in zip(queries[row], own_scores.tolist(), strict=True):
                logits[query][row] = logit
        return list(map(_by_logit, hits, logits))

    def _pictures(self, hits: Iterable[Hit]) -> Iterator[tuple[Hit, bytes]]:
        """Those that can still be read."""
        by_data = collections.defaultdict[str, dict[str, list[Hit]]](lambda: collections.defaultdict(list))
        for hit in hits:
            location = self._location(hit.file, "its hits cannot be reranked")
            if str(location) not in self._sources:
                self._sources[str(location)] = open_source(location, quiet=True)
            by_data[str(location)][hit.image].append(hit)
        for where, named in by_data.items():
            for record in find_records(self._sources[where], named, (own[0].row for own in named.values())):
                with contextlib.suppress(BrokenExample):
                    if isinstance(picture := record.checked_content(), bytes):
                        yield from ((hit, picture) for hit in named[record.name])

    def _location(self, file: str, consequence: str) -> Location:
        if not (location := location_of(self.descriptions[self.paths.index(file)])):
            raise UserError(f"{file} does not record where its pictures are, so {consequence}.")
        return location

    def draw(self, hits: list[Hit], title: str, path: files.PathLike) -> None:
        """A contact sheet. The pictures come from the data that was embedded, and one that has gone leaves a gap."""
        from siglip_jax import plotting  # Matplotlib is slow to import.
        from siglip_jax.inference.thumbnails import GAP, thumbnails

        plotting.check_target(path)
        # The files of several shares have one data set between them, which is gone through once.
        locations = {hit.file: self._location(hit.file, "no sheet can be drawn") for hit in hits}
        pictures = dict[str, Any]()
        for location in locations.values():
            if str(location) not in pictures:
                names = {other.image for other in hits if locations[other.file] == location}
                pictures[str(location)] = thumbnails(location, names)
        shown = [pictures[str(locations[hit.file])].get(hit.image) for hit in hits]
        notes = [
            f"{rank}. "
            + (f"cosine {hit.score:.3f}" if hit.probability is None else f"match {hit.probability:.3f}")
            + f"\n{hit.image.rpartition('/')[2]}"
            + " (gone)" * (picture is None)
            for rank, (hit, picture) in enumerate(zip(hits, shown, strict=True), 1)
        ]
        plotting.draw_sheet(path, title, [GAP if picture is None else picture for picture in shown], notes)


def _by_logit(hits: list[Hit], logits: dict[int, float]) -> list[Hit]:
    """`logits` are by row. Hits that tie keep their order."""
    return [
        dataclasses.replace(hit, probability=float(sigmoid(np.array(logits[hit.row])))) if hit.row in logits else hit
        for hit in sorted(hits, key=lambda hit: -logits.get(hit.row, -np.inf))
    ]


def search(
    path: Paths,
    text: str | None = None,
    *,
    image: ImageLike | None = None,
    top: int = 10,
    name: Filter = None,
    label: Filter = None,
    model: ModelLike | None = None,
    sheet: files.PathLike | None = None,
    rerank: ModelLike | None = None,
    rerank_top: int | None = None,
) -> list[Hit]:
    """One query, in one file or several. For several queries, make an `Index` once."""
    paths = embedding_files(path)
    if sheet:
        outputs.check_replaceable(sheet, inputs=[*paths, image])
    index = Index(paths, model, rerank=rerank, rerank_top=rerank_top)
    hits = index.search(text, image=image, top=top, name=name, label=label)
    if sheet:
        index.draw(hits, "Closest to the query image" if text is None else f"“{text}”", sheet)
    return hits
