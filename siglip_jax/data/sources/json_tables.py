"""JSON Lines, a JSON array of records or of conversations, and COCO's and Karpathy's caption files."""

import itertools
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from siglip_jax import text
from siglip_jax.data.location import Location
from siglip_jax.data.records import match_fields, missing_field
from siglip_jax.data.sources.conversations import holds_conversations, read_conversations
from siglip_jax.data.sources.table import ROLES, Table, collect_rows
from siglip_jax.errors import UserError


def read_jsonl(location: Location, path: str) -> Table:
    if text.head(path, location.encoding).lstrip().startswith("["):
        return read_json(location, path)
    records = (
        (f"line {number}", text.parse_json(line, f"{path}, line {number}", numbers_as_text=True))
        for number, line in enumerate(text.read_lines(path, location.encoding), 1)
        if line.strip()
    )
    return _read_records(location, path, records)


def _read_records(location: Location, path: str, records: Iterable[tuple[str, Any]]) -> Table:
    records = iter(records)
    start = list(itertools.islice(records, 16))
    records = itertools.chain(start, records)
    if any(holds_conversations(location, row) for _, row in start):
        return read_conversations(location, path, records)
    fields: dict[str, None] = {}
    matched: dict[tuple[str, ...], dict[str, str]] = {}

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        for place, row in records:
            if not isinstance(row, dict):
                raise UserError(f"{path}, {place}: expected a JSON object, and not {type(row).__name__}.")
            if (keys := tuple(row)) not in matched:
                matched[keys] = match_fields(location, keys, ROLES)
                if keys and "image" not in matched[keys] and not fields:
                    raise missing_field(location, "image", keys)
                fields.update(dict.fromkeys(keys))
            yield place, {role: row[key] for role, key in matched[keys].items()}

    return Table(collect_rows(path, rows()), path, tuple(fields))


def read_json(location: Location, path: str) -> Table:
    content = text.read_text(path, location.encoding)
    try:
        document = text.parse_json(content, path, numbers_as_text=True)
    except UserError as error:
        if "Extra data" not in str(error) or content.lstrip().startswith("["):
            raise
        return read_jsonl(location, path)  # Hugging Face's `to_json` writes lines.
    if isinstance(document, list):
        return _read_records(location, path, ((f"record {n}", row) for n, row in enumerate(document, 1)))
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise UserError(
            f"{path} is not a list of records, and has no list of `images` as COCO's and Karpathy's captions have."
        )
    is_coco = "annotations" in document
    layout = "COCO's captions" if is_coco else "Karpathy's captions"
    try:
        rows = list(_coco_rows(path, document) if is_coco else _karpathy_rows(document))
    except (KeyError, TypeError, AttributeError):
        needed = (
            "images (id, file_name) and annotations (image_id, caption)"
            if is_coco
            else "images (filename, split, sentences with raw)"
        )
        raise UserError(f"{path} is not {layout}, which have {needed}.") from None
    return Table(collect_rows(path, rows), path, ("file_name", "caption"), layout=layout, lies_apart=True)


def _coco_rows(path: str, document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    names = {image["id"]: image["file_name"] for image in document["images"]}
    captions: dict[str, list[str]] = {image_id: [] for image_id in names}
    for annotation in document["annotations"]:
        if annotation["image_id"] not in names:
            raise UserError(f"{path} has a caption for image {annotation['image_id']}, which it does not list.")
        captions[annotation["image_id"]].append(annotation["caption"])
    for image_id, name in names.items():
        yield f"image {image_id}", {"image": name, "caption": captions[image_id]}


def _karpathy_rows(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, image in enumerate(document["images"], 1):
        name = posixpath.join(image.get("filepath", ""), image["filename"])
        captions = [sentence["raw"] for sentence in image["sentences"]]
        yield f"image {number}", {"image": name, "caption": captions, "split": image.get("split")}
