"""A table of image paths, held in Arrow arrays. Rows with the same image are one record."""

import dataclasses
import hashlib
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath

from siglip_jax import files
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.location import Location
from siglip_jax.data.records import ListedSource, Record, as_text, as_texts, short_hash
from siglip_jax.data.regions import as_boxes
from siglip_jax.data.sources import splits
from siglip_jax.errors import UserError

ROLES = ("image", "caption", "label", "group", "split", "boxes")
_SCHEMA = pa.schema([(role, pa.large_string()) for role in ROLES])


@dataclasses.dataclass
class Table:
    """One file's rows, one caption to a row."""

    rows: pa.Table
    path: str
    fields: tuple[str, ...]
    classes: tuple[str, ...] = ()
    layout: str = "a table"
    # Whether the format keeps its pictures in a folder of their own, as COCO does.
    lies_apart: bool = False

    @property
    def holds_conversations(self) -> bool:
        return "conversation" in self.rows.column_names

    def image_folder(self, location: Location) -> str:
        """Where the image paths start: beside the table, or else in a folder with one of the usual names."""
        here = posixpath.dirname(self.path)
        if "images" in location.options or (location.legacy and not self.lies_apart):
            return location.options.get("images", here)
        split = re.sub(r"^.*_|\.\w+$", "", posixpath.basename(self.path))
        usual = [split, f"images/{split}", ""] if self.lies_apart else ["", split]
        usual += ["images", "Images", "Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images", "flickr30k_images"]
        folders = [posixpath.join(root, name).rstrip("/") for name in usual for root in (here, posixpath.dirname(here))]
        if "filepath" in self.fields:  # open_clip's paths start at the working folder.
            folders.append(str(Path.cwd()))
        names = pc.unique(self.rows["image"].drop_null()[:100]).to_pylist()[:20]
        for folder in folders:
            if not names or any(_exists(folder, name) for name in names):
                return folder
        if self.lies_apart:
            raise UserError(f"{self.path}: cannot find its images, such as {names[0]}. End DATA with #images=FOLDER.")
        return here


def image_name(written: str) -> str:
    if files.is_remote(written):
        return written
    if "://" in written:
        raise BrokenExample(f"{written} is a URL. Download the images first, with img2dataset for one")
    return posixpath.normpath(written.replace("\\", "/")) if "\\" in written or "./" in written else written


def image_path(folder: str | None, name: str) -> str:
    return name if files.is_remote(name) else posixpath.join(folder or "/", name)


def _exists(folder: str, name: str) -> bool:
    path = image_path(folder, name)
    return epath.Path(path).exists() if files.is_remote(path) else bool(files.File.local(path).stamp)


def collect_rows(path: str, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> pa.Table:
    """Checks (place in the file, values by role) pairs and packs them, a bounded number at a time."""

    def flatten() -> Iterable[tuple[str | None, ...]]:
        for place, row in rows:
            try:
                image, label, group = as_text(row.get("image")), as_text(row.get("label")), as_text(row.get("group"))
                captions, split = as_texts(row.get("caption")), as_text(row.get("split"))
                image = image and image_name(image)
            except BrokenExample as error:
                raise UserError(f"{path}, {place}: {error}.") from None
            if not image and not (any(captions) or label or group):
                continue
            if not image:
                raise UserError(f"{path}, {place}: the image is not named. Fill it in, or delete the row.")
            for caption in captions or (None,):
                box = next(iter(as_boxes(row.get("boxes"))), None)
                yield image, *map(plain_spaces, (caption, label, group, split)), box

    flat, batches = iter(flatten()), []
    while chunk := list(itertools.islice(flat, 16_384)):
        batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=_SCHEMA))
    return pa.Table.from_batches(batches, _SCHEMA)


def plain_spaces(text: str | None) -> str | None:
    """Without the no-break spaces of text pasted from a page."""
    return text and text.replace("\xa0", " ")


class TableSource(ListedSource):
    def __init__(self, location: Location, tables: list[Table], *, has_split_folders: bool = False) -> None:
        super().__init__(location)
        tables = self._of_split(tables, has_split_folders)
        folders = self._locate(tables)
        rows = (
            pa.concat_tables(
                _under(table.rows, folder[len(str(self.folder)) + 1 :])
                for table, folder in zip(tables, folders, strict=True)
            )
            .drop_columns("split")
            .combine_chunks()
        )
        self.size = len(rows)
        if not self.size:
            return
        encoded = pc.dictionary_encode(rows["image"].chunk(0))
        owners = encoded.indices.to_numpy()
        self._names = encoded.dictionary
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(owners))])
        rows = rows.drop_columns("image").take(np.argsort(owners, kind="stable"))
        self._columns = {
            role: rows[role].combine_chunks() for role in rows.column_names if rows[role].null_count < len(rows)
        }
        self.size, self.fields = len(self._names), tables[0].fields
        self.has_captions, self.has_labels = "caption" in self._columns, "label" in self._columns
        if self.has_labels:
            self.declares_classes = bool(tables[0].classes)
            self.classes = tables[0].classes or tuple(sorted(pc.unique(rows["label"]).drop_null().to_pylist()))
        contents = hashlib.sha256(self._starts.data)
        for column in (self._names, *(own for role, own in self._columns.items() if role != "boxes")):
            _, offsets, text = column.buffers()
            contents.update(pc.binary_length(column).fill_null(-1).to_numpy())
            contents.update(text[: np.frombuffer(offsets, np.int64)[len(column)]])
        self.contents = files.digest(contents.hexdigest(), self._sample_of_files())

    def _locate(self, tables: list[Table]) -> list[str]:
        """The folder where each table's paths start."""
        folders = [table.image_folder(self.location) for table in tables]
        self.folder = files.common_folder([f"{folder}/" for folder in folders])
        self.tables, self.layout = [table.path for table in tables], tables[0].layout
        if folders[0] != posixpath.dirname(tables[0].path):
            self.layout += f" of the pictures in {folders[0]}"
        return folders

    def _of_split(self, tables: list[Table], has_split_folders: bool) -> list[Table]:
        """A row's split is in the column `split`; in an imagefolder, it may be the picture's top folder."""
        columns = [table.rows["split"] for table in tables]
        if has_split_folders and all(column.null_count == len(column) for column in columns):
            tops = [pc.replace_substring_regex(table.rows["image"], "(?s)/.*|^[^/]*$", "") for table in tables]
            columns = tops if splits.are_splits(_distinct(tops)) else columns
        if not (chosen := splits.choose_in_column(self.location, _distinct(columns))):
            return tables
        self.split, wanted = "+".join(sorted(chosen)), pa.array(chosen, pa.large_string())
        if self.location.options["split"].lower() == "all":
            return tables
        kept = [
            dataclasses.replace(table, rows=table.rows.filter(pc.is_in(column, wanted)))
            for table, column in zip(tables, columns, strict=True)
        ]
        self.passed_over["rows outside that split"] = sum(len(t.rows) for t in tables) - sum(len(t.rows) for t in kept)
        return kept

    def paths(self) -> Iterator[str]:
        yield from (image_path(self.folder, name.as_py()) for name in self._names)

    def _sample_of_files(self) -> list[str | None]:
        """Tells apart data sets that differ only in their pictures, without reading them all."""

        def read(index: int) -> str | None:
            try:
                return short_hash(self[index].content()).hex()
            except BrokenExample:
                return None

        return [read(index) for index in range(0, self.size, -(-self.size // 16))]

    def __getitem__(self, index: int) -> Record:
        name, rows = self._names[index].as_py(), slice(self._starts[index], self._starts[index + 1])
        values = {
            role: [value for value in column[rows].to_pylist() if value is not None]
            for role, column in self._columns.items()
        }
        labels = sorted(set(values.get("label", ())))
        return Record(
            name,
            image_path(self.folder, name),
            tuple(values.get("caption", ())),
            label=labels[0] if labels else None,
            group=next(iter(values.get("group", ())), None),
            boxes=tuple(dict.fromkeys(values.get("boxes", ()))),
            problem=f"has several labels ({', '.join(labels)})" if len(labels) > 1 and not self.has_captions else None,
        )


def _distinct(columns: list[pa.ChunkedArray]) -> set[str]:
    return {value for column in columns for value in pc.unique(column).to_pylist() if value}


def _under(rows: pa.Table, subfolder: str) -> pa.Table:
    if not subfolder:
        return rows
    return rows.set_column(
        0, "image", pc.replace_substring_regex(rows["image"], "^([^/])", subfolder.replace("\\", "\\\\") + r"/\1")
    )
