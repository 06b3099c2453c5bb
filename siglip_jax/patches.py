"""NaFlex: a picture at its own aspect ratio, as at most a budget of patches.

It is one array with a row for each patch of the budget, in reading order. A row has the patch's pixels, and then the
rows and columns of the picture's grid, which are zero in the padding. So pictures of all shapes stack into a batch.
"""

import math
from typing import Any

import einops
import numpy as np
from jaxtyping import UInt8

# On the host, each of the grid's two sides takes two bytes.
GRID_BYTES = 4
# As in the released processor, which enlarges a picture at most 100 times.
_SCALES, _TOLERANCE = (1e-6, 100.0), 1e-5


def fitted_grid(height: float, width: float, patch_size: int, budget: int) -> tuple[int, int]:
    """The (rows, columns) at the largest scale that keeps to the budget. Each side is rounded up to whole patches."""

    def grid(scale: float) -> tuple[int, int]:
        return max(math.ceil(height * scale / patch_size), 1), max(math.ceil(width * scale / patch_size), 1)

    low, high = _SCALES
    while high - low >= _TOLERANCE:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(grid(middle)) <= budget else (low, middle)
    rows, columns = grid(low)
    return min(rows, budget), min(columns, budget)


def pack(pixels: UInt8[np.ndarray, "height width 3"], patch_size: int, budget: int) -> UInt8[np.ndarray, "budget row"]:
    rows, columns = pixels.shape[0] // patch_size, pixels.shape[1] // patch_size
    packed = np.zeros((budget, 3 * patch_size**2 + GRID_BYTES), np.uint8)
    packed[: rows * columns, :-GRID_BYTES] = einops.rearrange(
        pixels, "(h i) (w j) c -> (h w) (i j c)", h=rows, w=columns
    )
    packed[: rows * columns, -GRID_BYTES:] = *divmod(rows, 256), *divmod(columns, 256)
    return packed


def grid_of(packed: Any) -> Any:
    """Of NumPy or JAX bytes: each patch's (rows, columns), as floats."""
    return packed[..., -GRID_BYTES::2] * np.float32(256) + packed[..., 1 - GRID_BYTES :: 2]


def unpack(packed: UInt8[np.ndarray, "budget row"], patch_size: int) -> UInt8[np.ndarray, "height width 3"]:
    rows, columns = grid_of(packed[0]).astype(int)
    real = packed[: rows * columns, :-GRID_BYTES]
    return einops.rearrange(real, "(h w) (i j c) -> (h i) (w j) c", h=rows, i=patch_size, c=3)


def real_tokens(inputs: Any, tokens: int | None = None) -> Any:
    """Which of a tower's tokens are not padding, given what it read. A class token comes first. None for squares."""
    if inputs.ndim != 3:
        return None
    added = ((0, 0), (tokens - inputs.shape[1] if tokens else 0, 0))
    return inputs.__array_namespace__().pad(inputs[..., -1] > 0, added, constant_values=True)
