"""Finds pictures of a data set again by their names, for a contact sheet."""

import contextlib
import logging
from collections.abc import Set
from typing import Any

import numpy as np

from siglip_jax import plotting
from siglip_jax.data.images import BrokenExample, decode
from siglip_jax.data.location import Location
from siglip_jax.data.records import Source
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError

# What a sheet shows in place of a picture that cannot be had.
GAP = np.full((8, 8, 3), 240, np.uint8)
log = logging.getLogger(__name__)


def location_of(description: dict[str, Any]) -> Location | None:
    """Where the pictures behind an embedding file were, if its description says."""
    if "data" not in description:
        return None
    return Location.parse(description["data"], legacy=description["format_version"] == 1)


def thumbnails(data: Location | Source, names: Set[str]) -> dict[str, np.ndarray]:
    """Of those that can still be read. The log names the others."""
    location = data.location if isinstance(data, Source) else data
    pictures = {}
    try:
        for record in data if isinstance(data, Source) else open_source(data, quiet=True):
            if record.name in names:
                with contextlib.suppress(BrokenExample):
                    pictures[record.name] = decode(record.content(), at_least=224, then=plotting.thumbnail)
            if len(pictures) == len(names):
                break
    except UserError as error:
        log.warning("%s", error)
    for name in sorted(names - pictures.keys()):
        log.warning("The sheet has a gap for %s, which can no longer be read from %s.", name, location.where)
    return pictures
