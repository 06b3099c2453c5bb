"""Cuts a picture into the square views that a vision-language model's image tower reads."""

import dataclasses
import math
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from siglip_jax.data.images import Preprocessing

Box = tuple[float, float, float, float]  # Left, top, right, bottom.
WHOLE: Box = (0, 0, 1, 1)
_MAX_TILED_EDGE = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cropping:
    # "padded" is one view, of the picture on a square of the mean colour.
    kind: Literal["none", "padded", "pan_and_scan", "tiles"] = "none"
    # Whether crops or tiles are cut when the user does not say.
    by_default: bool = True
    # Pan & Scan's.
    min_crop: int = 256
    max_crops: int = 4
    min_ratio: float = 1.2
    # For tiles: the picture is first brought to this size, if any.
    longest_edge: int | None = None


class View(NamedTuple):
    pixels: UInt8[np.ndarray, "side side 3"]
    # The part of the picture that it shows, in shares of the width and the height.
    box: Box
    # A tile's row and column, from 1.
    tile: tuple[int, int] | None = None


def pan_and_scan(width: int, height: int, cropping: Cropping) -> list[tuple[int, int, int, int]]:
    """Gemma 3's crops of a wide or tall picture, in pixels."""
    short, long = sorted((width, height))
    count = min(max(min(math.floor(long / short + 0.5), long // cropping.min_crop), 2), cropping.max_crops)
    length = math.ceil(long / count)
    if long / short < cropping.min_ratio or min(length, short) < cropping.min_crop:
        return []
    spans = [(number * length, min((number + 1) * length, long)) for number in range(count)]
    return [(start, 0, end, height) if width >= height else (0, start, width, end) for start, end in spans]


def cut_views(picture: Image.Image, preprocessing: Preprocessing, cropping: Cropping, *, crops: bool) -> list[View]:
    """In the order that the model reads them. Without `crops`, just the whole picture."""
    width, height = picture.size
    if cropping.kind == "tiles":
        return _tiles(picture, preprocessing, cropping.longest_edge, crops)
    if cropping.kind == "padded":
        return [_padded(picture, preprocessing)]
    boxes = pan_and_scan(width, height, cropping) if crops and cropping.kind == "pan_and_scan" else []
    across, down = (
        (min(width, height) / length * preprocessing.resolution / preprocessing.shorter_side for length in picture.size)
        if preprocessing.shorter_side
        else (1, 1)
    )
    whole = View(np.asarray(preprocessing.fit(picture)), _centred(across, down))
    return [whole] + [
        View(np.asarray(preprocessing.fit(picture.crop((a, b, c, d)))), (a / width, b / height, c / width, d / height))
        for a, b, c, d in boxes
    ]


def most_views(preprocessing: Preprocessing, cropping: Cropping) -> list[View]:
    """The views of a picture that is cut into as many as any can be."""
    edge, short = cropping.longest_edge or _MAX_TILED_EDGE, cropping.min_crop
    size = (edge, edge) if cropping.kind == "tiles" else (short * max(cropping.max_crops, 2), short)
    return cut_views(Image.new("RGB", size), preprocessing, cropping, crops=True)


def _centred(across: float, down: float) -> Box:
    return (1 - across) / 2, (1 - down) / 2, (1 + across) / 2, (1 + down) / 2


def _padded(picture: Image.Image, preprocessing: Preprocessing) -> View:
    if max(picture.size) > 8192:  # The square of a long strip would take gigabytes.
        picture = picture.reduce(math.ceil(max(picture.size) / 8192))
    side = max(picture.size)
    square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in preprocessing.mean))
    square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
    return View(np.asarray(preprocessing.fit(square)), _centred(side / picture.width, side / picture.height))


def _tiles(picture: Image.Image, preprocessing: Preprocessing, longest_edge: int | None, crops: bool) -> list[View]:
    """SmolVLM's views. It was trained on pictures resized in these steps, with these roundings."""
    side = preprocessing.resolution

    def resized(picture: Image.Image, long: int, step: int) -> Image.Image:
        is_wide, ratio = picture.width >= picture.height, picture.width / picture.height
        short = max(math.ceil(int(long / ratio if is_wide else long * ratio) / step) * step, 1)
        return picture.resize((long, short) if is_wide else (short, long), preprocessing.resampling)

    if longest_edge:
        picture = resized(picture, min(longest_edge, _MAX_TILED_EDGE), 2)
    if crops:
        picture = resized(picture, math.ceil(max(picture.size) / side) * side, side)
    columns, rows = picture.width // side, picture.height // side
    pixels, places = (
        (np.asarray(picture), np.ndindex(rows, columns)) if crops and rows * columns > 1 else (np.empty(0), ())
    )
    tiles = [
        View(
            pixels[row * side : (row + 1) * side, column * side : (column + 1) * side],
            (column / columns, row / rows, (column + 1) / columns, (row + 1) / rows),
            (row + 1, column + 1),
        )
        for row, column in places
    ]
    return [*tiles, View(np.asarray(preprocessing.fit(picture)), WHOLE)]
