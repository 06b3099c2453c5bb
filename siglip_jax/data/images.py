"""The one image decoder, for training and for inference."""

import dataclasses
import functools
import io
import os
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from siglip_jax import files
from siglip_jax.errors import UserError

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

MAX_PIXELS = 250_000_000
SUFFIXES = frozenset((
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp", "tif", "tiff", "jp2", "j2k",
    "ppm", "pgm", "pbm", "pnm", "tga", "psd", "heic", "heif",
))  # fmt: skip
# Pillow's own limit would refuse the 200-megapixel photos of some phones.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
_WHITE = (255, 255, 255, 255)


class BrokenExample(UserError):
    """An example that cannot be used. Training replaces it; everything else stops."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a picture becomes the model's input. Pixels stay `uint8` until they are on the device."""

    resolution: int
    # If set, the shorter side is resized to this and the centre is cut out. If not, the picture is squashed.
    shorter_side: int | None = None
    filter: Filter = "bilinear"
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)

    @classmethod
    def clip(cls, resolution: int) -> "Preprocessing":
        mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
        return cls(resolution=resolution, shorter_side=resolution, filter="bicubic", mean=mean, std=std)

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.filter.upper()]

    def at_resolution(self, resolution: int) -> "Preprocessing":
        shorter_side = self.shorter_side and round(self.shorter_side * resolution / self.resolution)
        return dataclasses.replace(self, resolution=resolution, shorter_side=shorter_side)

    def fit(self, image: Image.Image) -> Image.Image:
        side = self.resolution
        if self.shorter_side is None:
            return image.resize((side, side), self.resampling)
        short, long = sorted(image.size)
        if long > 100 * short:  # Enlarging all of a thin strip would take gigabytes.
            return ImageOps.fit(image, (side, side), self.resampling)
        width, height = (int(self.shorter_side * length / short) for length in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        return image.resize((width, height), self.resampling).crop((left, top, left + side, top + side))

    def pixels(self, image: ImageLike, name: str | None = None) -> UInt8[np.ndarray, "side side 3"]:
        return np.asarray(self.fit(decode(image, name)))

    def normalise(self, pixels: Any) -> Any:
        """Takes NumPy or JAX arrays."""
        return (pixels / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


def as_image_list(images: Any) -> Iterable[ImageLike]:
    is_one = (
        images.ndim < 4
        if isinstance(images, np.ndarray)
        else isinstance(images, str | os.PathLike | bytes | Image.Image)
    )
    return [images] if is_one else images


def read_image_file(path: files.PathLike) -> bytes:
    try:
        return files.read_bytes(os.fspath(path))
    except (FileNotFoundError, NotADirectoryError):
        raise BrokenExample(f"{path}: there is no such image file") from None
    except (IsADirectoryError, PermissionError, ValueError) as error:
        raise BrokenExample(f"{path}: cannot be opened ({error})") from None


def decode(image: ImageLike, name: str | None = None, *, at_least: int | None = None) -> Image.Image:
    """The picture as a person sees it: upright, 8-bit RGB, and on white where it is transparent.

    With `at_least`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, while both sides keep that many pixels.
    """
    if isinstance(image, str | os.PathLike):
        name, image = name or os.fspath(image), read_image_file(image)
    name = name or "the image"
    if not isinstance(image, bytes | np.ndarray | Image.Image):
        raise UserError(f"An image is a path, bytes, an array or a PIL image, not a {type(image).__name__}.")
    try:
        if isinstance(image, bytes):
            picture = Image.open(io.BytesIO(image), formats=_safe_formats())
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                picture.draft(None, (at_least, at_least))
            ImageOps.exif_transpose(picture, in_place=True)
            return _to_rgb(picture)
        return _to_rgb(Image.fromarray(image) if isinstance(image, np.ndarray) else ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise BrokenExample(f"{name}: has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BrokenExample(f"{name}: {'is not an image that Pillow reads' if image else 'is empty'}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise BrokenExample(f"{name}: cannot be decoded ({error})") from None


@functools.cache
def _safe_formats() -> list[str]:
    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Such an image is refused anyway.
    # Pillow reads EPS by running it in Ghostscript.
    return sorted((name for name in Image.ID if name != "EPS"), key=lambda name: name not in ("JPEG", "PNG"))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        image = _to_8_bits(image)
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white and a floating-point one black."""
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    if image.mode.startswith("I;"):
        white = 2.0 ** getattr(image, "tag_v2", {}).get(258, (16,))[0] - 1  # A TIFF may hold 12 bits in 16.
    else:
        # These modes do not say what white is: take the smallest usual range that holds the values.
        ranges = (2, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((1 if top == 2 else top for top in ranges if values.max() <= top), values.max())
    grey = np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
