"""What every source gives: records, either one by one or in runs that are read from start to end."""

import abc
import collections
import concurrent.futures
import dataclasses
import functools
import hashlib
import re
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from siglip_jax import files, text
from siglip_jax.data.checksums import Checksums, checksum_files
from siglip_jax.data.conversations import Turn
from siglip_jax.data.images import BrokenExample, decode, read_image_file
from siglip_jax.data.location import Location, canonical_field
from siglip_jax.errors import UserError

# What Hugging Face, open_clip, img2dataset and Flickr's caption files call these fields. One is taken if it is the
# only one, and if no field has the role's own name.
USUAL_FIELDS = {
    "image": re.compile(r"(\w+_)?file_name|file ?name|file[_ ]?path|image[_ ]?(path|name|file)|img|jpg|png|webp"),
    "caption": re.compile(r"captions|text|txt|title|comment"),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One image with all that the data says of it."""

    name: str
    # Encoded bytes, a file's path, or features that stand in for the image.
    image: bytes | str | np.ndarray = b""
    captions: tuple[str, ...] = ()
    label: str | None = None
    group: str | None = None
    # Why the source could not read it.
    problem: str | None = None
    # For an embedding, the `picture_key` of the picture that it was made from, if the file says.
    checksum: bytes | None = None
    # JSON lists of boxes with their phrases, for `read_regions`.
    boxes: tuple[str, ...] = ()
    # The other numbers and arrays in a row of a Python data set.
    extras: Mapping[str, np.ndarray] | None = None
    # A conversation, which may be about several pictures, or about none.
    turns: tuple[Turn, ...] = ()
    more_images: tuple[bytes | str, ...] = ()

    @property
    def is_text_only(self) -> bool:
        return bool(self.turns) and all(len(turn.pieces) == 1 for turn in self.turns)

    def pictures(self) -> list[bytes | np.ndarray]:
        """The content of each."""
        more = (read_image_file(own) if isinstance(own, str) else own for own in self.more_images)
        return [] if self.is_text_only else [self.content(), *more]

    def loaded(self) -> "Record":
        """With its file read, so that further uses do not read it again."""
        return dataclasses.replace(self, image=self.content()) if isinstance(self.image, str) else self

    def picture_key(self) -> bytes:
        """Equal for copies of a picture, whatever their names."""
        if self.is_text_only:
            return short_hash(ascii(self.turns).encode())
        content = self.content()
        return self.checksum or short_hash(content if isinstance(content, bytes) else content.tobytes())

    def content(self) -> bytes | np.ndarray:
        if self.problem:
            raise BrokenExample(f"{self.name}: {self.problem}")
        if self.is_text_only:
            raise BrokenExample(f"{self.name}: has no image")
        return read_image_file(self.image) if isinstance(self.image, str) else self.image

    def checked_content(self) -> bytes | np.ndarray:
        """The same, once all pictures have been decoded on trial. It is empty for a conversation without any."""
        pictures = self.pictures()
        for content in pictures:
            if isinstance(content, bytes):
                decode(content, self.name, at_least=1, then=lambda picture: picture.size)
        return next(iter(pictures), b"")


class Source(abc.ABC):
    """A data set. Subclasses set `size` and `contents`, and whichever of the other fields apply."""

    size: int
    # A digest of what is known without a scan: names, sizes and the first examples. It is the same after a move.
    contents: str
    # What the data was recognised as, the split that was chosen, and how many files or rows were not used, by kind.
    layout: str = "data"
    split: str | None = None
    passed_over: collections.Counter[str]
    # The columns, features or file types that were found, for messages.
    fields: tuple[str, ...] = ()
    has_captions: bool = False
    has_labels: bool = False
    has_conversations: bool = False
    # All labels, where they are known without a scan; in the data's own order, if it declares one.
    classes: tuple[str, ...] = ()
    declares_classes: bool = False
    # The folder that holds the files, where there is one.
    folder: str | None = None
    # For precomputed embeddings: their length, and the model that made them if the file says.
    embedding_dim: int | None = None
    embedding_model: dict[str, Any] | None = None

    def __init__(self, location: Location) -> None:
        self.location, self.passed_over = location, collections.Counter()

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Record]:
        """Every record once, in the order of the files."""

    def identity(self, record: Record) -> Hashable | None:
        """Equal for records that are the same image, in a source that can repeat one."""
        return None

    def paths(self) -> Iterable[str]:
        """The files that the records are read from."""
        return ()

    @functools.cached_property
    def checksums(self) -> Checksums:
        """Of the files' contents, as far as they can be had without a long scan."""
        return checksum_files(self.paths())

    @property
    def summary(self) -> str:
        split = f", split {self.split}" if self.split else ""
        unit = "embeddings" if self.embedding_dim else "images" if isinstance(self, ListedSource) else "examples"
        kinds = [f"{kind} ({count:,})" for kind, count in self.passed_over.most_common() if count]
        passed_over = f" Passed over: {', '.join(kinds[:12])}{', and more' * (len(kinds) > 12)}." if kinds else ""
        return f"Read {self.location.where} as {self.layout}{split}: {self.size:,} {unit}.{passed_over}"

    @property
    def is_remote(self) -> bool:
        return "gs://" in str(self.location) or files.is_remote(self.folder or "")

    @property
    def fingerprint(self) -> str:
        options = dict(self.location.options)
        options.pop("images", None)
        for name in {"classes", "prompts"} & options.keys():
            path = options[name].split(".json@")[0] + ".json" * (".json@" in options[name])
            options[name] = hashlib.sha256(files.read_bytes(path)).hexdigest()
        return files.digest(self.contents, self.size, sorted(options.items()))

    def missing(self, role: str) -> UserError:
        if self.has_conversations:
            return UserError(
                f"{self.location.where} holds conversations, and no {role}s. The config finetune_vlm trains on "
                f"conversations. To use a field as the {role}, end DATA with #{role}=NAME."
            )
        return missing_field(self.location, role, self.fields)


class ListedSource(Source):
    """A source whose records can be fetched in any order."""

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Record: ...

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(self.size))


class ShardedSource(Source):
    """A source made of units, each cheap to read from its start: shards, row groups, or blocks of a shard."""

    unit_sizes: np.ndarray
    total_bytes: int

    @abc.abstractmethod
    def read(self, unit: int, start: int = 0) -> Iterator[Record]:
        """Exactly the unit's records from `start` on. One that cannot be read has a `problem`."""

    def __iter__(self) -> Iterator[Record]:
        for unit in range(len(self.unit_sizes)):
            yield from self.read(unit)


class Pool(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Record: ...


class Selection(ListedSource):
    """Some records of another source, under its description."""

    def __init__(self, source: Source, pool: Pool, indices: np.ndarray | None = None) -> None:
        super().__init__(source.location)
        for name in Source.__annotations__:
            setattr(self, name, getattr(source, name))
        self._pool, self._indices = pool, np.arange(len(pool)) if indices is None else indices
        self.size, self._origin = len(self._indices), source

    def __getitem__(self, index: int) -> Record:
        return self._pool[int(self._indices[index])]

    def identity(self, record: Record) -> Hashable | None:
        return self._origin.identity(record)

    def paths(self) -> Iterable[str]:
        return self._origin.paths()

    def missing(self, role: str) -> UserError:
        return self._origin.missing(role)


def find_problems(records: Iterable[Record], role: str | None = None) -> list[str | None]:
    """For each record, why it cannot be used, if it cannot. With a `role`, it needs a caption or a label too."""

    def problem(record: Record) -> str | None:
        try:
            record.checked_content()
        except BrokenExample as error:
            return str(error)
        if role and not record.turns and not (record.captions if role == "caption" else record.label):
            return f"{record.name}: has no {role}"
        return None

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(problem, records))


def missing_field(location: Location, role: str, found: Iterable[str]) -> UserError:
    return UserError(
        f"{location.where} has no {location.options.get(role) or role!r} field. Found: {', '.join(found) or 'none'}. "
        f"To use one of these as the {role}, end DATA with #{role}=NAME."
    )


def match_fields(location: Location, found: Iterable[str], roles: Sequence[str]) -> dict[str, str]:
    """The field that plays each role, whatever its letter case. A field that the user named must exist."""
    found, matched = list(found), {}
    for role in roles:
        # The option `split` names a split, and not the column that holds it.
        wanted = role if role == "split" else location.field(role)
        names = [name for name in found if name.strip() and canonical_field(name) == wanted]
        if len(names) > 1:
            raise UserError(f"{location.where} has {len(names)} fields called {names[0]!r}. Rename all but one.")
        if names:
            matched[role] = names[0]
        elif role != "split" and location.options.get(role):
            raise missing_field(location, role, found)
    if location.legacy:
        matched.pop("split", None)
        return matched
    # Beside our own `image` and `label`, a column such as `title` is just a note.
    is_labelled = {"image", "label"} <= matched.keys()
    for role, usual in USUAL_FIELDS.items():
        if role in roles and role not in matched and role not in location.options and not is_labelled:
            names = [name for name in found if usual.fullmatch(canonical_field(name)) and name not in matched.values()]
            matched |= {role: names[0]} if len(names) == 1 else {}
    return matched


def names_images(location: Location, name: str) -> bool:
    field = canonical_field(name)
    if field == location.field("image"):
        return True
    return not location.legacy and "image" not in location.options and bool(USUAL_FIELDS["image"].fullmatch(field))


def json_fields(location: Location, content: str, name: str) -> dict[str, Any]:
    """The caption, label and group in the JSON that goes with one picture."""
    document = text.parse_json(content, name, numbers_as_text=True)
    if not isinstance(document, dict):
        return {"caption": document} if location.field("caption") == "caption" else {}
    fields = {canonical_field(key): value for key, value in document.items()}
    values = {
        role: fields[location.field(role)]
        for role in ("caption", "label", "group", "boxes")
        if location.field(role) in fields
    }
    usual = list(filter(USUAL_FIELDS["caption"].fullmatch, fields))
    if len(usual) == 1 and not (
        values.keys() & {"caption", "label"} or "caption" in location.options or location.legacy
    ):
        values["caption"] = fields[usual[0]]
    return values


def caption_lines(location: Location, content: str) -> tuple[str, ...]:
    lines = tuple(line.strip() for line in content.splitlines() if line.strip()) or ("",)
    return lines[:1] if location.options.get("lines") == "first" else lines


def as_texts(value: Any) -> tuple[str, ...]:
    """A caption field as text, whether it holds a string, a number or a list."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise BrokenExample(f"expected text or a list of texts, not {reprlib.repr(value)[:60]}")
    texts = (
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items if item is not None
    )
    # Scraped JSON can hold half of a surrogate pair, which no file or tokenizer takes.
    return tuple((text if text.isascii() else text.encode(errors="ignore").decode()).strip() for text in texts)


def as_text(value: Any) -> str | None:
    """A label or a group. An empty one is none."""
    texts = as_texts(value)
    if len(texts) > 1:
        raise BrokenExample(f"expected one value, not the list {str(value)[:60]}")
    return texts[0] or None if texts else None


def short_hash(data: Any) -> bytes:
    """64 bits: a batch of a million rows has a false match once in 30 million steps."""
    return hashlib.sha256(data).digest()[:8]
