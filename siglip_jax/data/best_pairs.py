"""`data.scores` and `data.keep`: trains on the share of the pairs that `siglip score` rated highest."""

import hashlib
import math

import numpy as np

from siglip_jax.data.records import Record, Source, short_hash
from siglip_jax.data.sources import parquet
from siglip_jax.errors import UserError


def _key(name: str, caption: str) -> bytes:
    return short_hash(f"{name}\0{caption}".encode(errors="ignore"))


class BestPairs:
    """Holds 8 bytes for each pair that is kept. A pair is known by its image's name and its caption."""

    def __init__(self, path: str, share: float, source: Source) -> None:
        description = parquet.embedding_model(parquet.read_schema(path), path) or {}
        if description.get("kind") != "scores":
            raise UserError(f"data.scores={path} is not a file from `siglip score`.")
        if description.get("data_fingerprint") != source.fingerprint:
            raise UserError(
                f"data.scores={path} is of {description.get('data')} as it was then, and not of the training data "
                f"{source.location.where}. Run `siglip score` on that."
            )
        keys, cosines = bytearray(), []
        with parquet.open_file(path) as file:
            for batch in file.iter_batches(columns=["image", "caption", "cosine"]):
                keys += b"".join(map(_key, batch["image"].to_pylist(), batch["caption"].to_pylist()))
                cosines.append(batch["cosine"].to_numpy(zero_copy_only=False))
        scores = np.concatenate(cosines)
        # A pair without a score sorts last, and is never kept.
        best = np.argsort(-scores, kind="stable")[: math.ceil(round(share * np.isfinite(scores).sum(), 6))]
        self._keys = np.unique(np.frombuffer(keys, np.uint64)[best])
        self.count, self.total, self.lowest = len(best), len(scores), float(scores[best[-1]])

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._keys.data).hexdigest()

    def captions(self, record: Record) -> list[str]:
        keys = np.frombuffer(b"".join(_key(record.name, caption) for caption in record.captions), np.uint64)
        is_kept = self._keys.take(self._keys.searchsorted(keys), mode="clip") == keys
        return [caption for caption, kept in zip(record.captions, is_kept, strict=True) if kept and caption]
