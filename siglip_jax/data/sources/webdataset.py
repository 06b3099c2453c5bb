"""WebDataset tar shards. Members are read into memory and never written to disk."""

import contextlib
import functools
import io
import itertools
import posixpath
import tarfile
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from etils import epath

from siglip_jax import files, text
from siglip_jax.data import images
from siglip_jax.data.location import Location
from siglip_jax.data.records import Record, ShardedSource, as_text, as_texts, caption_lines, json_fields
from siglip_jax.data.regions import as_boxes
from siglip_jax.data.sources.listing import SYSTEM_FOLDER
from siglip_jax.data.sources.shard_index import index_shards, listed_counts, listing_digest, stated_count, stats_files
from siglip_jax.errors import UserError

_MAX_MEMBER_BYTES = 2**30
_BLOCK_SAMPLES = 128
_WHOLE_SHARD = -1
_USED_SUFFIXES = images.SUFFIXES | {"txt", "json", "cls"}

Sample = tuple[str, dict[str, bytes]]  # A key, and contents by field: what follows the key, such as "seg.png".


class _Ambiguous(Exception):
    """A sample has two members that could play one role. That is true of the data set, so it is no broken example."""


def _members(file: IO[bytes], *, legacy: bool, ends_early: bool = False) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            name = member.name
            is_data = files.suffix(name) in _USED_SUFFIXES and not posixpath.basename(name).startswith(".")
            if member.isreg() and is_data and (legacy or not SYSTEM_FOLDER.search(name)):
                yield member
        # `tarfile` takes a damaged or cut header for the end of the archive.
        file.seek(archive.offset)
        if not ends_early and file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"cut short or damaged at byte {archive.offset:,}")


def _split_name(name: str, at_first_dot: bool) -> tuple[str, str]:
    dot = name.index(".", name.rfind("/") + 1) if at_first_dot else name.rindex(".")
    return name[:dot], name[dot + 1 :].lower()


def _splits_at_first_dot(names: list[str]) -> bool:
    """The format's own rule does. But many tars have dots in their keys, so it must make more sense of this one."""

    def samples(at_first_dot: bool) -> list[list[str]]:
        pairs = (_split_name(name, at_first_dot) for name in names)
        return [[field for _, field in own] for _, own in itertools.groupby(pairs, lambda pair: pair[0])]

    def count_pairs(samples: list[list[str]]) -> int:
        return sum(len({field.rpartition(".")[2] in images.SUFFIXES for field in fields}) == 2 for fields in samples)

    if all(posixpath.basename(name).count(".") == 1 for name in names):
        return False
    by_first, by_last = samples(True), samples(False)
    if pairs := count_pairs(by_first):
        return len(by_first) < len(by_last) and pairs >= count_pairs(by_last)
    # Pictures alone: the other fields recur beside a plain one, as KEY.seg.png does beside KEY.jpg.
    return len(by_first) > 1 and all(images.SUFFIXES.intersection(fields) for fields in by_first)


def _counted_units(shard: files.File, legacy: bool) -> list[tuple[int, int, int, bool]]:
    try:
        with files.open_binary(shard.path) as file:
            members = [(member.name, member.offset) for member in _members(file, legacy=legacy)]
    except tarfile.TarError as error:
        raise UserError(
            f"{shard.path} is not a whole, uncompressed tar file ({error}). Replace it or leave it out."
        ) from None
    at_first_dot = not legacy and _splits_at_first_dot([name for name, _ in members])
    offsets = [next(own)[1] for _, own in itertools.groupby(members, lambda m: _split_name(m[0], at_first_dot)[0])]
    edges = [*offsets[::_BLOCK_SAMPLES], shard.size]
    return [
        (min(_BLOCK_SAMPLES, len(offsets) - i * _BLOCK_SAMPLES), start, end, at_first_dot)
        for i, (start, end) in enumerate(itertools.pairwise(edges))
    ]


def _begins_with_first_dot_keys(shard: files.File) -> bool:
    names = []
    with files.open_binary(shard.path) as file, contextlib.suppress(tarfile.TarError):
        names += [member.name for member in itertools.islice(_members(file, legacy=False, ends_early=True), 64)]
    return _splits_at_first_dot(names)


class TarSource(ShardedSource):
    layout = "WebDataset shards"

    def __init__(
        self, location: Location, shards: list[files.File], index_folder: epath.Path, *, has_caption_lines: bool = False
    ) -> None:
        super().__init__(location)
        self._paths, stats = [shard.path for shard in shards], stats_files(shards)
        self._has_caption_lines = has_caption_lines or "lines" in location.options

        listed = {} if location.legacy else listed_counts(shards)
        at_first_dot = functools.cache(lambda: _begins_with_first_dot_keys(shards[0]))

        def units(shard: files.File) -> list[tuple[int, int, int, bool]]:
            """(Samples, first byte, end, the key rule): the whole shard if its count is stated, or blocks."""
            if (count := stated_count(stats.get(shard.path))) is not None:
                return [(count, 0, _WHOLE_SHARD, False)] if count else []
            if count := listed.get(shard.path):
                return [(count, 0, _WHOLE_SHARD, at_first_dot())]
            return _counted_units(shard, location.legacy)

        self._units = index_shards(shards, units, index_folder, depends_on=("tar", location.legacy, stats, listed))
        self.unit_sizes, self.total_bytes = self._units[:, 1], sum(shard.size for shard in shards)
        self.size, self.folder = int(self.unit_sizes.sum()), posixpath.dirname(self._paths[0])
        if self.size:
            first = list(itertools.islice(self._read_samples(0, 0), 32))
            records = [self._record("", sample) for sample in first]
            self.has_captions = any(record.captions for record in records)
            self.has_labels = any(record.label for record in records)
            self.fields = tuple(sorted({name for _, members in first for name in self._field_names(members)}))
            self.contents = files.digest(listing_digest(shards), [(r.name, r.captions, len(r.image)) for r in records])
            if not location.legacy:  # Stated counts give other units, and so another order.
                self.contents = files.digest(self.contents, len(self._units))

    def paths(self) -> list[str]:
        return self._paths

    def _read_samples(self, unit: int, start: int) -> Iterator[Sample]:
        """The unit's samples from `start` on, as far as they can be read. A sample's members are neighbours."""
        shard, _, first_byte, end, at_first_dot = self._units[unit].tolist()
        path, whole = self._paths[shard], end == _WHOLE_SHARD
        file = files.open_binary(path) if whole else io.BytesIO(files.read_bytes(path, first_byte, end))

        def contents(members: Iterable[tarfile.TarInfo]) -> Iterator[tuple[str, bytes]]:
            for member in members:
                if member.size <= _MAX_MEMBER_BYTES:
                    file.seek(member.offset_data)
                    yield _split_name(member.name, at_first_dot)[1], file.read(member.size)

        with file, contextlib.suppress(tarfile.TarError):
            members = _members(file, legacy=self.location.legacy, ends_early=True)
            samples = itertools.groupby(members, lambda member: _split_name(member.name, at_first_dot)[0])
            for key, own in itertools.islice(samples, start, None):
                yield key, dict(contents(own))

    def read(self, unit: int, start: int = 0) -> Iterator[Record]:
        shard, size, _, end, _ = self._units[unit].tolist()
        path, samples = self._paths[shard], self._read_samples(unit, start)
        name, counter = (
            posixpath.basename(path),
            "its _stats.json, _info.json or sizes.json says" if end == _WHOLE_SHARD else "when it was opened",
        )
        for index in range(start, size):
            sample = next(samples, None)
            if index == size - 1 and next(samples, None):
                advice = " Delete that file to have it counted." * (end == _WHOLE_SHARD)
                raise UserError(f"{path} holds more samples than {counter}.{advice}")
            if sample is None:
                yield Record(f"{name}/#{index}", problem=f"the shard is damaged, or shorter than {counter}")
            else:
                yield self._record(name, sample)

    def _member(self, role: str, suffixes: Collection[str], members: Collection[str]) -> str | None:
        """The field that the user named, or else a plain one such as "jpg", or else the only one such as "rgb.jpg"."""
        if (named := self.location.options.get(role)) is not None:
            named = named.lower().lstrip(".")
            return named if named in members else None
        fitting = [field for field in members if field.rpartition(".")[2] in suffixes]
        fitting = [field for field in fitting if "." not in field][:1] or fitting
        if len(fitting) > 1:
            raise _Ambiguous(
                f"In {self.location.where}, the {role} could be {' or '.join(fitting)}. "
                f"Choose by ending DATA with #{role}={fitting[0]}."
            )
        return fitting[0] if fitting else None

    def _text(self, members: dict[str, bytes], field: str) -> str:
        return text.decode(members[field], f"its .{field}", self.location.encoding)

    def _values(self, members: dict[str, bytes]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name in sorted((field for field in members if field.endswith("json")), key=len, reverse=True):
            values |= json_fields(self.location, self._text(members, name), f"its .{name}")
        for role, suffix in (("caption", "txt"), ("label", "cls"), ("group", None)):
            named = {"caption": "txt", "label": "cls"}.get(self.location.field(role))
            field = named if named in members else self._member(role, [suffix] if suffix else [], members)
            if field and not field.endswith("json"):
                values[role] = self._text(members, field)
                if role == "caption" and self._has_caption_lines:
                    values[role] = caption_lines(self.location, values[role])
        return values

    def _record(self, shard_name: str, sample: Sample) -> Record:
        name, members = text.readable_name(f"{shard_name}/{sample[0]}"), sample[1]
        try:
            if not (field := self._member("image", images.SUFFIXES, members)):
                problem = "has no image; a sample's files must be neighbours, as `tar --sort=name` puts them"
            else:
                name, problem = f"{name}.{text.readable_name(field)}", None
            caption, label, group, boxes = map(self._values(members).get, ("caption", "label", "group", "boxes"))
            image = members.get(field or "", b"")
            return Record(
                name, image, as_texts(caption), as_text(label), as_text(group), problem, boxes=as_boxes(boxes)
            )
        except _Ambiguous as error:
            raise UserError(str(error)) from None
        except UserError as error:
            return Record(name, problem=f"its text cannot be read ({error})")

    def _field_names(self, members: dict[str, bytes]) -> list[str]:
        names = [f".{field}" for field in members]
        with contextlib.suppress(UserError, KeyError):
            document = text.parse_json(self._text(members, "json"), "")
            names += document if isinstance(document, dict) else ()
        return names
