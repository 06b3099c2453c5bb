"""`siglip embed`: a data set's image embeddings in a Parquet file, written resumably and in bounded memory."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from siglip_jax import files
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.records import ListedSource, Record, Source
from siglip_jax.data.sources import open_source, parquet
from siglip_jax.errors import UserError
from siglip_jax.inference.loading import as_model
from siglip_jax.inference.model import Model
from siglip_jax.progress import progress

# Images in one part: about what a restart may have to repeat, and one row group of the result.
_PART_ROWS = 1024
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EmbedResult:
    path: str
    num_images: int
    embedding_dim: int
    # What was wrong with each image that was left out.
    skipped: list[str]


def embed(
    model: Model | files.PathLike, data: files.PathLike, out: files.PathLike, *, overwrite: bool = False
) -> EmbedResult:
    """Writes a row for each image of DATA. The same call goes on from where an interrupted one got to."""
    source, path = open_source(data), files.absolute(out)
    if source.embedding_dim:
        raise UserError(f"{data} already holds embeddings, not pictures.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out takes a file name, such as embeddings.parquet.")
    model = as_model(model, "image")
    assert model.stored
    description = {
        "format_version": parquet.EMBEDDINGS_FORMAT_VERSION,
        "model": model.stored.reference,
        "image_fingerprint": model.stored.image_fingerprint,
        "data": str(source.location),
        "data_fingerprint": source.fingerprint,
    }
    job = {key: description[key] for key in ("image_fingerprint", "data_fingerprint")}
    if path.exists() and not overwrite and not job.items() <= _description_of(path).items():
        raise UserError(
            f"{path} exists, and is not from this model and data. Choose another --out, or add --overwrite."
        )
    parts = path.parent / f".{path.name}.{files.digest(job)}.parts"
    if overwrite or not path.exists():
        parts.mkdir(parents=True, exist_ok=True)
        _join(_write_parts(model, source, parts), path, description)
    if parts.exists():
        parts.rmtree()
    with parquet.open_file(str(path)) as file:
        skipped = json.loads(file.metadata.metadata[b"siglip_jax_skipped"])
        return EmbedResult(str(path), file.metadata.num_rows, model.description.architecture.embed_dim, skipped)


def _description_of(path: epath.Path) -> dict[str, Any]:
    try:
        with parquet.open_file(str(path)) as file:
            return parquet.embedding_model(file.schema_arrow, str(path)) or {}
    except UserError:
        return {}


def _images_from(source: Source, start: int) -> Iterator[tuple[int, Record]]:
    """(Records read so far, image). Neighbouring rows that hold the same image become one."""
    records = (
        map(source.__getitem__, range(start, source.size))
        if isinstance(source, ListedSource)
        else itertools.islice(source, start, None)
    )
    for _, group in itertools.groupby(
        enumerate(records, start + 1), lambda row: (not row[1].problem and source.identity(row[1])) or row[0]
    ):
        numbers, rows = zip(*group, strict=True)
        yield (
            numbers[-1],
            dataclasses.replace(rows[0], captions=tuple(caption for row in rows for caption in row.captions)),
        )


def _write_parts(model: Model, source: Source, folder: epath.Path) -> list[epath.Path]:
    """Each part is named for the number of records that are done with it."""
    parts = sorted(folder.glob("[0-9]*.parquet"))
    done = int(parts[-1].stem) if parts else 0
    remaining = _images_from(source, done)
    with progress("Embedding", source.size, done=done) as show:
        while done < source.size:
            table, done = _embed_part(model, source, itertools.islice(remaining, _PART_ROWS), show)
            pq.write_table(table, buffer := pa.BufferOutputStream())
            parts.append(folder / f"{done:015d}.parquet")
            files.write_atomically(parts[-1], buffer.getvalue().to_pybytes())
    return parts


def _embed_part(model: Model, source: Source, images: Iterator[tuple[int, Record]], show: Any) -> tuple[pa.Table, int]:
    rows: list[Record] = []
    problems: dict[int, str] = {}
    preprocessing, done = model.preprocessing, 0

    def numbered() -> Iterator[tuple[int, Record]]:
        nonlocal done
        for done, record in images:
            show(done)
            rows.append(dataclasses.replace(record, image=b""))
            yield len(rows) - 1, record

    def pixels(item: tuple[int, Record]) -> np.ndarray:
        try:
            return preprocessing.pixels(item[1].content(), item[1].name)
        except BrokenExample as error:
            log.warning("Left out %s", error)
            problems[item[0]] = str(error)
            return np.zeros((preprocessing.resolution, preprocessing.resolution, 3), np.uint8)

    vectors = model.encode_pixels(numbered(), pixels)
    columns = {
        "image": pa.array([row.name for row in rows], pa.string()),
        "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        "caption": pa.array([row.captions for row in rows], pa.list_(pa.string())),
        "label": pa.array([row.label for row in rows], pa.string()),
        "group": pa.array([row.group for row in rows], pa.string()),
    }
    table = pa.table(columns, metadata={"skipped": json.dumps([problems[row] for row in sorted(problems)])})
    return table.filter([row not in problems for row in range(len(rows))]), done


def _join(parts: list[epath.Path], path: epath.Path, description: dict[str, Any]) -> None:
    def read(part: epath.Path, columns: list[str]) -> pa.Table:
        return pq.read_table(pa.BufferReader(part.read_bytes()), columns=columns)

    used, skipped, total = set[str](), list[str](), 0
    for part in parts:
        table = read(part, ["label", "group"])
        used |= {name for name in table.column_names if table[name].null_count < len(table)}
        skipped, total = skipped + json.loads(table.schema.metadata[b"skipped"]), total + len(table)
    if not total:
        raise UserError(f"None of the images could be read. The first: {skipped[0]}.")
    columns = ["image", "embedding", "caption", *sorted(used)]
    schema = read(parts[0], columns).schema.with_metadata({parquet.METADATA_KEY: json.dumps(description)})
    draft = path if files.is_remote(path) else parts[0].parent / "whole"
    # Embeddings neither repeat nor compress.
    with draft.open("wb") as file, pq.ParquetWriter(file, schema, compression="none", use_dictionary=False) as writer:
        for part in parts:
            writer.write_table(read(part, columns))
        writer.add_key_value_metadata({"siglip_jax_skipped": json.dumps(skipped)})
    if draft != path:
        Path(draft).replace(path)
