"""`siglip embed`: a data set's image embeddings in a Parquet file, written resumably and in bounded memory."""

import contextlib
import dataclasses
import glob
import itertools
import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from siglip_jax import files, outputs
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.records import Record, Source
from siglip_jax.data.sampling import chunks
from siglip_jax.data.sources import open_source, parquet
from siglip_jax.errors import UserError
from siglip_jax.inference.dual_encoder import DualEncoderModel
from siglip_jax.inference.ledger import Ledger
from siglip_jax.inference.loading import as_dual_encoder
from siglip_jax.inference.model import decoding_threads
from siglip_jax.inference.share import Share
from siglip_jax.progress import progress
from siglip_jax.storage.models import ModelLike

# Images in one part: about what a restart may have to repeat, and one row group of the result.
_PART_ROWS = 1024
# Embeddings neither repeat nor compress, and like this they are read without being decoded.
_PLAIN: dict[str, Any] = {"compression": "none", "use_dictionary": False, "write_statistics": False}
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EmbedResult:
    path: str
    num_images: int
    embedding_dim: int
    # What was wrong with each image that was left out.
    skipped: list[str]
    # Against the file as it was: rows with a new name, with another picture, as they were, and no longer there.
    added: int
    changed: int
    unchanged: int
    removed: int
    # The pictures that went through the model. A renamed one does not.
    embedded: int


def embed(
    model: ModelLike,
    data: files.PathLike,
    out: files.PathLike,
    *,
    overwrite: bool = False,
    shard: str = "0/1",
    dtype: str = "auto",
    captions: bool = False,
) -> EmbedResult:
    """Writes a row for each image of DATA. Pictures that an earlier call got to are not embedded again.

    With `shard` "I/N" it takes one of N shares of DATA, and adds `-I-of-N` to the name of `out`.
    With `captions`, or if the file has them already, it embeds all captions too, for distillation.
    """
    share = Share.parse(shard)
    source, path = open_source(data), share.path_for(files.absolute(out))
    inputs = itertools.chain([source.location.where], source.paths())
    outputs.check_replaceable(path, inputs=inputs, is_ours=lambda path: bool(description_of(path)))
    if source.embedding_dim:
        raise UserError(f"{data} already holds embeddings, not pictures.")
    captions |= path.exists() and not overwrite and parquet.CAPTION_EMBEDDINGS in parquet.read_schema(str(path)).names
    model = as_dual_encoder(model, ["image", "text"] if captions else ["image"], dtype)
    if captions:
        model.encode_texts([])  # A model without a text tower is refused before the work begins.
    fingerprint = model.image_fingerprint
    description = {
        "format_version": parquet.EMBEDDINGS_FORMAT_VERSION,
        "model": None,
        "image_fingerprint": fingerprint,
        "dtype": model.compute.dtype,
        "data": str(source.location),
        "data_fingerprint": source.fingerprint,
    }
    earlier = description_of(str(path)) if path.exists() else {}
    is_same = parquet.is_same_tower(earlier.get("image_fingerprint"), fingerprint) and any(
        earlier.get(key) == description[key] for key in ("data", "data_fingerprint")
    )
    if earlier and not overwrite and not (is_same and "kind" not in earlier):
        raise UserError(
            f"{path} exists, and is not from this model and data. Choose another --out, or add --overwrite."
        )
    if model.stored and model.reference:
        description["model"] = model.reference
        model.stored.keep_for(str(path))
    deciding = {key: description[key] for key in ("image_fingerprint", "dtype")}
    folder = path.parent / f".{path.name}.{files.digest(deciding)}.parts"
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Ledger(path)) as ledger:
        if earlier:
            ledger.add_earlier_file(path, with_vectors=deciding.items() <= earlier.items())
        for part in folder.glob("*.parquet"):
            ledger.add_part(part)
        embedded, skipped = _embed_what_is_new(model, source, share, ledger, folder)
        counts = ledger.counts()
        total = counts["added"] + counts["changed"] + counts["unchanged"]
        # A share may be empty by chance, and its file must then lose the rows that it had.
        if total or not skipped:
            _join(ledger, path, description, skipped, model, share, captions)
    for left in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 16}.parts"):
        left.rmtree()
    if skipped and not total:
        raise UserError(f"None of the images could be read. The first: {skipped[0]}.")
    return EmbedResult(str(path), total, model.description.architecture.embed_dim, skipped, **counts, embedded=embedded)


def description_of(path: str) -> dict[str, Any]:
    """What a Parquet file of ours says of itself. Any other file says nothing."""
    try:
        schema = parquet.read_schema(path)
    except UserError:
        return {}
    return parquet.embedding_model(schema, path) or {}


def _images(source: Source, records: Iterable[tuple[int, Record]], show: Callable[[int], None]) -> Iterator[Record]:
    """Neighbouring rows that hold the same image become one."""
    for _, group in itertools.groupby(records, lambda row: (not row[1].problem and source.identity(row[1])) or row[0]):
        numbers, rows = zip(*group, strict=True)
        show(numbers[-1])
        if len(rows) == 1:
            yield rows[0]
        else:
            yield dataclasses.replace(rows[0], captions=tuple(caption for row in rows for caption in row.captions))


def _embed_what_is_new(
    model: DualEncoderModel, source: Source, share: Share, ledger: Ledger, folder: epath.Path
) -> tuple[int, list[str]]:
    """Enters every row in the ledger. Gives the number of pictures that were embedded, and what was left out."""
    preprocessing, skipped, embedded = model.preprocessing, list[str](), 0

    def read(record: Record) -> tuple[bytes, np.ndarray | None] | BrokenExample:
        """The checksum, and the pixels unless their vector is known."""
        try:
            record = record.loaded()
            is_known = ledger.has_vector(checksum := record.picture_key())
            return checksum, None if is_known else preprocessing.pixels(record.content(), record.name)
        except BrokenExample as error:
            return error

    def new_pictures(records: Iterable[Record], new: list[tuple[str, bytes]]) -> Iterator[np.ndarray]:
        for chunk in chunks(records, 64):
            stamps = ledger.stamps(chunk)
            known = list(map(ledger.checksum_of, stamps))
            results = in_threads(read, [record for record, own in zip(chunk, known, strict=True) if not own])
            for record, stamp, own in zip(chunk, stamps, known, strict=True):
                if isinstance(result := (own, None) if own else next(results), BrokenExample):
                    log.warning("Left out %s", result)
                    skipped.append(str(result))
                    continue
                ledger.add_row(record, result[0], stamp)
                if result[1] is not None:
                    new.append((record.name, result[0]))
                    yield result[1]

    with progress("Embedding", source.size) as show, decoding_threads() as in_threads:
        new = list[tuple[str, bytes]]()
        pictures = new_pictures(_images(source, share.records(source), show), new)
        for first in pictures:
            part = itertools.chain([first], itertools.islice(pictures, _PART_ROWS - 1))
            vectors = model.encode_pixels(part, np.asarray)
            if not np.isfinite(vectors).all():
                name = new[np.isfinite(vectors).all(axis=1).argmin()][0]
                raise UserError(
                    f"The model's embedding of {name} is not finite, so its weights are damaged or have diverged."
                )
            checksums = [checksum for _, checksum in new]
            with files.draft(folder / f"{uuid.uuid4().hex}.parquet") as file:
                pq.write_table(pa.table({"checksum": checksums, "embedding": _as_column(vectors)}), file, **_PLAIN)
            ledger.add_vectors(checksums, vectors)
            embedded += len(new)
            new.clear()
    return embedded, skipped


def _as_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _join(
    ledger: Ledger,
    path: epath.Path,
    description: dict[str, Any],
    skipped: list[str],
    model: DualEncoderModel,
    share: Share,
    captions: bool,
) -> None:
    # The files of all shares have the same columns, so that they can be read as one data set.
    optional = [name for name in ("group", "label") if share.count > 1 or ledger.has_any(name)]
    vector = pa.list_(pa.float32(), model.description.architecture.embed_dim)
    fields = {
        "image": pa.string(),
        "embedding": vector,
        "caption": pa.list_(pa.string()),
        **dict.fromkeys(optional, pa.string()),
        "checksum": pa.binary(),
    } | ({parquet.CAPTION_EMBEDDINGS: pa.list_(vector)} if captions else {})
    schema = pa.schema(fields, {parquet.METADATA_KEY: json.dumps(description)})
    with files.draft(path) as file, pq.ParquetWriter(file, schema, **_PLAIN) as writer:
        for columns in ledger.rows(_PART_ROWS):
            if captions:
                vectors = _as_column(model.encode_texts(itertools.chain.from_iterable(columns["caption"])))
                ends = np.cumsum([0, *map(len, columns["caption"])], dtype=np.int32)
                columns[parquet.CAPTION_EMBEDDINGS] = pa.ListArray.from_arrays(ends, vectors)
            writer.write_table(pa.table(columns | {"embedding": _as_column(columns["embedding"])}, schema=schema))
        writer.add_key_value_metadata({"siglip_jax_skipped": json.dumps(skipped)})
    ledger.remember_stamps()
