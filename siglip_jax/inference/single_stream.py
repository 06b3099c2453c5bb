"""ViLT and VisualBERT, ready to use."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import einops
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from siglip_jax.data.images import ImageLike, decode
from siglip_jax.data.sampling import rounded_up
from siglip_jax.errors import UserError
from siglip_jax.inference.fusion import FusionModel, Prompts, Texts, padded, requests, sigmoid
from siglip_jax.inference.model import decoding_threads
from siglip_jax.inference.vlm import Answer, Sampling
from siglip_jax.models.fusion.vilt import Patches
from siglip_jax.models.fusion.visual_bert import Regions

_PURPOSES = {"match": "matching", "question": "answering questions", "classes": "classifying", "none": "no task"}
# A picture's longer side is at most this many times the size that its shorter one aims at, as in DETR.
_LONGER_SIDE = 1333 / 800
_REGION_STEP = 4


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of the answers that a model knows."""

    text: str
    logit: float
    probability: float


class SingleStreamModel(FusionModel):
    # The image's tokens go through every layer again with each text.
    texts_per_pass: ClassVar[int] = 8
    # How many logits a matching head gives.
    _match_outputs: ClassVar[int]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.description.architecture.labels

    def _require(self, *heads: str) -> None:
        if (own := self.description.architecture.head) not in heads:
            raise UserError(
                f"{self.reference or 'This model'} has a head for {_PURPOSES[own]}, and none for {_PURPOSES[heads[0]]}."
            )

    def check_can_match(self) -> None:
        self._require("match")

    def logits(self, images: Any, texts: Texts) -> Float[np.ndarray, "images texts outputs"]:
        """The head's outputs for every image with every text. Without a head, they are the pooler's."""
        return self.score_all("pair_logits", images, texts, (self._outputs,))

    @property
    def _outputs(self) -> int:
        architecture = self.description.architecture
        return architecture.text.width if architecture.head == "none" else len(self.labels) or self._match_outputs

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(logits - np.logaddexp.reduce(logits))

    def answer(self, images: Any, questions: Texts, *, top: int = 5) -> list[list[Choice]]:
        """For each image and its question, the `top` answers, best first. A single one of either serves for all."""
        self._require("question", "classes")
        if top < 1:
            raise UserError(f"top is at least 1, not {top}.")
        images, rows = list(self.image_list(images)), self.token_rows(questions)
        if 1 not in (len(images), len(rows)) and len(images) != len(rows):
            raise UserError(
                f"There are {len(images)} images and {len(rows)} questions. Give as many, or one of either."
            )
        numbers = [range(len(rows))] if len(images) == 1 else [[row % len(rows)] for row in range(len(images))]
        scores = self.score_pairs(zip(images, numbers, strict=True), rows, method="pair_logits")
        return [self._choices(logits, top) for own in scores for logits in own]

    def _choices(self, logits: np.ndarray, top: int) -> list[Choice]:
        probabilities, best = self._probabilities(logits), np.argsort(-logits, kind="stable")[:top]
        return [Choice(self.labels[label], float(logits[label]), float(probabilities[label])) for label in best]


class ViltModel(SingleStreamModel):
    """A picture keeps its shape, so pictures differ in their number of patches."""

    _match_outputs = 1

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        """ViLT was trained to judge each answer alone."""
        return sigmoid(logits)

    @property
    def image_size(self) -> int:
        architecture = self.description.architecture
        return architecture.grid**2 * architecture.text.width

    def _fit(self, picture: Image.Image) -> Image.Image:
        architecture, side = self.description.architecture, self.preprocessing.resolution
        scale = side / min(picture.size)
        sides = [side if own == min(picture.size) else scale * own for own in picture.size]
        shrink = min(int(_LONGER_SIDE * side) / max(sides), 1)
        step = architecture.size_divisor
        # A thin strip still gets one row of patches.
        width, height = (max(int(shrink * own + 0.5) // step * step, architecture.patch_size) for own in sides)
        return picture.resize((width, height), self.preprocessing.resampling)

    def image_row(self, image: ImageLike, name: str | None = None) -> UInt8[np.ndarray, "rows columns values 3"]:
        pixels, patch = np.asarray(decode(image, name, then=self._fit)), self.description.architecture.patch_size
        whole = pixels[: len(pixels) // patch * patch, : pixels.shape[1] // patch * patch]
        return einops.rearrange(whole, "(h i) (w j) c -> h w (i j) c", i=patch, j=patch)

    def stack_images(self, rows: Sequence[np.ndarray]) -> Patches:
        grid = np.array([row.shape[:2] for row in rows], np.int32)
        # Pictures of 1:1, 4:3 and 3:2 then need no padding at the released size.
        count = rounded_up(int(grid.prod(axis=1).max()), 2 * self.description.architecture.grid)
        return Patches(padded([row.reshape(-1, *row.shape[2:]) for row in rows], count), grid)  # type: ignore[arg-type]

    def preprocess(self, images: Iterable[ImageLike] | ImageLike) -> Patches:  # type: ignore[override]
        """What `module` takes of one or more pictures."""
        with decoding_threads() as in_threads:
            if not (rows := list(in_threads(self.image_row, self.image_list(images)))):
                raise UserError("There is no picture to prepare.")
        pixels, grid = self.stack_images(rows)
        return Patches(self.preprocessing.normalise(pixels), grid)

    def generate(self, images: Any, prompt: str | None = None, **options: Any) -> list[Answer]:
        """The best answer to the question `prompt`, so that `siglip generate` serves this model too."""
        return self.generate_batch([images], [prompt], **options)[0]

    def generate_batch(
        self, images: Sequence[Any], prompts: Prompts = None, *, crops: bool | None = None, **sampling: Any
    ) -> list[list[Answer]]:
        self._require("question")
        if crops or Sampling(**sampling).temperature:
            raise UserError("ViLT picks one of a fixed list of answers, so it takes no crops and no temperature.")
        asked = requests(self, images, prompts)
        if not all(questions := [question for _, question in asked]):
            raise UserError("ViLT answers a question. Give one as the prompt.")
        choices = self.answer([image for image, _ in asked], questions, top=1)
        return [
            [Answer(best.text, [self.labels.index(best.text)], True, len(ids))]
            for (best,), ids in zip(choices, self.token_rows(questions), strict=True)
        ]


class VisualBertModel(SingleStreamModel):
    """In place of a picture, it takes an array of shape (regions, dim), with any number of regions."""

    _match_outputs = 2

    @property
    def preprocessing(self) -> Any:
        raise UserError("VisualBERT reads the features of an image's regions, and cannot read pictures.")

    @property
    def image_size(self) -> int:
        return 36 * self.description.architecture.text.width  # Detectors usually give 36 regions.

    def image_list(self, images: Any) -> Iterable[Any]:
        is_one = (
            images.ndim < 3
            if hasattr(images, "ndim")
            else not isinstance(images, Iterable) or isinstance(images, str | bytes)
        )
        return [images] if is_one else images

    def image_row(self, image: Any, name: str | None = None) -> Float[np.ndarray, "regions dim"]:
        features, dim = np.asarray(image), self.description.architecture.region_dim
        if features.dtype.kind != "f" or features.shape[1:] != (dim,) or not np.isfinite(features).all():
            given = f"{features.dtype} of shape {features.shape}" if features.ndim else f"a {type(image).__name__}"
            raise UserError(
                f"VisualBERT reads a detector's features, and no pictures: for each image, finite floats of shape "
                f"(regions, {dim}), not {given}."
            )
        return features.astype(np.float32)

    def stack_images(self, rows: Sequence[np.ndarray]) -> Regions:
        count = rounded_up(max(1, *map(len, rows)), _REGION_STEP)
        return Regions(padded(rows, count), padded([np.ones(len(row), bool) for row in rows], count))  # type: ignore[arg-type]
