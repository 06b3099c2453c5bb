"""What SigLIP 2's further terms need of each example."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from siglip_jax.config.schema import AugmentConfig
from siglip_jax.config.siglip2 import Siglip2Config
from siglip_jax.data.augment import Augmenter
from siglip_jax.data.images import BrokenExample, Preprocessing, decode
from siglip_jax.data.order import Chance, Draw, generator
from siglip_jax.data.records import Record
from siglip_jax.data.regions import read_regions
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import ImageTower

_VIEW_CHANGES = AugmentConfig(flip=True, color_jitter=0.4, grayscale=0.2)


@dataclasses.dataclass(frozen=True)
class Regions:
    """One of the example's boxes with its phrase. Without any, the "box" is all zeros."""

    seed: int
    tokenize: Callable[[Sequence[str]], np.ndarray]

    def __call__(self, position: int, draw: Draw, record: Record) -> dict[str, np.ndarray]:
        try:
            regions = read_regions(record.boxes)
        except BrokenExample as error:
            raise BrokenExample(f"{record.name}: {error}") from None
        choice = generator(self.seed, Chance.REGION, position).integers(len(regions)) if len(regions) > 1 else 0
        phrase, box = regions[choice] if regions else ("", (0, 0, 0, 0))
        return {"phrase": self.tokenize([phrase])[0], "box": np.array(box, np.float32)}


class Views:
    """A global view with the numbers of its masked patches, and the local views. All are squares."""

    def __init__(self, seed: int, settings: Siglip2Config, tower: ImageTower, preprocessing: Preprocessing) -> None:
        side = settings.local_resolution or max(round(3 * tower.grid / 8), 1) * tower.patch_size
        if side < tower.patch_size or not settings.min_area <= settings.local_area < 1:
            raise UserError(
                f"siglip2.local_resolution must be at least one patch ({tower.patch_size}), and siglip2.local_area "
                "from siglip2.min_area to below 1."
            )
        square = preprocessing.with_budget(None, tower.patch_size)
        whole, part = (
            dataclasses.replace(_VIEW_CHANGES, min_crop_area=area) for area in (settings.local_area, settings.min_area)
        )
        self._global, self._local = (
            Augmenter(whole, square),
            Augmenter(part, square.at_resolution(side), settings.local_area),
        )
        self._seed, self._patches = seed, tower.grid**2
        self.local_side, self.local_views = side, settings.local_views * bool(settings.consistency_weight)
        self.masked = max(round(settings.masked_share * self._patches), 1)

    @property
    def shapes(self) -> dict[str, tuple[tuple[int, ...], type]]:
        shapes = {
            "global_view": (self._global.preprocessing.shape, np.uint8),
            "masked_patches": ((self.masked,), np.int32),
        }
        return shapes | (
            {"local_views": ((self.local_views, *self._local.preprocessing.shape), np.uint8)}
            if self.local_views
            else {}
        )

    def __call__(self, position: int, draw: Draw, record: Record) -> dict[str, np.ndarray]:
        rng = generator(self._seed, Chance.VIEWS, position)
        masked = np.sort(rng.permutation(self._patches)[: self.masked]).astype(np.int32)
        augmenters = [self._global, *[self._local] * self.local_views]
        side = max(augmenter.needed_side for augmenter in augmenters)
        whole, *parts = decode(
            record.content(), record.name, at_least=side, then=lambda picture: [own(picture, rng) for own in augmenters]
        )
        return {"global_view": whole, "masked_patches": masked} | ({"local_views": np.stack(parts)} if parts else {})
