"""Search by text or by image in files of embeddings."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import ArrayLike

from siglip_jax import files, outputs
from siglip_jax.data.images import ImageLike
from siglip_jax.data.sources import parquet
from siglip_jax.errors import UserError
from siglip_jax.inference.collection import Collection, Filter, Hit, Paths, embedding_files
from siglip_jax.inference.dual_encoder import DualEncoderModel, check_finite
from siglip_jax.inference.loading import load
from siglip_jax.storage.models import ModelLike, open_model


class Index(Collection):
    """Files from `siglip embed`, with their model. `model` is needed only if the one that made them has moved."""

    def __init__(self, path: Paths, model: ModelLike | None = None) -> None:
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
        if texts is not None:
            vectors = check_finite(self._model("text").encode_texts(texts))
        elif images is not None:
            vectors = check_finite(self._model("image").encode_images(images))
        assert vectors is not None
        return self.nearest(vectors, top=top, name=name, label=label)

    def draw(self, hits: list[Hit], title: str, path: files.PathLike) -> None:
        """A contact sheet. The pictures come from the data that was embedded, and one that has gone leaves a gap."""
        from siglip_jax import plotting  # Matplotlib is slow to import.
        from siglip_jax.inference.thumbnails import GAP, location_of, thumbnails

        plotting.check_target(path)
        # The files of several shares have one data set between them, which is gone through once.
        locations = {file: location_of(own) for file, own in zip(self.paths, self.descriptions, strict=True)}
        pictures = dict[str, Any]()
        for hit in hits:
            if not (location := locations[hit.file]):
                raise UserError(f"{hit.file} does not record where its pictures are, so no sheet can be drawn.")
            if str(location) not in pictures:
                names = {other.image for other in hits if locations[other.file] == location}
                pictures[str(location)] = thumbnails(location, names)
        shown = [pictures[str(locations[hit.file])].get(hit.image) for hit in hits]
        notes = [
            f"{rank}. cosine {hit.score:.3f}\n{hit.image.rpartition('/')[2]}" + " (gone)" * (picture is None)
            for rank, (hit, picture) in enumerate(zip(hits, shown, strict=True), 1)
        ]
        plotting.draw_sheet(path, title, [GAP if picture is None else picture for picture in shown], notes)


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
) -> list[Hit]:
    """One query, in one file or several. For several queries, make an `Index` once."""
    paths = embedding_files(path)
    if sheet:
        outputs.check_replaceable(sheet, inputs=[*paths, image])
    index = Index(paths, model)
    hits = index.search(text, image=image, top=top, name=name, label=label)
    if sheet:
        index.draw(hits, "Closest to the query image" if text is None else f"“{text}”", sheet)
    return hits
