"""`siglip score`: how well each caption of a data set fits its image."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from siglip_jax import files, outputs
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.records import Record, Source
from siglip_jax.data.sampling import chunks, map_in_threads
from siglip_jax.data.sources import open_source, parquet
from siglip_jax.errors import UserError
from siglip_jax.evaluation.thresholds import Bin, CosineCounts, Threshold
from siglip_jax.inference.classify import sigmoid
from siglip_jax.inference.dual_encoder import DualEncoderModel, check_finite
from siglip_jax.inference.embeddings import description_of
from siglip_jax.inference.loading import as_dual_encoder
from siglip_jax.progress import progress
from siglip_jax.storage.models import ModelLike

_SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "caption": pa.string(),
        "cosine": pa.float32(),
        "probability": pa.float32(),
        "example": pa.int64(),
    }
)
_DESCRIPTION = {"format_version": 1, "kind": "scores"}
# Records that are held at once. The mismatched pairs are made within them.
_CHUNK = 256
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ScoreResult:
    path: str
    num_pairs: int
    # What was wrong with each image whose pairs have no score.
    skipped: list[str]
    histogram: list[Bin]
    thresholds: list[Threshold]
    advice: str


def score(
    model: ModelLike,
    data: files.PathLike,
    out: files.PathLike,
    *,
    figure: files.PathLike | None = None,
    dtype: str = "auto",
) -> ScoreResult:
    """Writes a row for each pair of DATA, in order: `image`, `caption`, `cosine`, `probability`, and the
    number of its `example` in DATA.

    Both scores are null where the image cannot be read, and a model trained with InfoNCE has no probability.
    """
    source, path = open_source(data), files.absolute(out)
    if not source.has_captions:
        raise source.missing("caption")

    def inputs() -> Any:
        return itertools.chain([source.location.where], source.paths())

    outputs.check_replaceable(path, inputs=inputs(), is_ours=lambda path: description_of(path).get("kind") == "scores")
    if figure:
        from siglip_jax import plotting  # Matplotlib is slow to import.

        plotting.check_target(figure, inputs())
        if files.absolute(figure) == path:
            raise UserError(f"The scores and their figure cannot both be written to {path}.")
    model = as_dual_encoder(model, ["text"] if source.embedding_dim else ["image", "text"], dtype)
    probability = _probability(model)
    description = _DESCRIPTION | {
        "model": model.reference,
        "data": str(source.location),
        "data_fingerprint": source.fingerprint,
    }
    schema = _SCHEMA.with_metadata({parquet.METADATA_KEY: json.dumps(description)})
    counts, skipped, total, done = CosineCounts(), list[str](), 0, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.draft(path) as file, pq.ParquetWriter(file, schema) as writer, progress("Scoring", source.size) as show:
        for records in chunks(source, max(_CHUNK, 64 * model.mesh.size)):
            cosines = _cosines(model, source, records, counts, skipped)
            names = [record.name for record in records for _ in record.captions]
            captions = [caption for record in records for caption in record.captions]
            # NaN becomes null.
            scores = cosines, probability(cosines) if probability else np.full_like(cosines, np.nan)
            columns = [names, captions, *(pa.array(own.astype(np.float32), from_pandas=True) for own in scores)]
            columns.append([number for number, record in enumerate(records, done) for _ in record.captions])
            writer.write_table(pa.table(columns, schema=schema))
            total += len(names)
            show(done := done + len(records))
        if not counts.pairs.any():
            raise UserError(f"None of the pairs could be read. The first: {next(iter(skipped), 'has no caption')}.")
    if figure:
        counts.draw(figure)
    thresholds = counts.thresholds(probability)
    advice = counts.advice(thresholds, -model.bias / model.scale if probability else None)
    return ScoreResult(str(path), total, skipped, counts.histogram(), thresholds, advice)


def _probability(model: DualEncoderModel) -> Callable[[Any], np.ndarray] | None:
    def probability(cosines: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return sigmoid(model.scale * np.asarray(cosines, np.float64) + model.bias)

    return probability if model.description.architecture.has_bias else None


def _cosines(
    model: DualEncoderModel, source: Source, records: list[Record], counts: CosineCounts, skipped: list[str]
) -> np.ndarray:
    """One for each caption, or NaN. Adds to `counts` and to `skipped`."""

    def read(record: Record) -> tuple[bytes, Any] | BrokenExample:
        try:
            record = record.loaded()
            image = record if source.embedding_dim else model.preprocessing.pixels(record.content(), record.name)
            return record.picture_key(), image
        except BrokenExample as error:
            return error

    # A picture or a caption that repeats goes through its tower once.
    pictures, texts, pairs = dict[bytes, Any](), dict[str, int](), list[tuple[int, Record, bytes, int]]()
    records, total = [record for record in records if record.captions or record.problem], 0
    for record, result in zip(records, map_in_threads(read, records), strict=True):
        if isinstance(result, BrokenExample):
            log.warning("No score for %s", result)
            skipped.append(str(result))
        else:
            pictures.setdefault(*result)
            for row, caption in enumerate(record.captions, total):
                pairs.append((row, record, result[0], texts.setdefault(caption, len(texts))))
        total += len(record.captions)
    cosines = np.full(total, np.nan, np.float32)
    if not pairs:
        return cosines
    if source.embedding_dim:
        images = model.encode_records(source, pictures.values())
    else:
        images = model.encode_pixels(pictures.values(), np.asarray)
    matrix = check_finite(images @ model.encode_texts(list(texts)).T)
    rows, owners, keys, columns = map(list, zip(*pairs, strict=True))
    number_of = {key: number for number, key in enumerate(pictures)}
    numbers = [number_of[key] for key in keys]
    cosines[rows] = matrix[numbers, columns]
    # A caption fits every picture of its group.
    groups = np.unique(
        [owner.group or key.hex() for owner, key in zip(owners, keys, strict=True)], return_inverse=True
    )[1]
    fits_group, fits = np.zeros((groups.max() + 1, len(texts)), bool), np.zeros(matrix.shape, bool)
    fits_group[groups, columns] = True
    np.logical_or.at(fits, numbers, fits_group[groups])
    counts.add(cosines[rows], matrix[~fits])
    return cosines
