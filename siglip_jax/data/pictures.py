"""A training record's pixels, as one model reads them."""

import dataclasses
import functools
import math

import numpy as np

from siglip_jax.data import images
from siglip_jax.data.augment import Augmenter
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.order import Chance, Draw, generator
from siglip_jax.data.records import Record, short_hash
from siglip_jax.data.training_set import TrainingSet

_MAX_CACHED_BYTES = 2**30


@dataclasses.dataclass
class Pictures:
    """All with one seed make the same crop at a position, whatever their `preprocessing`."""

    data: TrainingSet
    seed: int
    preprocessing: Preprocessing | None
    views: int = 1

    def __post_init__(self) -> None:
        self._augmenter = self.preprocessing and Augmenter(self.data.config.augment, self.preprocessing)
        self._cache: dict[tuple[int, int], tuple[np.ndarray, bytes]] = {}
        # A small set is seen many times, so it is decoded only once.
        self.are_cached = bool(
            self._augmenter
            and not self._augmenter.is_random
            and self.data.size * math.prod(self._augmenter.preprocessing.shape) <= _MAX_CACHED_BYTES
        )

    def __call__(self, position: int, draw: Draw, record: Record) -> tuple[list[np.ndarray], bytes]:
        """The views, and a key that is equal for copies of the picture."""
        cacheable = self.are_cached and draw.pool is self.data.parts[draw.part].source
        if cacheable and (cached := self._cache.get((draw.part, draw.place))):
            return [cached[0]] * self.views, cached[1]
        content = record.content()
        if isinstance(content, np.ndarray):
            return [content], short_hash(content.view(np.uint8))
        if not self._augmenter:
            return [], short_hash(content)
        augmenter, count, key = self._augmenter, self.views, short_hash(content)
        decode = functools.partial(images.decode, content, record.name, at_least=augmenter.needed_side)
        if augmenter.is_random:
            rng = generator(self.seed, Chance.AUGMENT, position)
            return decode(then=lambda picture: [augmenter(picture, rng) for _ in range(count)]), key
        pixels = augmenter.preprocessing.as_array(decode(then=augmenter.preprocessing.fit))
        if cacheable:
            self._cache[draw.part, draw.place] = pixels, key
        return [pixels] * count, key
