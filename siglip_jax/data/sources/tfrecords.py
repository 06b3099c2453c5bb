"""TFRecord files of `tf.train.Example`, as img2dataset writes them, read without TensorFlow."""

import itertools
import posixpath
import struct
from collections.abc import Iterator
from typing import Any

from etils import epath
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from siglip_jax import files
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.location import Location
from siglip_jax.data.records import Record, ShardedSource, as_text, as_texts, match_fields
from siglip_jax.data.regions import as_boxes
from siglip_jax.data.sources.shard_index import index_shards, listing_digest, stated_count, stats_files
from siglip_jax.errors import UserError

FEATURE_ROLES = ("image", "caption", "label", "group", "boxes")
_MAX_RECORD_BYTES = 2**30
# A TFRecord is a length and its checksum, the payload, and the payload's checksum.
_FRAME_HEAD, _FRAME_TAIL = struct.Struct("<QI"), 4


def read_payloads(path: str, start: float = 0) -> Iterator[bytes]:
    """The records before `start` come empty."""
    with files.open_binary(path) as file:
        for number in itertools.count():
            head = file.read(_FRAME_HEAD.size)
            if len(head) < _FRAME_HEAD.size or (length := _FRAME_HEAD.unpack(head)[0]) > _MAX_RECORD_BYTES:
                return
            end = file.tell() + length + _FRAME_TAIL
            yield file.read(length) if number >= start else b""
            file.seek(end)


def read_examples(
    path: str, numbers: range, payloads: Iterator[bytes], keys: dict[str, str], names: dict[str, tuple[str, ...]]
) -> Iterator[Record]:
    """`keys` gives each role's feature, and `names` what the numbers of a class feature stand for."""

    def values(role: str, stored: Any) -> list[Any]:
        kind, own = stored.WhichOneof("kind"), names.get(role)
        found = list(getattr(stored, kind).value) if kind else []
        # An unlabelled example has the label -1.
        return [own[i] for i in found if 0 <= i < len(own)] if own else found

    for number in numbers:
        name, payload = f"{posixpath.basename(path)}/#{number}", next(payloads, None)
        if payload is None:
            yield Record(name, problem="the file is damaged, or shorter than its metadata says")
            continue
        try:
            stored = tf_example_pb2.Example.FromString(payload).features.feature
            row = {role: values(role, stored[key]) for role, key in keys.items()}
            texts = as_texts(row.get("caption")), as_text(row.get("label")), as_text(row.get("group"))
            yield Record(
                name, next(iter(row["image"]), b""), *texts, boxes=sum(map(as_boxes, row.get("boxes", ())), ())
            )
        except (DecodeError, BrokenExample) as error:
            yield Record(name, problem=f"the record cannot be read ({error})")


class TfRecordSource(ShardedSource):
    layout = "TFRecord shards"

    def __init__(self, location: Location, shards: list[files.File], index_folder: epath.Path) -> None:
        super().__init__(location)
        self._paths, stats = [shard.path for shard in shards], stats_files(shards)

        def units(shard: files.File) -> list[tuple[int]]:
            if (count := stated_count(stats.get(shard.path))) is None:
                count = sum(1 for _ in read_payloads(shard.path, start=float("inf")))
                if shard.size and not count:
                    raise UserError(f"{shard.path} is not an uncompressed TFRecord file.")
            return [(count,)] if count else []

        self._units = index_shards(shards, units, index_folder, depends_on=("tfrecord", stats))
        self.unit_sizes, self.total_bytes = self._units[:, 1], sum(shard.size for shard in shards)
        self.size, self.folder = int(self.unit_sizes.sum()), posixpath.dirname(self._paths[0])
        if not self.size:
            return
        path = self._paths[self._units[0, 0]]
        try:
            self.fields = tuple(sorted(tf_example_pb2.Example.FromString(next(read_payloads(path))).features.feature))
        except (DecodeError, StopIteration):
            raise UserError(f"{path} does not hold tf.train.Example records.") from None
        self._keys = match_fields(location, self.fields, FEATURE_ROLES)
        if "image" not in self._keys:
            raise self.missing("image")
        self.has_captions, self.has_labels = "caption" in self._keys, "label" in self._keys
        self.contents = files.digest(listing_digest(shards), [record.captions for record in itertools.islice(self, 32)])

    def paths(self) -> list[str]:
        return self._paths

    def read(self, unit: int, start: int = 0) -> Iterator[Record]:
        path = self._paths[self._units[unit, 0]]
        payloads = itertools.islice(read_payloads(path, start), start, None)
        return read_examples(path, range(start, self.unit_sizes[unit]), payloads, self._keys, {})
