"""Random changes to a training picture."""

import dataclasses
import math

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageEnhance

from siglip_jax.config.schema import AugmentConfig
from siglip_jax.data.images import Preprocessing

_MAX_CROP_ASPECT = 4 / 3


@dataclasses.dataclass(frozen=True)
class Augmenter:
    settings: AugmentConfig
    preprocessing: Preprocessing
    max_crop_area: float = 1.0

    @property
    def is_random(self) -> bool:
        return self.settings != AugmentConfig()

    @property
    def needed_side(self) -> int:
        """How large a picture must be decoded, so that its smallest crop is not enlarged."""
        area, side = self.settings.min_crop_area, self.preprocessing.needed_side
        return side if area == 1 else math.ceil(side * math.sqrt(_MAX_CROP_ASPECT / area))

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> UInt8[np.ndarray, "*shape"]:
        settings = self.settings
        image = self._crop(image, rng) if settings.min_crop_area < 1 else self.preprocessing.fit(image)
        if settings.flip and rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if settings.rotation or settings.shear or settings.translation:
            image = self._warp(image, rng)
        if settings.color_jitter:
            for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhancer(image).enhance(1 + rng.uniform(-1, 1) * settings.color_jitter)
        if settings.hue_jitter:
            hsv = np.array(image.convert("HSV"))
            hsv[..., 0] += np.uint8(round(rng.uniform(-1, 1) * settings.hue_jitter * 256) % 256)
            image = Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")
        if rng.random() < settings.grayscale:
            image = image.convert("L").convert("RGB")
        pixels = np.asarray(image)
        if settings.noise:
            noise = rng.standard_normal(pixels.shape, np.float32) * (255 * settings.noise)
            pixels = np.clip(np.rint(pixels + noise), 0, 255).astype(np.uint8)
        return self.preprocessing.as_array(pixels)

    def _crop(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        """The aspect is relative to the picture's own, and is kept to what fits, so no draw is rejected."""
        area = rng.uniform(self.settings.min_crop_area, self.max_crop_area)
        aspect = math.exp(rng.uniform(-1, 1) * math.log(min(_MAX_CROP_ASPECT, 1 / area)))
        width, height = min(math.sqrt(area * aspect), 1), min(math.sqrt(area / aspect), 1)
        left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
        box = left * image.width, top * image.height, (left + width) * image.width, (top + height) * image.height
        size = self.preprocessing.size_for(width * image.width, height * image.height)
        return image.resize(size, self.preprocessing.resampling, box)

    def _warp(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        angle, shear = np.radians(rng.uniform(-1, 1, 2) * (self.settings.rotation, self.settings.shear))
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = rotation @ [[1, math.tan(shear)], [0, 1]]
        centre = np.array(image.size) / 2
        shift = centre - linear @ centre + rng.uniform(-1, 1, 2) * self.settings.translation * np.array(image.size)
        matrix = np.column_stack([linear, shift]).ravel().tolist()
        return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
