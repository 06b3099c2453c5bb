"""A model that reads a text together with an image, ready to use."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float, Int32

from siglip_jax import cluster, sharding
from siglip_jax.data.images import as_image_list
from siglip_jax.data.sampling import chunks, rounded_up
from siglip_jax.errors import UserError
from siglip_jax.inference.dual_encoder import DualEncoderModel
from siglip_jax.inference.model import Model, decoding_threads
from siglip_jax.models.base import Network
from siglip_jax.models.fusion.bert import BertTower
from siglip_jax.trees import Tree

Texts = Iterable[str] | str
# One for each image, or one for all.
Prompts = Sequence[str | None] | str | None
# BERT's texts are padded to a multiple of this, so that similar ones share a compiled program.
_LENGTH_STEP = 16
_IMAGES_PER_DEVICE = 8
# How many of a dual encoder's best candidates are reranked, unless the caller says.
_RERANKED = 16


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read_images(module: Network, preprocessing: Any, params: Tree, images: Any) -> Any:
    images = jax.tree.map(lambda x: preprocessing.normalise(x) if x.dtype == np.uint8 else x, images)
    return module.apply({"params": params}, images, method="read_images")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(module: Network, method: str, params: Tree, images: Any, ids: jax.Array) -> jax.Array:
    assert module.compute.mesh
    scores = module.apply({"params": params}, images, ids, method=method)
    return jax.lax.with_sharding_constraint(scores, sharding.replicated(module.compute.mesh))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """SciPy's takes longer to import than one picture takes to classify."""
    return np.exp(-np.logaddexp(0, -logits))


def count_reranked(rerank: Any, rerank_top: int | None, at_least: int = 1) -> int:
    """The K of a command's `rerank` and `rerank_top`, or 0 for no reranking."""
    if rerank_top is not None and (rerank is None or rerank_top < 1):
        raise UserError("--rerank-top takes a number from 1 up, and goes with --rerank MODEL.")
    return 0 if rerank is None else rerank_top or max(_RERANKED, at_least)


def padded(rows: Sequence[np.ndarray], length: int, value: Any = 0) -> np.ndarray:
    """Arrays that differ in their first axis, as one."""
    stacked = np.full((len(rows), length, *rows[0].shape[1:]), value, rows[0].dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked


class ImageReader(Model):
    """Its module has `read_images`. Its `batch_size` is the number of images per device in one pass."""

    tokenize = DualEncoderModel.tokenize

    def token_rows(self, texts: Texts) -> list[Int32[np.ndarray, " length"]]:
        """Each text's ids, without the padding if the model does not read that."""
        tower, rows = self.description.architecture.text, []
        for chunk in chunks([texts] if isinstance(texts, str) else texts, 1024):
            ids = self.tokenize(chunk)  # type: ignore[misc]
            ends = (
                tower.length - (ids[:, ::-1] != tower.pad_id).argmax(axis=1) if isinstance(tower, BertTower) else None
            )
            rows += list(ids) if ends is None else [row[:end].copy() for row, end in zip(ids, ends, strict=True)]
        return rows

    def padded_length(self, longest: int) -> int:
        return min(rounded_up(longest, _LENGTH_STEP), self.description.architecture.text.length)

    def image_list(self, images: Any) -> Iterable[Any]:
        return as_image_list(images)

    def image_row(self, image: Any, name: str | None = None) -> Any:
        """One image, as `stack_images` takes it. This runs in threads."""
        return self.preprocessing.pixels(image, name)

    def stack_images(self, rows: Sequence[Any]) -> Any:
        """What `read_images` takes, but with pixels as `uint8`."""
        return np.stack(rows)

    @property
    def image_size(self) -> int:
        """How many numbers a layer has for one image."""
        tower = self.description.architecture.image
        return tower.tokens * tower.width

    @property
    def avoids_padding(self) -> bool:
        """On a CPU, a row of a large model costs more than compiling a program for another number of rows."""
        return sharding.platform_of(self.mesh) == "cpu" and self.image_size > 2**14 and not self.batch_size

    def images_per_device(self, texts_each: int = 1) -> int:
        enough = int(np.clip(2**19 // (self.image_size * max(texts_each, 1)), 1, _IMAGES_PER_DEVICE))
        return 1 << enough.bit_length() - 1 if self.avoids_padding else self.batch_size or _IMAGES_PER_DEVICE

    @property
    def frozen_module(self) -> Network:
        """With no gradient wanted, a tower's layers are read where they lie."""
        architecture = self.description.architecture
        depths = (getattr(getattr(architecture, name, None), "depth", 0) for name in ("image", "text"))
        return self.description.module(self.compute).clone(frozen_layers=tuple(depths))

    def on_devices(self, rows: Any) -> Any:
        return jax.tree.map(lambda own: cluster.from_whole(own, sharding.row_sharding(self.mesh)), rows)

    def read_images(
        self, items: Iterable[Any], to_row: Callable[[Any], Any], texts_each: int = 1
    ) -> Iterator[tuple[list[Any], Any]]:
        """Some items at a time, with what the module makes of their images. Only the last may end in padding."""
        if lacking := self.module.shapes().keys() - self.params.keys():
            raise UserError(f"The model's {min(lacking)} part was not loaded. Load it without `towers`.")
        most, devices = self.images_per_device(texts_each), self.mesh.size
        read = functools.partial(_read_images, self.frozen_module, self.description.preprocessing, self.params)
        with decoding_threads() as in_threads:
            for chunk in chunks(items, most * devices):
                self.between_batches()
                rows = list(in_threads(to_row, chunk))
                count = -(-len(rows) // devices) if self.avoids_padding else most
                rows += rows[-1:] * (count * devices - len(rows))
                for part in _passes(count, most) if self.avoids_padding else [slice(0, most)]:
                    own = slice(part.start * devices, part.stop * devices)
                    yield chunk[own], read(self.on_devices(self.stack_images(rows[own])))


class FusionModel(ImageReader):
    """Each image is encoded once in a call, however many texts it is read with."""

    # For each image. It is a power of two.
    texts_per_pass: ClassVar[int] = 32

    def match(self, images: Any, texts: Texts) -> Float[np.ndarray, "images texts"]:
        """The probability that they belong together, for every image with every text."""
        return sigmoid(self.match_logits(images, texts))

    def match_logits(self, images: Any, texts: Texts) -> Float[np.ndarray, "images texts"]:
        """`match` as log odds, which still differ where the probabilities round to 1."""
        self.check_can_match()
        return self.score_all("match_logits", images, texts)

    def check_can_match(self) -> None:
        """Refuses a checkpoint whose head does something else."""

    def score_all(self, method: str, images: Any, texts: Texts, outputs: tuple[int, ...] = ()) -> np.ndarray:
        rows = self.token_rows(texts)
        pairs = ((image, range(len(rows))) for image in self.image_list(images))
        scores = list(self.score_pairs(pairs, rows, method=method))
        return np.array(scores, np.float32).reshape(len(scores), len(rows), *outputs)

    def score_pairs(
        self,
        pairs: Iterable[tuple[Any, Iterable[int]]],
        texts: Sequence[np.ndarray],
        to_row: Callable[[Any], Any] | None = None,
        *,
        method: str = "match_logits",
    ) -> Iterator[np.ndarray]:
        """For each (image, numbers of its `texts`), a score for each number. The `texts` are from `token_rows`."""
        listed, prepare = ((image, list(numbers)) for image, numbers in pairs), to_row or self.image_row
        # Images that share a pass are padded to one number of texts.
        for count, alike in itertools.groupby(listed, lambda pair: len(pair[1]) if self.avoids_padding else 0):
            for chunk, images in self.read_images(alike, lambda pair: prepare(pair[0]), count):
                yield from self._scores(method, images, [numbers for _, numbers in chunk], texts)

    def _scores(
        self, method: str, images: Any, wanted: list[list[int]], texts: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        pad_id, rows = self.tokenizer.pad_id, len(jax.tree.leaves(images)[0])
        # The longest first, so that the texts of one pass are about equally long.
        queues = [sorted(set(numbers), key=lambda number: (-len(texts[number]), number)) for numbers in wanted]
        found: list[dict[int, np.ndarray]] = [{} for _ in wanted]
        for columns in _passes(max(map(len, queues)), self.texts_per_pass):
            parts = {row: queue[columns] for row, queue in enumerate(queues) if queue[columns]}
            length = self.padded_length(max(len(texts[part[0]]) for part in parts.values()))
            ids = np.full((rows, columns.stop - columns.start, length), pad_id, np.int32)
            for row, part in parts.items():
                ids[row, : len(part)] = padded([texts[number] for number in part], length, pad_id)
            scores = np.asarray(_score(self.frozen_module, method, self.params, images, self.on_devices(ids)))
            for row, part in parts.items():
                found[row].update(zip(part, scores[row], strict=False))
        for own, numbers in zip(found, wanted, strict=True):
            if not np.isfinite(ordered := np.array([own[number] for number in numbers], np.float32)).all():
                raise UserError("The model's scores are not finite, so its weights are damaged or have diverged.")
            yield ordered


def _passes(count: int, most: int) -> Iterator[slice]:
    """Powers of two, so that few programs are compiled and none is padded: 13, at most 8, gives 8, 4 and 1."""
    start = 0
    while start < count:
        stop = start + min(most, 1 << (count - start).bit_length() - 1)
        yield slice(start, stop)
        start = stop


def requests(model: ImageReader, images: Sequence[Any], prompts: Prompts) -> list[tuple[Any, str]]:
    """(Image, prompt) from the arguments of `generate_batch`, for a model that reads one image and one string."""
    images = list(model.image_list(images))
    prompts = [prompts] * len(images) if isinstance(prompts, str | None) else list(prompts)
    if len(images) != len(prompts):
        raise UserError(f"There are images for {len(images)} prompts, and {len(prompts)} prompts.")
    if wrong := [prompt for prompt in prompts if not isinstance(prompt, str | None)]:
        raise UserError(f"This model holds no conversation: its prompt is a string, not {wrong[0]!r}.")
    lists = [list(model.image_list(own)) for own in images]
    if counts := [len(own) for own in lists if len(own) != 1]:
        raise UserError(f"This model reads one image at a time, and was given {counts[0]}.")
    return [(own[0], prompt or "") for own, prompt in zip(lists, prompts, strict=True)]
