"""Seeded inputs that every contestant makes alike."""

import numpy as np
from PIL import Image

QUESTION = "Describe this image in detail."


def embeddings(batch: int) -> np.ndarray:
    pairs = np.random.default_rng(0).standard_normal((2, batch, 768), np.float32)
    pairs[1] += pairs[0]
    return pairs / np.linalg.norm(pairs, axis=2, keepdims=True)


def training_batch(batch: int, resolution: int, length: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (batch, resolution, resolution, 3), np.uint8), rng.integers(
        0, vocab_size, (batch, length), np.int32
    )


def photos(count: int, side: int = 512) -> list[Image.Image]:
    """Detail at every scale, so that a JPEG of one is about as large as that of a photograph."""
    rng = np.random.default_rng(0)

    def layer(cells: int) -> np.ndarray:
        noise = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(noise.resize((side, side), Image.Resampling.BICUBIC)) / cells**0.5

    sizes = (4, 16, 64, 256)
    return [
        Image.fromarray((sum(map(layer, sizes)) / sum(cells**-0.5 for cells in sizes)).astype(np.uint8))
        for _ in range(count)
    ]


def captions(count: int) -> list[str]:
    return [f"a photo of item number {number} on a plain background" for number in range(count)]
