"""The one image decoder, for training and for inference."""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from siglip_jax import files, patches
from siglip_jax.data import image_metadata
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
# Threads decode at most this many pixels between them. A larger picture is decoded alone.
_PIXELS_IN_FLIGHT = 100_000_000
# A JPEG larger than that is decoded at a fraction of its size, with at least this many pixels on each side.
_REDUCED_SIDE = 4096
_STRIP_PIXELS = 2**20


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
    # For NaFlex: the picture keeps its aspect ratio, and becomes at most this many patches of this side.
    max_patches: int | None = None
    patch_size: int | None = None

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

    def with_budget(self, max_patches: int | None, patch_size: int) -> "Preprocessing":
        """With None, it gives squares."""
        if not max_patches:
            return dataclasses.replace(self, max_patches=None, patch_size=None)
        return dataclasses.replace(self, max_patches=max_patches, patch_size=patch_size, shorter_side=None)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one picture's `pixels`."""
        if self.max_patches and self.patch_size:
            return self.max_patches, 3 * self.patch_size**2 + patches.GRID_BYTES
        return self.resolution, self.resolution, 3

    @property
    def needed_side(self) -> int:
        """A picture with no shorter side than this is not enlarged."""
        if self.max_patches and self.patch_size:
            return math.ceil(math.sqrt(self.max_patches)) * self.patch_size
        return self.shorter_side or self.resolution

    def size_for(self, width: float, height: float) -> tuple[int, int]:
        """The width and height at which the model sees a picture."""
        if not (self.max_patches and self.patch_size):
            return self.resolution, self.resolution
        rows, columns = patches.fitted_grid(height, width, self.patch_size, self.max_patches)
        return columns * self.patch_size, rows * self.patch_size

    def fit(self, image: Image.Image) -> Image.Image:
        side = self.resolution
        if self.shorter_side is None:
            return image.resize(self.size_for(*image.size), self.resampling)
        short, long = sorted(image.size)
        if long > 100 * short:  # Enlarging all of a thin strip would take gigabytes.
            return ImageOps.fit(image, (side, side), self.resampling)
        width, height = (int(self.shorter_side * length / short) for length in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        return image.resize((width, height), self.resampling).crop((left, top, left + side, top + side))

    def as_array(self, fitted: Image.Image | np.ndarray) -> UInt8[np.ndarray, "*shape"]:
        pixels = np.asarray(fitted)
        return (
            patches.pack(pixels, self.patch_size, self.max_patches) if self.max_patches and self.patch_size else pixels
        )

    def as_picture(self, array: UInt8[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "height width 3"]:
        return patches.unpack(array, self.patch_size) if self.patch_size else array

    def pixels(self, image: ImageLike, name: str | None = None) -> UInt8[np.ndarray, "*shape"]:
        return self.as_array(decode(image, name, then=self.fit))

    def normalise(self, pixels: Any) -> Any:
        """Takes NumPy or JAX arrays."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        if pixels.shape[-1] == 3 or not self.patch_size:
            return (pixels / np.float32(255) - mean) / std
        mean, std, grid = np.tile(mean, self.patch_size**2), np.tile(std, self.patch_size**2), patches.grid_of(pixels)
        values = (pixels[..., : -patches.GRID_BYTES] / np.float32(255) - mean) / std * (grid[..., :1] > 0)
        return pixels.__array_namespace__().concat([values, grid], axis=-1)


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


class _PixelBudget:
    def __init__(self) -> None:
        self._changed, self._taken = threading.Condition(), 0

    @contextlib.contextmanager
    def taking(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + pixels <= _PIXELS_IN_FLIGHT)
            self._taken += pixels
        try:
            yield
        finally:
            with self._changed:
                self._taken -= pixels
                self._changed.notify_all()


_BUDGET = _PixelBudget()


def decode(
    image: ImageLike,
    name: str | None = None,
    *,
    at_least: int | None = None,
    then: Callable[[Image.Image], Any] = lambda picture: picture,
) -> Any:
    """The picture as a person sees it: upright, 8-bit RGB, and on white where it is transparent.

    With `at_least`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, while both sides keep that many pixels.
    Threads should shrink the picture in `then`, whose result is returned, because that bounds their memory.
    """
    if isinstance(image, str | os.PathLike):
        name, image = name or os.fspath(image), read_image_file(image)
    name = name or "the image"
    if not isinstance(image, bytes | np.ndarray | Image.Image):
        raise UserError(f"An image is a path, bytes, an array or a PIL image, not a {type(image).__name__}.")
    with contextlib.ExitStack() as held:
        try:
            if isinstance(image, bytes):
                picture = _load(image, at_least, held)
            else:
                picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
                picture.load()
            turn, picture = image_metadata.turn_of(picture), _to_rgb(picture)
            picture = picture if turn is None else picture.transpose(turn)
        except Image.DecompressionBombError:
            raise BrokenExample(f"{name}: has more than the limit of {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise BrokenExample(f"{name}: {'is not an image that Pillow reads' if image else 'is empty'}") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types for a damaged file.
            raise BrokenExample(f"{name}: cannot be decoded ({error})") from None
        if turn is not None:
            picture.info = {}  # Its orientation must not be applied a second time.
        return then(picture)


def _load(content: bytes, at_least: int | None, held: contextlib.ExitStack) -> Image.Image:
    def attempt(content: bytes) -> Image.Image:
        held.close()
        picture = Image.open(io.BytesIO(content), formats=_formats(content))
        if (pixels := picture.width * picture.height) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if side := at_least or (pixels > _PIXELS_IN_FLIGHT and _REDUCED_SIDE):
            picture.draft(None, (side, side))
        held.enter_context(_BUDGET.taking(picture.width * picture.height))
        picture.load()
        return picture

    try:
        return attempt(content)
    except (Image.DecompressionBombError, MemoryError):
        raise
    except Exception as error:
        # Pillow parses text, profiles and thumbnails as it goes, and gives up on the picture if one is odd or large.
        bare, exif = image_metadata.without_metadata(content)
        try:
            picture = attempt(bare)
        except Exception:
            raise error from None
        picture.info["exif"] = exif
        return picture


def _formats(content: bytes) -> list[str]:
    return [*_pillows_formats(), *(_heif_format() if content[4:8] == b"ftyp" else ())]


@functools.cache
def _pillows_formats() -> list[str]:
    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Such an image is refused anyway.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg|Png)ImagePlugin")  # Of metadata.
    # Pillow reads EPS by running it in Ghostscript.
    return sorted((name for name in Image.ID if name != "EPS"), key=lambda name: name not in ("JPEG", "PNG"))


@functools.cache
def _heif_format() -> list[str]:
    """pillow-heif has the newer decoder, but its wheels are under the GPL, so only a user can choose to install it."""
    importlib.import_module(
        "pillow_heif" if importlib.util.find_spec("pillow_heif") else "pi_heif"
    ).register_heif_opener()
    return ["HEIF"]


def _to_rgb(image: Image.Image) -> Image.Image:
    is_deep = image.mode in ("I", "F") or image.mode.startswith("I;")
    if not (is_deep or image.has_transparency_data):
        return image if image.mode == "RGB" else image.convert("RGB")
    # Strip by strip, because each conversion takes several copies.
    rows = max(_STRIP_PIXELS // max(image.width, 1), 1)
    boxes = [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]
    white = _white_level(image, map(image.crop, boxes)) if is_deep else 255
    result = Image.new("RGB", image.size)
    for box in boxes:
        strip = image.crop(box)
        result.paste(_to_8_bits(strip, white) if is_deep else _on_white(strip), box)
    return result


def _on_white(image: Image.Image) -> Image.Image:
    image = image.convert("LA") if image.mode == "La" else image
    return Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))


def _finite(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)


def _white_level(image: Image.Image, strips: Iterable[Image.Image]) -> float:
    if image.mode.startswith("I;"):
        return 2.0 ** getattr(image, "tag_v2", {}).get(258, (16,))[0] - 1  # A TIFF may hold 12 bits in 16.
    # These modes do not say what white is: take the smallest usual range that holds the values.
    highest = max(float(_finite(strip).max()) for strip in strips)
    ranges = (2, 255, 65535) if image.mode == "F" else (255, 65535)
    return next((1 if top == 2 else top for top in ranges if highest <= top), highest)


def _to_8_bits(image: Image.Image, white: float) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white and a floating-point one black."""
    values = _finite(image)
    grey = np.clip(np.rint(values.astype(np.float32) * np.float32(255 / white)), 0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
