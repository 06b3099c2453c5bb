"""Parquet tables of image bytes, image paths or precomputed embeddings."""

import contextlib
import itertools
import posixpath
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from etils import epath

from siglip_jax import files, text
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.location import Location
from siglip_jax.data.records import (
    Record,
    ShardedSource,
    as_text,
    as_texts,
    match_fields,
    missing_field,
    short_hash,
)
from siglip_jax.data.regions import as_boxes
from siglip_jax.data.sources import splits
from siglip_jax.data.sources.shard_index import index_shards, listing_digest, map_shards
from siglip_jax.data.sources.table import ROLES, Table, collect_rows
from siglip_jax.errors import UserError

# The key under which `siglip embed` describes a file, and the newest version of that description.
METADATA_KEY = b"siglip_jax"
EMBEDDINGS_FORMAT_VERSION = 2
# The `kind` in the description of a file from `siglip generate`.
CAPTIONS_KIND = "captions"
# The optional column that has a list of embeddings for each row, one for each of its captions.
CAPTION_EMBEDDINGS = "caption_embeddings"


@contextlib.contextmanager
def open_file(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with files.open_binary(path, read_ahead=False) as file:
            # Arrow's own buffer streams a large row group, and stops at the end of a small one.
            yield pq.ParquetFile(file, buffer_size=files.REQUEST_BYTES, pre_buffer=False)
    except pa.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}).") from None


def embedding_model(schema: pa.Schema, path: str) -> dict[str, Any] | None:
    """What a file written by `siglip embed` says of itself."""
    if METADATA_KEY not in (schema.metadata or {}):
        return None
    description = text.parse_json(schema.metadata[METADATA_KEY], f"The description in {path}")
    if not isinstance(description, dict) or not isinstance(description.get("format_version"), int):
        raise UserError(f"The description in {path} is damaged. Embed the images again.")
    if description["format_version"] > EMBEDDINGS_FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer siglip-jax (format {description['format_version']}). Upgrade.")
    return description


def is_same_tower(first: str | None, second: str | None) -> bool:
    """Compares image fingerprints, of which an unknown one fits any. Format 1 recorded only their first part."""
    return not first or not second or first.startswith(second) or second.startswith(first)


def read_schema(path: str) -> pa.Schema:
    with open_file(path) as file:
        return file.schema_arrow


def holds_embeddings(path: str) -> bool:
    return "embedding" in read_schema(path).names


def holds_captioned_paths(path: str) -> bool:
    """Whether `siglip generate` wrote it, about pictures that are files."""
    schema = read_schema(path)
    is_captions = (embedding_model(schema, path) or {}).get("kind") == CAPTIONS_KIND
    return is_captions and "image" in schema.names and not _holds_bytes(schema.field("image").type)


def _holds_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _columns(location: Location, schema: pa.Schema) -> dict[str, str]:
    columns = match_fields(location, schema.names, (*ROLES, "embedding"))
    # Hugging Face's pictures are known by their type, whatever the column is called.
    structs = [field.name for field in schema if pa.types.is_struct(field.type) and "bytes" in field.type.names]
    if len(structs) == 1 and "image" not in location.options and not location.legacy:
        columns["image"] = structs[0]
    if not {"image", "embedding"} & columns.keys():
        raise missing_field(location, "image", schema.names)
    if "image" in columns and _holds_bytes(schema.field(columns["image"]).type):
        if "embedding" not in location.options:
            columns.pop("embedding", None)
        if columns["image"] in ("jpg", "png", "webp") and "status" in schema.names and not location.legacy:
            columns["status"] = "status"  # img2dataset keeps a row for each download that failed.
    if METADATA_KEY in (schema.metadata or {}) and "checksum" in schema.names:
        columns["checksum"] = "checksum"
    return columns


def kind_of(location: Location, path: str) -> str:
    """ "ours" for a file from `siglip embed`, "data" for other pictures or embeddings, or "table" for paths.

    A file with none of these is "other", or else "damaged".
    """
    try:
        schema = read_schema(path)
    except UserError:
        return "damaged"
    if METADATA_KEY in (schema.metadata or {}):
        return "ours"
    try:
        columns = _columns(location, schema)
    except UserError:
        return "other"
    return "data" if "embedding" in columns or _holds_bytes(schema.field(columns["image"]).type) else "table"


def read_paths(location: Location, path: str) -> Table:
    schema = read_schema(path)
    columns = _columns(location, schema)
    classes = _class_names(schema, columns, path)
    rows = ((f"row {number}", row) for number, row in enumerate(_rows(path, columns, classes), 1))
    return Table(collect_rows(path, rows), path, tuple(schema.names), classes)


def _class_names(schema: pa.Schema, columns: dict[str, str], path: str) -> tuple[str, ...]:
    """Hugging Face's exports store labels as numbers, with their names in the schema."""
    about = text.parse_json((schema.metadata or {}).get(b"huggingface", "{}"), f"The description in {path}")
    try:
        return tuple(map(str, about["info"]["features"][columns["label"]]["names"]))
    except (KeyError, TypeError):
        return ()


def _rows(
    path: str, columns: dict[str, str], classes: tuple[str, ...], row_group: int | None = None
) -> Iterator[dict[str, Any]]:
    with open_file(path) as file:
        if absent := set(columns.values()) - set(file.schema_arrow.names):
            raise UserError(f"{path} lacks the column {absent.pop()!r}, which the first file has.")
        groups = None if row_group is None else [row_group]
        for batch in file.iter_batches(128, groups, sorted(set(columns.values())), use_threads=False):
            values = {role: batch[name].to_pylist() for role, name in columns.items() if role != "embedding"}
            if "embedding" in columns:
                values["embedding"] = batch[columns["embedding"]].to_numpy(zero_copy_only=False)
            if classes:
                values["label"] = [classes[int(i)] if i in range(len(classes)) else None for i in values["label"]]
            yield from (dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True))


def _row_groups(path: str, wanted: dict[str, set[str]]) -> list[tuple[int, int, int, int]]:
    """(Wanted rows, number, first row, all rows) of each row group. `wanted` has the values to keep, by column."""

    def count(group: int) -> int:
        table = file.read_row_group(group, list(wanted))
        for name, values in wanted.items():
            table = table.filter(pc.is_in(table[name].cast(pa.string()), pa.array(values, pa.string())))
        return len(table)

    with open_file(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        counts = (
            list(map(count, range(len(sizes)))) if wanted and wanted.keys() <= set(file.schema_arrow.names) else sizes
        )
    return list(zip(counts, range(len(sizes)), itertools.accumulate(sizes, initial=0), sizes, strict=False))


def _split_names(path: str, column: str) -> set[str]:
    with open_file(path) as file:
        table = file.read([column])
    return set(pc.unique(table[column].cast(pa.string())).drop_null().to_pylist()) if table.num_columns else set()


class ParquetSource(ShardedSource):
    layout = "Parquet files"

    def __init__(self, location: Location, shards: list[files.File], index_folder: epath.Path) -> None:
        super().__init__(location)
        self._paths = [shard.path for shard in shards]
        schema = read_schema(self._paths[0])
        self._columns = columns = _columns(location, schema)
        # By role, the values of the rows that are read.
        self._wanted = {"status": {"success"}} if "status" in columns else {}
        if "split" in columns:
            names = set().union(*map_shards(lambda shard: _split_names(shard.path, columns["split"]), shards))
            if chosen := splits.choose_in_column(location, names):
                self.split, self._wanted["split"] = "+".join(sorted(chosen)), chosen
        wanted = {columns[role]: values for role, values in self._wanted.items()}
        key = "parquet", {name: sorted(values) for name, values in wanted.items()}
        units = index_shards(shards, lambda shard: _row_groups(shard.path, wanted), index_folder, depends_on=key)
        self._units = units[units[:, 1] > 0]
        self.unit_sizes, self.total_bytes = self._units[:, 1], sum(shard.size for shard in shards)
        self.size, self.folder = int(self.unit_sizes.sum()), posixpath.dirname(self._paths[0])
        left_out = "failed downloads" if "status" in columns else "rows outside that split"
        self.passed_over[left_out] = int(units[:, -1].sum()) - self.size
        self.fields, self.classes = tuple(schema.names), _class_names(schema, columns, self._paths[0])
        self.declares_classes = bool(self.classes)
        first = list(itertools.islice(self, 128))
        self.has_captions = any(record.captions for record in first)
        self.has_labels = any(record.label for record in first)
        self.contents = files.digest(listing_digest(shards), [record.captions for record in first])
        if "embedding" in columns and first:
            self.embedding_dim = max(len(record.image) for record in first)
            self.embedding_model = self._maker(shards)

    def _maker(self, shards: list[files.File]) -> dict[str, Any] | None:
        makers = map_shards(lambda shard: embedding_model(read_schema(shard.path), shard.path), shards)
        known = [(path, maker) for path, maker in zip(self._paths, makers, strict=True) if maker]
        for path, maker in () if self.location.legacy else known:
            if not is_same_tower(maker.get("image_fingerprint"), known[0][1].get("image_fingerprint")):
                raise UserError(f"{known[0][0]} and {path} were made by different models. Embed them with one.")
        return makers[0]

    def paths(self) -> list[str]:
        return self._paths

    def identity(self, record: Record) -> Hashable | None:
        if isinstance(record.image, np.ndarray):
            # Two files may use one name for different pictures.
            return record.name if self.location.legacy else (record.name, record.picture_key())
        return record.name if self.embedding_dim or isinstance(record.image, str) else short_hash(record.image)

    def read(self, unit: int, start: int = 0) -> Iterator[Record]:
        shard, _, row_group, first_row, _ = self._units[unit].tolist()
        path = self._paths[shard]
        rows = (
            (number, row)
            for number, row in enumerate(_rows(path, self._columns, self.classes, row_group), first_row + 1)
            if all(str(row[role]) in values for role, values in self._wanted.items())
        )
        for number, row in itertools.islice(rows, start, None):
            name, image = f"{posixpath.basename(path)}, row {number}", row.get("image")
            try:
                if "embedding" in row:
                    name, image = image if isinstance(image, str) else name, self._embedding(row["embedding"])
                elif isinstance(image, dict) and image.get("path") and not image.get("bytes"):
                    name = image["path"]
                    image = posixpath.join(self.location.options.get("images", posixpath.dirname(path)), name)
                elif isinstance(image, dict):
                    image = image.get("bytes")
                texts = as_texts(row.get("caption")), as_text(row.get("label")), as_text(row.get("group"))
                yield Record(
                    name,
                    b"" if image is None else image,
                    *texts,
                    checksum=row.get("checksum"),
                    boxes=as_boxes(row.get("boxes")),
                )
            except BrokenExample as error:
                yield Record(name, problem=str(error))

    def _embedding(self, values: Any) -> np.ndarray:
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "fi" or not np.isfinite(values).all():
            raise BrokenExample("its embedding is not a list of finite numbers")
        if self.embedding_dim not in (None, len(values)):
            raise BrokenExample(f"its embedding has {len(values)} numbers, and the others have {self.embedding_dim}")
        return values.astype(np.float32)
