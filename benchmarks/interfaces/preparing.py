"""Writes the benchmark's files."""

import hashlib
import io
import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.contestants import inputs
from benchmarks.interfaces.inputs import GENERATOR, MODEL

_MANY, _BLOCK = 9, 1000
# As `siglip embed` writes.
_PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


def prepare(name: str, data: str | None, needs_million: bool) -> None:
    from siglip_jax.data.images import decode
    from siglip_jax.data.sources import open_source
    from siglip_jax.storage.models import open_model

    for model in (MODEL, GENERATOR):  # Downloads it, and leaves its weights in the system's file cache.
        for path in open_model(model).weight_files():
            Path(path).read_bytes()
    if data:
        records = itertools.islice(open_source(data, quiet=True), _MANY)
        pairs = [(decode(record.content()), record.captions[0]) for record in records]
    else:
        pairs = list(zip(inputs.photos(_MANY), inputs.captions(_MANY), strict=True))
    folder = Path(name)
    for subfolder, count in (("one", 1), ("one-pairs", 2), ("many", _MANY), ("many-pairs", _MANY)):
        (folder / subfolder).mkdir()
        for number, (photo, caption) in enumerate(pairs[:count]):
            photo.save(folder / subfolder / f"{number}.jpg", quality=90)
            (folder / subfolder / f"{number}.txt").write_text(caption)
    for stem, count in (("one", 1000), ("one-few", 1000), ("many-few", 10_000), *[("many", 10**6)] * needs_million):
        _write_vectors(folder / stem, count)


def _random_vectors(count: int, seed: int) -> np.ndarray:
    vectors = np.random.default_rng(seed).random((count, 768), np.float32) - np.float32(0.5)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _write_vectors(stem: Path, count: int) -> None:
    """As Parquet for us, and as a NumPy file for the peer."""
    schema = pa.schema({"image": pa.string(), "embedding": pa.list_(pa.float32(), 768)})
    with pq.ParquetWriter(f"{stem}.parquet", schema, **_PLAIN) as writer, Path(f"{stem}.npy").open("wb") as array:
        np.lib.format.write_array_header_1_0(array, {"descr": "<f4", "fortran_order": False, "shape": (count, 768)})
        for start in range(0, count, _BLOCK):
            vectors, names = _random_vectors(_BLOCK, start), [f"{n}.jpg" for n in range(start, start + _BLOCK)]
            writer.write_table(pa.table([names, _column(vectors)], schema=schema))
            array.write(vectors.data)


def grow_collection(photos: Path, embeddings: Path, count: int) -> None:
    """Fills a folder with different small pictures, and its embedding file with random vectors for them.

    Embedding them would take hours, and an update does the same work whatever the vectors are.
    """
    first = pq.read_table(embeddings)
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    with pq.ParquetWriter(embeddings, first.schema, **_PLAIN) as writer:
        writer.write_table(first)
        for start in range(1, count, _BLOCK):
            contents = {
                f"small-{n}.png": picture.getvalue() + b"%d" % n for n in range(start, min(start + _BLOCK, count))
            }
            for name, content in contents.items():
                (photos / name).write_bytes(content)
            checksums = [hashlib.sha256(content).digest()[:8] for content in contents.values()]
            columns = [list(contents), _column(_random_vectors(len(contents), start)), [[]] * len(contents), checksums]
            writer.write_table(pa.table(columns, schema=first.schema))
