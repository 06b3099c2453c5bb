"""Any Python object with `__len__` and `__getitem__` whose rows are dicts, such as a Hugging Face or Grain data set."""

import contextlib
import dataclasses
import io
import os
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from siglip_jax import files
from siglip_jax.data.images import BrokenExample, decode
from siglip_jax.data.location import Location
from siglip_jax.data.records import ListedSource, Record, as_text, as_texts, match_fields, short_hash
from siglip_jax.data.regions import as_boxes
from siglip_jax.data.sources.conversations import conversation_record, holds_conversations, messages_in
from siglip_jax.errors import UserError

_NAME = "the Python data set"
_SAMPLE = 32


class PythonRows(ListedSource):
    layout = "rows"

    def __init__(self, rows: Any) -> None:
        super().__init__(Location(_NAME))
        if not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")) or (
            isinstance(rows, Mapping) and 0 not in rows
        ):
            advice = f" Choose one of: {', '.join(map(str, list(rows)[:5]))}." if isinstance(rows, Mapping) else ""
            raise UserError(
                f"A data set needs a length and rows by number, which this {type(rows).__name__} lacks.{advice}"
            )
        self._rows, self.size = rows, len(rows)
        if not 0 < self.size < sys.maxsize:
            raise UserError(f"{_NAME} is {'endless. Give it without repeating it' if self.size else 'empty'}.")
        numbers = np.unique(np.linspace(0, self.size - 1, _SAMPLE).astype(int)).tolist()
        sample = [row for row in map(self._row, numbers) if isinstance(row, Mapping)]
        self.fields = tuple(dict.fromkeys(str(name) for row in sample for name in row))
        self._names = match_fields(
            self.location, self.fields, ("image", "embedding", "caption", "label", "group", "boxes")
        )
        self._image = self._names.get("embedding") or self._names.get("image")
        self.has_conversations = any(holds_conversations(self.location, row) for row in sample)
        if not (self._image or self.has_conversations):
            raise UserError(f'Each row of {_NAME} needs an "image". Found: {", ".join(self.fields) or "none"}.')
        self.has_captions, self.has_labels = "caption" in self._names, "label" in self._names
        if "embedding" in self._names:
            self.embedding_dim = next((np.size(row[str(self._image)]) for row in sample if self._image in row), None)
        if names := getattr(getattr(rows, "features", {}).get(self._names.get("label")), "names", None):
            self.classes, self.declares_classes = tuple(names), True  # Hugging Face's ClassLabel.
        self.contents, again = (files.digest([_summary(self[number]) for number in numbers]) for _ in range(2))
        if self.contents != again:
            raise UserError(
                f"{_NAME} gives another row each time that it is asked, so the run could not be repeated or resumed. "
                "Leave random changes to data.augment, or seed them by the row's number."
            )

    def _row(self, index: int) -> Mapping[str, Any] | str:
        """Or why there is none."""
        try:
            row = self._rows[index]
        except (Image.UnidentifiedImageError, Image.DecompressionBombError, FileNotFoundError) as error:
            return f"cannot be read ({type(error).__name__})"
        except OSError as error:
            if type(error) is not OSError or error.errno:  # Pillow's, for a file that is cut short, has no number.
                raise
            return f"cannot be decoded ({error})"
        if row is None:
            return "is None"
        if not isinstance(row, Mapping):
            raise UserError(
                f'A row of {_NAME} is a dict such as {{"image": ..., "caption": ...}}, not a {type(row).__name__}.'
            )
        return row

    def __getitem__(self, index: int) -> Record:
        name, row = f"row {index}", self._row(index)
        if isinstance(row, str):
            return Record(name, problem=row)
        caption, label, group = (_plain(row.get(self._names.get(role, ""))) for role in ("caption", "label", "group"))
        if self.classes and isinstance(label, int):
            label = self.classes[label] if 0 <= label < len(self.classes) else None
        pictures = self._image, *["images"] * self.has_conversations
        extras = {str(key): _numbers(value) for key, value in row.items() if key not in pictures}
        numbers = {key: value for key, value in extras.items() if value is not None}
        try:
            if self.has_conversations:
                record = conversation_record(name, messages_in(row), self._pictures(row), as_text(group))
                return dataclasses.replace(record, extras=numbers)
            return Record(
                name,
                self._content(row.get(str(self._image))),
                as_texts(caption),
                as_text(label),
                as_text(group),
                boxes=as_boxes(row.get(self._names.get("boxes", ""))),
                extras=numbers,
            )
        except BrokenExample as error:
            return Record(name, problem=str(error))

    def _pictures(self, row: Mapping[str, Any]) -> list[Any]:
        """A conversation's, of which there may be any number."""
        images: Any = next((row[key] for key in (self._image or "image", "images") if row.get(key) is not None), [])
        return [self._content(own) for own in (images if isinstance(images, list | tuple) else [images])]

    def _content(self, image: Any) -> bytes | str | np.ndarray:
        if self.embedding_dim:
            vector = _numbers(image)
            if vector is None or vector.shape != (self.embedding_dim,) or not np.isfinite(vector).all():
                raise BrokenExample(f"its embedding is not {self.embedding_dim} finite numbers")
            return vector.astype(np.float32)
        if isinstance(image, Mapping):  # As Hugging Face keeps a picture that it has not decoded.
            image = image.get("bytes") or image.get("path")
        if image is None:
            raise BrokenExample("has no image")
        if isinstance(image, bytes | str | os.PathLike):
            return image if isinstance(image, bytes) else str(files.absolute(image))
        if not isinstance(image, Image.Image):
            image = np.asarray(image)
            if image.dtype != np.uint8 or image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
                raise UserError(
                    f"An image in {_NAME} is a PIL image, a path, encoded bytes, or uint8 of shape "
                    f"(height, width, 3); not {image.dtype} of shape {image.shape}. Training normalises it."
                )
            image = image[..., 0] if image.shape[2:] == (1,) else image
        # Records hold encoded pictures, and this format is just the pixels.
        decode(image).save(encoded := io.BytesIO(), "PPM")
        return encoded.getvalue()

    def identity(self, record: Record) -> Hashable | None:
        return record.image if isinstance(record.image, str) else None if record.problem else record.picture_key()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers(value: Any) -> np.ndarray | None:
    with contextlib.suppress(ValueError, TypeError):
        if not isinstance(value, str | bytes | Image.Image) and (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    return None


def _summary(record: Record) -> list[Any]:
    extras = {name: short_hash(array.tobytes()).hex() for name, array in (record.extras or {}).items()}
    try:
        return [record.picture_key().hex(), record.captions, record.label, record.group, extras, *record.turns]
    except BrokenExample:
        return []
