"""Conversations about pictures, as LLaVA's JSON files hold them. Each record of a file is one example."""

import dataclasses
import hashlib
import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from siglip_jax import files
from siglip_jax.data.conversations import read_example
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.location import Location, canonical_field
from siglip_jax.data.records import ListedSource, Record, as_text, as_texts, match_fields
from siglip_jax.data.sampling import chunks
from siglip_jax.data.sources.table import Table, TableSource, image_name, image_path, plain_spaces
from siglip_jax.errors import UserError

_SCHEMA = pa.schema([(name, pa.large_string()) for name in ("image", "split", "conversation")])


def messages_in(row: Mapping[str, Any]) -> Any:
    """A row's conversation, or None if it has no field for one."""
    fields = {canonical_field(str(key)): value for key, value in row.items()}
    for name in ("conversations", "messages", "conversation"):
        if isinstance(fields.get(name), list):
            return fields[name]
    if fields.keys() >= {"question", "answer"}:
        return [{"role": "user", "content": fields["question"]}, {"role": "assistant", "content": fields["answer"]}]
    return None


def holds_conversations(location: Location, row: Any) -> bool:
    """A file that has captions or labels too is read for those."""
    return (
        isinstance(row, Mapping)
        and not location.legacy
        and messages_in(row) is not None
        and not match_fields(location, map(str, row), ("caption", "label"))
    )


def conversation_record(name: str, messages: Any, images: list[Any], group: str | None) -> Record:
    """Its answers stand in for captions where the data is shown or counted."""
    try:
        turns = read_example(messages, len(images))
    except BrokenExample as error:
        return Record(name, problem=str(error))
    turns = tuple(turn._replace(pieces=tuple(str(plain_spaces(own)) for own in turn.pieces)) for turn in turns)
    answers = tuple(turn.pieces[0] for turn in turns if turn.role == "assistant")
    return Record(name, images[0] if images else b"", answers, group=group, turns=turns, more_images=tuple(images[1:]))


def read_conversations(location: Location, path: str, records: Iterable[tuple[str, Any]]) -> Table:
    fields: dict[str, None] = {}

    def packed(place: str, row: Any) -> tuple[str | None, ...]:
        if not isinstance(row, dict):
            raise UserError(f"{path}, {place}: expected a JSON object, and not {type(row).__name__}.")
        fields.update(dict.fromkeys(row))
        # A text-only row lacks the field even where DATA names it.
        named = {canonical_field(key): value for key, value in row.items()}
        usual = match_fields(Location(location.where), row, ("image",)).get("image", "")
        found = named.get(location.field("image")) or ("image" not in location.options and row.get(usual)) or None
        try:
            images = [image_name(name) for name in as_texts(found or named.get("images")) if name]
            group, split = as_text(named.get(location.field("group"))), as_text(named.get("split"))
        except BrokenExample as error:
            raise UserError(f"{path}, {place}: {error}.") from None
        problem = "has a video, and only pictures are read" if named.get("video") else None
        problem = "has no conversation" if (messages := messages_in(row)) is None else problem
        return next(iter(images), None), split, json.dumps([place, images, group, messages, problem])

    batches = [
        pa.record_batch(list(zip(*(packed(*record) for record in chunk), strict=True)), schema=_SCHEMA)
        for chunk in chunks((record for record in records if record[1] != {}), 4096)
    ]
    if "image" in location.options and location.field("image") not in map(canonical_field, fields):
        match_fields(location, fields, ("image",))  # It says which fields there are.
    return Table(pa.Table.from_batches(batches, _SCHEMA), path, tuple(fields), layout="conversations")


class ConversationSource(TableSource):
    """Rows stay packed as JSON until they are read: a million conversations would be gigabytes of Python objects."""

    has_conversations = True

    def __init__(self, location: Location, tables: list[Table]) -> None:
        ListedSource.__init__(self, location)
        if other := next((table for table in tables if not table.holds_conversations), None):
            raise UserError(f"{other.path} holds no conversations, as the other files do. Join them as DATA::DATA.")
        tables = self._of_split(tables, False)
        self._folders = self._locate(tables)
        self._rows = [table.rows["conversation"].combine_chunks() for table in tables]
        self.size, self.fields = sum(map(len, self._rows)), tables[0].fields
        contents = hashlib.sha256()
        for row in (row for rows in self._rows for row in rows):
            # Without its place in the file, which a blank line would change.
            contents.update(row.as_py().partition(",")[2].encode())
        self.contents = files.digest(contents.hexdigest(), self._sample_of_files() if self.size else None)

    @property
    def summary(self) -> str:
        return super().summary.replace(f"{self.size:,} images", f"{self.size:,} examples")

    def __getitem__(self, index: int) -> Record:
        table = 0
        while index >= len(self._rows[table]):
            index, table = index - len(self._rows[table]), table + 1
        place, images, group, messages, problem = json.loads(self._rows[table][index].as_py())
        place = f"{self.tables[table].rpartition('/')[2]}, {place}"
        paths = [image_path(self._folders[table], name) for name in images]
        record = Record(place, problem=problem) if problem else conversation_record(place, messages, paths, group)
        return dataclasses.replace(record, name=images[0]) if images and not record.problem else record

    def identity(self, record: Record) -> Hashable | None:
        return record.image if isinstance(record.image, str) else None

    def paths(self) -> Iterator[str]:
        named = (
            image_path(folder, name)
            for folder, rows in zip(self._folders, self._rows, strict=True)
            for row in rows
            for name in json.loads(row.as_py())[1]
        )
        return iter(dict.fromkeys(named))
