"""What a random ranking would score."""

import math
import re
from typing import NamedTuple

import scipy.special

from siglip_jax.experiments.table import Row


class Chance(NamedTuple):
    mean: float
    # It scores no more than this in 99 tries of 100.
    ceiling: float


def chance_of(metric: str, row: Row) -> Chance | None:
    """From the sizes of the score's set, which `row` has. Every image is taken to have as many captions."""
    match = re.fullmatch(r"(.*/)?(.*?)(\d+)", metric)
    if not match:
        return None
    images, texts, classes = (row.get(f"{match[1] or ''}num_{name}") for name in ("images", "texts", "classes"))
    if not (images and (texts or classes)):
        return None
    if match[2].startswith("text_to_image"):
        queries, candidates, right = texts, images, 1.0
    elif match[2].startswith("image_to_text"):
        queries, candidates, right = images, texts, (texts or 0) / images
    else:
        queries, candidates, right = images, classes, 1.0
    if not (queries and candidates):
        return None
    mean = 1 - math.prod(max(1 - right / (candidates - drawn), 0) for drawn in range(min(int(match[3]), candidates)))
    hits = math.ceil(scipy.special.bdtrik(0.99, queries, mean)) if mean < 1 else queries
    return Chance(mean, hits / queries)
