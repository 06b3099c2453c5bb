"""Resizes a learned grid of positions."""

import numpy as np
from jaxtyping import Float


def resize_grid(grid: Float[np.ndarray, "rows columns width"], rows: int, columns: int) -> np.ndarray:
    """Bicubic, between patch centres, as `transformers` does it."""
    down, across = _cubic_weights(grid.shape[0], rows), _cubic_weights(grid.shape[1], columns)
    return np.einsum("ri,cj,ijd->rcd", down, across, grid, optimize=True).astype(grid.dtype)


def resizing_matrix(old: int, new: int) -> Float[np.ndarray, "new*new old*old"]:
    """`resize_grid` for a square grid whose rows are laid end to end, as a product that gradients pass through."""
    return np.kron(_cubic_weights(old, new), _cubic_weights(old, new)).astype(np.float32)


def _cubic_weights(old: int, new: int, a: float = -0.75) -> Float[np.ndarray, "new old"]:
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centres[:, None])
    kernel = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], np.clip(taps, 0, old - 1)), kernel)
    return weights
