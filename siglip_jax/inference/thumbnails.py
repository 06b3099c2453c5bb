"""Finds pictures of a data set again by their names, for a contact sheet."""

import contextlib
import logging
from collections.abc import Set

import numpy as np

from siglip_jax import plotting
from siglip_jax.data.images import BrokenExample, decode
from siglip_jax.data.location import Location
from siglip_jax.data.records import Source
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from siglip_jax.inference.pictures import find_records

# What a sheet shows in place of a picture that cannot be had.
GAP = np.full((8, 8, 3), 240, np.uint8)
log = logging.getLogger(__name__)


def thumbnails(data: Location | Source, names: Set[str]) -> dict[str, np.ndarray]:
    """Of those that can still be read. The log names the others."""
    location = data.location if isinstance(data, Source) else data
    pictures = {}
    try:
        for record in find_records(data if isinstance(data, Source) else open_source(data, quiet=True), names):
            with contextlib.suppress(BrokenExample):
                pictures[record.name] = decode(record.content(), at_least=224, then=plotting.thumbnail)
    except UserError as error:
        log.warning("%s", error)
    for name in sorted(names - pictures.keys()):
        log.warning("The sheet has a gap for %s, which can no longer be read from %s.", name, location.where)
    return pictures
