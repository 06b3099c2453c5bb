"""Resizes a learned grid of positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def resize_grid(grid: Float[np.ndarray, "rows columns width"], rows: int, columns: int) -> np.ndarray:
    """Bicubic, between patch centres, as `transformers` does it."""
    down, across = _cubic_weights(grid.shape[0], rows), _cubic_weights(grid.shape[1], columns)
    return np.einsum("ri,cj,ijd->rcd", down, across, grid, optimize=True).astype(grid.dtype)


def resizing_matrix(old: int, new: int) -> Float[np.ndarray, "new*new old*old"]:
    """`resize_grid` for a square grid whose rows are laid end to end, as a product that gradients pass through."""
    return np.kron(_cubic_weights(old, new), _cubic_weights(old, new)).astype(np.float32)


def naflex_weights(grids: Float[Array, "batch patches 2"], old: int) -> Float[Array, "batch patches old*old"]:
    """Each patch's weights on the learned positions, for bilinear resizing with antialiasing to its (rows, columns).

    The grids are values and not shapes, so one compiled program serves all pictures.
    """
    grids = jnp.maximum(grids, 1).astype(jnp.int32)
    cells = jnp.stack(jnp.divmod(jnp.arange(grids.shape[1]), grids[..., 1]), axis=-1)[..., None]
    ratios = old / grids[..., None]
    weights = jnp.maximum(1 - jnp.abs(jnp.arange(old) + 0.5 - (cells + 0.5) * ratios) / jnp.maximum(ratios, 1), 0)
    weights /= jnp.maximum(weights.sum(axis=-1, keepdims=True), 1e-6)  # Padding lies beyond the grid.
    return (weights[..., 0, :, None] * weights[..., 1, None, :]).reshape(*grids.shape[:2], -1)


def _cubic_weights(old: int, new: int, a: float = -0.75) -> Float[np.ndarray, "new old"]:
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centres[:, None])
    kernel = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], np.clip(taps, 0, old - 1)), kernel)
    return weights
