"""TFDS data sets in TFRecord or ArrayRecord files, read without TensorFlow."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.core.utils import gcs_utils

from siglip_jax import files
from siglip_jax.data.location import Location
from siglip_jax.data.records import Record, ShardedSource, match_fields
from siglip_jax.data.sources import tfrecords, twemoji
from siglip_jax.errors import UserError

# Otherwise TFDS may ask its public bucket about a local data set.
gcs_utils._is_gcs_disabled = True

_BLOCK_RECORDS = 128


def _find(location: Location) -> tuple[Any, str]:
    name, split = location.where, location.options.get("split", "train")
    if name.startswith("tfds:"):
        name = name.removeprefix("tfds:")
        # Versions, URLs and slices hold colons too.
        head, colon, tail = name.partition("[")[0].rpartition(":")
        if colon and tail[:1].isalpha():
            name, split = head, name[len(head) + 1 :]
    if name in twemoji.BUILDERS:
        return twemoji.prepared(name), split
    if epath.Path(name, "dataset_info.json").exists():
        return tfds.builder_from_directory(name), split
    try:
        return read_only_builder.builder_from_files(name), split
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(
            f"{location.where}: there is no prepared TFDS data set {name!r} in TFDS's data folder. "
            "Build it with `tfds build`, set TFDS_DATA_DIR, or give its folder as tfds:FOLDER:SPLIT."
        ) from None


def _leaves(feature: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Features under the names that they have in a stored example."""
    if isinstance(feature, tfds.features.Sequence):
        yield from _leaves(feature.feature, name)
    elif isinstance(feature, tfds.features.FeaturesDict):
        for key, child in feature.items():
            yield from _leaves(child, f"{name}/{key}" if name else key)
    else:
        yield name, feature


class TfdsSource(ShardedSource):
    layout = "a TFDS data set"
    declares_classes = True

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        builder, split = _find(location)
        info, self.split = builder.info, split
        try:
            pieces = info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError):
            raise UserError(f"{location.where} has no split {split!r}. It has: {', '.join(info.splits)}.") from None
        self._format = info.file_format.value if info.file_format else "tfrecord"
        if self._format not in ("tfrecord", "array_record"):
            raise UserError(f"{location.where} is stored as {self._format}. Only tfrecord and array_record are read.")
        features = dict(_leaves(info.features))
        self.fields = tuple(features)
        self._keys = self._choose_features(features)
        self.has_captions, self.has_labels = "caption" in self._keys, "label" in self._keys
        self._names = {role: tuple(getattr(features[key], "names", ())) for role, key in self._keys.items()}
        self.classes = self._names.get("label", ())
        self._paths = [piece.filename for piece in pieces]
        # A TFRecord file is read from its start; an ArrayRecord file holds its own index.
        self._units = np.array(
            [
                (shard, min(step, piece.take - start), piece.skip + start)
                for shard, piece in enumerate(pieces)
                for step in [_BLOCK_RECORDS if self._format == "array_record" else max(piece.take, 1)]
                for start in range(0, piece.take, step)
            ],
            np.int64,
        ).reshape(-1, 3)
        self.unit_sizes, self.folder = self._units[:, 1], str(builder.data_dir)
        self.size = int(self.unit_sizes.sum())
        stored = list(info.splits.values())
        self.total_bytes = sum(s.num_bytes for s in stored) * self.size // max(sum(s.num_examples for s in stored), 1)
        first = [(record.captions, record.label, len(record.image)) for record in itertools.islice(self, 32)]
        self.contents = files.digest(
            info.full_name, [(posixpath.basename(p.filename), p.skip, p.take) for p in pieces], first
        )

    def _choose_features(self, features: dict[str, Any]) -> dict[str, str]:
        keys = match_fields(self.location, features, tfrecords.FEATURE_ROLES)
        usual_captions = [key for key in ("captions", "captions/text", "text") if key in features]
        for role, candidates in (
            ("image", [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]),
            (
                "label",
                [
                    key
                    for key, feature in features.items()
                    if isinstance(feature, tfds.features.ClassLabel) and "/" not in key
                ],
            ),
            ("caption", usual_captions),
        ):
            if role not in keys and role not in self.location.options and len(candidates) == 1:
                keys[role] = candidates[0]
        if "image" not in keys:
            raise self.missing("image")
        return keys

    def paths(self) -> list[str]:
        return self._paths

    def read(self, unit: int, start: int = 0) -> Iterator[Record]:
        shard, size, first = self._units[unit].tolist()
        path, numbers = self._paths[shard], range(first + start, first + size)
        if self._format == "tfrecord":
            payloads: Iterator[bytes] = itertools.islice(
                tfrecords.read_payloads(path, numbers.start), numbers.start, None
            )
        else:
            payloads = _read_array_records(path, numbers)
        return tfrecords.read_examples(path, numbers, payloads, self._keys, self._names)


def _read_array_records(path: str, numbers: range) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader  # It has no build for Windows.

    reader = ArrayRecordReader(path, "readahead_buffer_size:0")
    try:
        yield from reader.read(numbers.start, numbers.stop)
    except RuntimeError as error:
        raise UserError(f"{path} cannot be read as ArrayRecord ({error}).") from None
    reader.close()
