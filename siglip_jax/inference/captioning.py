"""`siglip generate MODEL DATA`: captions a whole data set into a table that training reads."""

import dataclasses
import itertools
import json
import logging
import posixpath
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from siglip_jax import files, outputs, text
from siglip_jax.data.conversations import Messages
from siglip_jax.data.records import ListedSource, Record, Source, find_problems
from siglip_jax.data.sampling import chunks
from siglip_jax.data.sources import open_source, parquet
from siglip_jax.errors import UserError
from siglip_jax.inference.embeddings import description_of
from siglip_jax.inference.generate import as_generator, sampling_in
from siglip_jax.inference.vlm import SEEDS
from siglip_jax.progress import progress
from siglip_jax.storage.models import ModelLike

_COLUMNS = {"caption": pa.string(), "finished": pa.bool_(), "label": pa.string(), "group": pa.string()}
# As Hugging Face's data sets hold a picture.
_PICTURE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
_IMAGES_PER_DEVICE = 32
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Captioned:
    path: str
    num_images: int
    num_captions: int
    # Captions that the token limit has cut off.
    num_unfinished: int
    # What was wrong with each image that has no row.
    skipped: list[str]


def caption(
    model: ModelLike,
    data: files.PathLike,
    out: files.PathLike,
    prompt: Messages | None = None,
    *,
    dtype: str = "auto",
    **options: Any,
) -> Captioned:
    """Writes a row for each image of DATA and each sample, in order. The options are those of `generate`."""
    sampling, path = sampling_in(options), files.absolute(out)
    if files.suffix(str(path)) != "parquet":
        raise UserError(f"The captions are written as Parquet, so end the name {path.name} with .parquet.")
    source = open_source(data)
    if source.embedding_dim:
        raise UserError(f"{source.location.where} holds embeddings, and a caption is written from the picture.")
    outputs.check_replaceable(
        path,
        inputs=itertools.chain([source.location.where], source.paths()),
        is_ours=lambda path: description_of(path).get("kind") == parquet.CAPTIONS_KIND,
    )
    generator, folder = as_generator(model, dtype), posixpath.dirname(str(path))
    description = {"format_version": 1, "kind": parquet.CAPTIONS_KIND, "model": generator.reference, "prompt": prompt}
    description |= {"options": options, "data": str(source.location), "data_fingerprint": source.fingerprint}
    # A picture inside a shard has no path to be named by, so the table holds it.
    by_path = isinstance(source, ListedSource) and isinstance(next(_pictures(source), Record("")).image, str)
    schema = pa.schema(
        {"image": pa.string() if by_path else _PICTURE} | _COLUMNS,
        {parquet.METADATA_KEY: json.dumps(description, default=str)},
    )
    skipped, images, captions, unfinished = list[str](), 0, 0, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.draft(path) as file, pq.ParquetWriter(file, schema) as writer, progress("Writing", source.size) as show:
        for chunk in chunks(_pictures(source), _IMAGES_PER_DEVICE * generator.mesh.size):
            records = _usable(chunk, skipped, by_path=by_path)
            # An image's seed depends on its number alone, so the samples do not depend on how images are batched.
            seeded = options | {"seed": (sampling.seed + images) % SEEDS}
            pictures: list[Any] = [[record.content()] for record in records]
            answers = generator.generate_batch(pictures, [prompt] * len(records), **seeded) if records else []
            rows = [
                (_image_cell(record, folder, by_path=by_path), own.text, own.finished, record.label, record.group)
                for record, samples in zip(records, answers, strict=True)
                for own in samples
            ]
            writer.write_table(pa.Table.from_pylist([dict(zip(schema.names, r, strict=True)) for r in rows], schema))
            images, captions = images + len(records), captions + len(rows)
            unfinished += sum(not row[2] for row in rows)
            show(images + len(skipped))
        if not images:
            raise UserError(f"None of the images could be read. The first: {next(iter(skipped), 'there is none')}.")
    return Captioned(str(path), images, captions, unfinished, skipped)


def _pictures(source: Source) -> Iterator[Record]:
    """Each once, though the data may have a row for each of its captions."""
    seen = set()
    for record in source:
        identity = None if record.problem else source.identity(record)
        if not record.is_text_only and (identity is None or identity not in seen):
            seen.add(identity)
            yield record


def _usable(records: list[Record], skipped: list[str], *, by_path: bool) -> list[Record]:
    """Adds the problems of the others to `skipped`."""
    problems = find_problems(records)
    for number, record in enumerate(records):
        if by_path and not problems[number] and (name := text.readable_name(str(record.image))) != record.image:
            problems[number] = f"{name}: its path is not UTF-8, so a table cannot name it"
    for problem in filter(None, problems):
        log.warning("No caption for %s", problem)
        skipped.append(problem)
    return [record for record, problem in zip(records, problems, strict=True) if not problem]


def _image_cell(record: Record, folder: str, *, by_path: bool) -> Any:
    """A path below the table's folder is relative to it, so that the two can be moved together."""
    return str(record.image).removeprefix(f"{folder}/") if by_path else {"bytes": record.content(), "path": record.name}
