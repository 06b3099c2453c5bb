"""What a teacher needs of each example: its own pixels and tokens, or the embeddings that it made earlier."""

import dataclasses
import posixpath
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from siglip_jax import files
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.order import Draw
from siglip_jax.data.pictures import Pictures
from siglip_jax.data.records import Record, Source, short_hash
from siglip_jax.data.sources.parquet import CAPTION_EMBEDDINGS, open_file
from siglip_jax.data.vector_table import VectorTable
from siglip_jax.errors import UserError


def holds_captions(source: Source) -> bool:
    return CAPTION_EMBEDDINGS in source.fields


def _name_key(name: str) -> bytes:
    """Of the file's name alone, since a picture in a shard has lost its folder and suffix."""
    return short_hash(files.stem(posixpath.basename(name)).encode())


class StoredEmbeddings:
    """A picture is found by its checksum, or by its name in a file that has none. A caption is found by its text."""

    def __init__(self, source: Source) -> None:
        assert source.embedding_dim
        self._where, self._by_checksum = source.location.where, "checksum" in source.fields
        self._images = VectorTable(self._image_entries(source), source.embedding_dim)
        if self._images.has_repeats and not self._by_checksum:
            raise UserError(f"{self._where} has no checksums, and its names repeat. Make it with `siglip embed`.")
        self._texts = VectorTable(_text_entries(source), source.embedding_dim) if holds_captions(source) else None

    def _image_entries(self, source: Source) -> Iterator[tuple[list[bytes], np.ndarray]]:
        return (([self._key(record)], np.asarray(record.content())) for record in source)

    def _key(self, record: Record) -> bytes:
        return record.picture_key() if self._by_checksum else _name_key(record.name)

    def __call__(self, record: Record, caption: str) -> dict[str, np.ndarray]:
        found = {"image": self._images.get(self._key(record))}
        if self._texts:
            found["text"] = self._texts.get(short_hash(caption.encode(errors="ignore")))
        if lacking := [side for side, vector in found.items() if vector is None]:
            raise BrokenExample(f"{record.name}: {self._where} has no embedding of its {lacking[0]}")
        return {f"teacher_{side}": np.asarray(vector) for side, vector in found.items()}


def _text_entries(source: Source) -> Iterator[tuple[list[bytes], np.ndarray]]:
    for path in source.paths():
        with open_file(path) as file:
            for batch in file.iter_batches(1024, columns=["caption", CAPTION_EMBEDDINGS]):
                captions, vectors = batch["caption"].flatten().to_pylist(), batch[CAPTION_EMBEDDINGS].flatten()
                values = vectors.flatten().cast(pa.float32()).to_numpy(zero_copy_only=False)
                if len(values) != len(captions) * (source.embedding_dim or 0) or not np.isfinite(values).all():
                    raise UserError(f"{path} must have one finite embedding in {CAPTION_EMBEDDINGS} for each caption.")
                yield [short_hash(caption.encode()) for caption in captions], values


@dataclasses.dataclass(frozen=True)
class TeacherInputs:
    """Makes a row's "teacher_image" and "teacher_text"."""

    stored: StoredEmbeddings | None = None
    pictures: Pictures | None = None
    tokenize: Callable[[Sequence[str]], np.ndarray] | None = None

    def __call__(self, position: int, draw: Draw, record: Record, caption: str) -> dict[str, np.ndarray]:
        found = self.stored(record, caption) if self.stored else {}
        if self.pictures:
            found["teacher_image"] = self.pictures(position, draw, record)[0][0]
        if self.tokenize:
            found["teacher_text"] = self.tokenize([caption])[0]
        return found
