"""Boxes with phrases: a data set's `boxes` field."""

import json
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from siglip_jax import text
from siglip_jax.data.images import BrokenExample
from siglip_jax.errors import UserError

_FORM = '{"phrase": TEXT, "box": [left, top, right, bottom]}'


class Region(NamedTuple):
    phrase: str
    # Left, top, right and bottom, as fractions of the upright picture's width and height.
    box: tuple[float, ...]


def as_boxes(value: Any) -> tuple[str, ...]:
    """For a `Record`: a list of objects, or that as text, as JSON. It is checked only where it is used."""
    if not isinstance(value, str | bytes):
        value = json.dumps(value, default=lambda own: getattr(own, "tolist", own.__repr__)())
    own = (value.decode(errors="replace") if isinstance(value, bytes) else value).strip()
    return () if own in ("", "[]", "null") else (own,)


def read_regions(lists: Iterable[str]) -> list[Region]:
    try:
        values = [text.parse_json(own, "its field of boxes") for own in lists]
    except UserError as error:
        raise BrokenExample(str(error).rstrip(".")) from None
    return [_region(entry) for own in values for entry in (own if isinstance(own, list) else [own])]


def _region(entry: Any) -> Region:
    fields = {str(key).strip().casefold(): own for key, own in entry.items()} if isinstance(entry, Mapping) else {}
    phrase, box = fields.get("phrase"), fields.get("box")
    try:
        left, top, right, bottom = map(float, box)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        phrase = None
    if not isinstance(phrase, str | numbers.Real) or not str(phrase).strip():
        raise BrokenExample(f"each of its boxes must be {_FORM}, and one is {reprlib.repr(entry)}")
    # A detector's boxes often pass the edge a little.
    if not (-0.1 <= left < right <= 1.1 and -0.1 <= top < bottom <= 1.1):
        raise BrokenExample(
            f"its box {[left, top, right, bottom]} is not [left, top, right, bottom] as fractions of the picture, "
            "from 0 to 1"
        )
    return Region(str(phrase).strip(), (left, top, right, bottom))
