"""Finds pictures of a data set again by their names, for a contact sheet."""

import contextlib
import logging
from collections.abc import Set

import numpy as np

from siglip_jax import plotting
from siglip_jax.data.images import BrokenExample, decode
from siglip_jax.data.location import Location
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError

# What a sheet shows in place of a picture that cannot be had.
GAP = np.full((8, 8, 3), 240, np.uint8)
log = logging.getLogger(__name__)


def thumbnails(location: Location, names: Set[str]) -> dict[str, np.ndarray]:
    """Of those that can still be read. The log names the others."""
    pictures = {}
    try:
        for record in open_source(location, quiet=True):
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
