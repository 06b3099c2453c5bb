"""Boxes with phrases: a data set's `boxes` field."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from siglip_jax import text
from siglip_jax.data.images import BrokenExample
from siglip_jax.errors import UserError

_FORM = '{"phrase": TEXT, "box": [left, top, right, bottom]}'


class Region(NamedTuple):
    phrase: str
    # Left, top, right and bottom, as fractions of the upright picture's width and height.
    box: tuple[float, ...]


def read_regions(value: Any) -> tuple[Region, ...]:
    """From a list of objects, or from that as JSON text."""
    if isinstance(value, str | bytes):
        try:
            value = text.parse_json(value, "its boxes") if value.strip() else None
        except UserError as error:
            raise BrokenExample(str(error).rstrip(".")) from None
    return tuple(map(_region, () if value is None else value if isinstance(value, list | tuple) else [value]))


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
