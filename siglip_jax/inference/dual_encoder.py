"""A SigLIP or CLIP model that is ready to use."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int32

from siglip_jax import sharding
from siglip_jax.data.images import ImageLike, as_image_list
from siglip_jax.data.records import Record, Source
from siglip_jax.data.sources.parquet import is_same_tower
from siglip_jax.errors import UserError, suggest
from siglip_jax.inference import captioner
from siglip_jax.inference.model import Model, decoding_threads, unit_vectors
from siglip_jax.inference.passes import in_passes
from siglip_jax.inference.vlm import Answer, Images, Sampling
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.storage import fingerprints
from siglip_jax.trees import Tree

Embeddings = Float[np.ndarray, "count dim"]
_TOWERS = ("image", "text")
_MAX_ROWS = 64


def _run_tower(
    encoder: DualEncoder, preprocessing: Any, tower: str, pooled: bool, params: Tree, inputs: jax.Array
) -> jax.Array:
    inputs = preprocessing.normalise(inputs) if tower == "image" else inputs
    outputs = encoder.bind({"params": params}).encode(tower, inputs, "pooled" if pooled else "embedding")
    assert encoder.compute.mesh
    return jax.lax.with_sharding_constraint(outputs, sharding.replicated(encoder.compute.mesh))


_encode_on_accelerator = jax.jit(_run_tower, static_argnums=(0, 1, 2, 3))
# The default schedule copies the last layer's weights off their stack at the start, into memory that is then cold.
_encode = jax.jit(
    _run_tower,
    static_argnums=(0, 1, 2, 3),
    compiler_options={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
)


class DualEncoderModel(Model):
    """Inputs run in batches of one fixed size. On a CPU, a large tower takes a few inputs one at a time instead."""

    @classmethod
    def shapes_to_load(cls, shapes: Tree, compute: Compute, towers: Sequence[str]) -> Tree:
        towers = [towers] if isinstance(towers, str) else towers
        if unknown := [name for name in towers if name not in _TOWERS]:
            raise UserError(f"There is no tower called {unknown[0]!r}. {suggest(unknown[0], _TOWERS)}")
        unwanted = set(_TOWERS) - set(towers)
        return {
            part: own for part, own in shapes.items() if part not in unwanted and not (unwanted and part == "captioner")
        }

    @property
    def scale(self) -> float:
        return float(np.exp(np.asarray(self.params["log_scale"])))

    @property
    def bias(self) -> float:
        return float(self.params.get("bias", 0))

    @property
    def image_fingerprint(self) -> str | None:
        """Of the image tower as it is now, which a user may have changed since it was loaded."""
        if self.description.architecture.image is None or "image" not in self.params:
            return self.stored.image_fingerprint if self.stored else self.description.image_fingerprint
        is_as_loaded = self.stored and self.reference and self.description is self.stored.description
        return self._fingerprint_as_loaded if is_as_loaded else self._fingerprint()

    def _fingerprint(self) -> str:
        tower = self.description.architecture.image
        return fingerprints.image_fingerprint(tower, self.preprocessing, self.params["image"])

    @functools.cached_property
    def _fingerprint_as_loaded(self) -> str:
        """Hashing the tower takes as long as embedding a picture."""
        return self._fingerprint()

    def encode_images(self, images: Iterable[ImageLike] | ImageLike) -> Embeddings:
        """Unit-length embeddings of paths, PIL images, encoded bytes or `uint8` arrays."""
        return self.encode_pixels(as_image_list(images), self.preprocessing.pixels)

    def encode_texts(self, texts: Iterable[str] | str) -> Embeddings:
        """Unit-length embeddings. A text longer than the model's length is cut short."""
        return self._run("text", _as_text_list(texts), self.tokenize)

    def pooled_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """The text tower's features before its projector."""
        return self._run("text", texts, self.tokenize, pooled=True)

    def tokenize(self, texts: Iterable[str] | str) -> Int32[np.ndarray, "texts length"]:
        """What `module` takes of texts."""
        if not (tower := self.description.architecture.text):
            raise UserError("This model has no text tower.")
        ids = self.tokenizer(_as_text_list(texts))
        if ids.max(initial=0) >= tower.vocab_size:
            raise UserError(f"The tokenizer gave the id {ids.max()}, but the model has {tower.vocab_size} tokens.")
        return ids

    def logits(
        self, images: Iterable[ImageLike] | ImageLike, texts: Iterable[str] | str
    ) -> Float[np.ndarray, "images texts"]:
        """`scale * cosine + bias` for every image with every text."""
        return self.scale * (self.encode_images(images) @ self.encode_texts(texts).T) + self.bias

    def generate(self, images: Images, prompt: str | None = None, **options: Any) -> list[Answer]:
        """For a model with a decoder: a caption of one picture, or with a `prompt` the box of that phrase."""
        return self.generate_batch([images], prompt, **options)[0]

    def generate_batch(
        self, images: Sequence[Images], prompts: Any = None, *, crops: bool | None = None, **sampling: Any
    ) -> list[list[Answer]]:
        if crops:
            raise UserError("This model reads a picture whole, and takes no crops.")
        return captioner.generate_batch(self, images, prompts, Sampling(**sampling))

    def encode_pixels(
        self, items: Iterable[Any], to_pixels: Callable[[Any], np.ndarray], *, pooled: bool = False
    ) -> Embeddings:
        """With `pooled`, the tower's features before its projector."""
        with decoding_threads() as in_threads:
            return self._run("image", items, lambda chunk: np.stack(list(in_threads(to_pixels, chunk))), pooled)

    def encode_records(self, source: Source, records: Iterable[Record], *, pooled: bool = False) -> Embeddings:
        """Embeddings of a source's pictures, or the ones that it holds in their place."""
        if source.embedding_dim is None:
            preprocessing = self.preprocessing
            return self.encode_pixels(
                records, lambda record: preprocessing.pixels(record.content(), record.name), pooled=pooled
            )
        fingerprint = self.image_fingerprint if self.stored else None
        check_embeddings_fit(source, self.description.architecture.embed_dim, fingerprint)
        return unit_vectors(np.stack([np.asarray(record.content()) for record in records]))

    def rows_in_a_pass(self, tower: str) -> int:
        return self.mesh.size * self.rows_per_device(tower)

    def rows_per_device(self, tower: str) -> int:
        shape = self.description.architecture.towers[tower]
        # A CPU is at full speed with a few rows.
        on_cpu = int(np.clip(2**19 // (shape.tokens * shape.width), 1, _MAX_ROWS))
        return self.batch_size or (on_cpu if sharding.platform_of(self.mesh) == "cpu" else _MAX_ROWS)

    def _run(
        self, tower: str, items: Iterable[Any], prepare: Callable[[Sequence[Any]], np.ndarray], pooled: bool = False
    ) -> Embeddings:
        if tower not in self.description.architecture.towers:
            raise UserError(f"This model has no {tower} tower.")
        if tower not in self.params:
            raise UserError(f"The {tower} tower was not loaded. Add it to the `towers` of `siglip_jax.load`.")
        architecture = self.description.architecture
        depth = architecture.towers[tower].depth
        encoder = self.description.module(self.compute).clone(frozen_layers=(depth, depth))
        compiled = _encode if sharding.platform_of(self.mesh) == "cpu" else _encode_on_accelerator
        encode = functools.partial(compiled, encoder, self.description.preprocessing, tower, pooled, self.params)
        outputs, rows, items = [], self.rows_per_device(tower), iter(items)
        if rows < _MAX_ROWS and not self.batch_size and jax.process_count() == 1:
            # Padding costs as much as real rows, and a row alone costs up to half as much again as one in a batch.
            few = 2 * rows // 3 * self.mesh.size
            first = list(itertools.islice(items, few + 1))
            rows, items = 1 if len(first) <= few else rows, itertools.chain(first, items)
        for batch in in_passes(encode, items, prepare, self.mesh, rows):
            self.between_batches()
            outputs.append(batch)
        return np.concatenate(outputs) if outputs else np.zeros((0, architecture.embed_dim), np.float32)


def _as_text_list(texts: Iterable[str] | str) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise UserError(f"A text must be a string, not {wrong[0]!r}.")
    return texts


def check_finite(values: np.ndarray) -> np.ndarray:
    """Embeddings, or their products."""
    if not np.isfinite(values).all():
        raise UserError("The model's embeddings are not finite, so its weights are damaged or have diverged.")
    return values


def check_embeddings_fit(source: Source, embed_dim: int, image_fingerprint: str | None) -> None:
    where, maker = source.location.where, source.embedding_model or {}
    if source.embedding_dim != embed_dim:
        raise UserError(
            f"{where} holds embeddings of length {source.embedding_dim}, and this model's have {embed_dim}."
        )
    if not is_same_tower(maker.get("image_fingerprint"), image_fingerprint):
        raise UserError(
            f"{where} was made by another model, {maker.get('model') or 'which was not saved'}. "
            "Use that one, or embed the images again."
        )
