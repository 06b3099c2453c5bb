"""A vision-language model that is ready to use."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from siglip_jax import sharding
from siglip_jax.data.chat import Chat, Prompt
from siglip_jax.data.conversations import Messages
from siglip_jax.data.images import ImageLike, Preprocessing, as_image_list, decode
from siglip_jax.data.sampling import chunks, rounded_up
from siglip_jax.data.views import View, cut_views
from siglip_jax.errors import UserError
from siglip_jax.inference.model import Model, unit_vectors
from siglip_jax.inference.passes import in_passes
from siglip_jax.models.compute import Compute
from siglip_jax.models.language import generation
from siglip_jax.models.language.masks import Positions, positions_in
from siglip_jax.models.language.vlm import TOWER_TOKENS_ON_A_CPU, Vlm
from siglip_jax.trees import Tree

Images = Iterable[ImageLike] | ImageLike
MAX_SAMPLES, SEEDS = 1024, 2**31
# Lengths are rounded up to a multiple of this, so that similar prompts share a compiled program.
_LENGTH_STEP = 64
# The most that one device decodes at once: answers, and tokens in their caches. A prompt's samples stay together.
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 32, 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """At temperature 0, the likeliest token is always taken."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    samples: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        for is_valid, rule in (
            (self.max_new_tokens >= 1 and self.top_k >= 1, "max_new_tokens and top_k are at least 1"),
            (0 <= self.temperature < math.inf, "The temperature is 0 or more"),
            (0 < self.top_p <= 1, "top_p is above 0 and at most 1"),
            (1 <= self.samples <= MAX_SAMPLES, f"The number of samples is from 1 to {MAX_SAMPLES:,}"),
            (0 <= self.seed < SEEDS, "The seed is from 0 to 2,147,483,647"),
            (self.samples == 1 or self.temperature, "At temperature 0 all samples would be the same. Raise it"),
        ):
            if not is_valid:
                raise UserError(f"{rule}.")

    @property
    def sampler(self) -> generation.Sampler:
        return generation.Sampler(self.temperature, self.top_k, self.top_p)


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str
    # With the stop token, if one came.
    ids: list[int]
    # Whether the model ended it, and not a limit.
    finished: bool
    prompt_tokens: int


@functools.partial(jax.jit, static_argnums=(0, 1))
def _features(vlm: Vlm, preprocessing: Preprocessing, tower: Tree, pixels: jax.Array) -> jax.Array:
    assert vlm.compute.mesh
    features = vlm.bind({"params": {"image": tower}}).features(preprocessing.normalise(pixels))
    return jax.lax.with_sharding_constraint(features, sharding.replicated(vlm.compute.mesh))


@functools.partial(jax.jit, static_argnums=0)
def _logits(vlm: Vlm, params: Tree, ids: jax.Array, positions: Positions, features: jax.Array | None) -> jax.Array:
    model = vlm.bind({"params": params})
    return model.logits(model.read(ids, positions, None if features is None else model.project(features)))


def _rounded_up(length: int) -> int:
    return rounded_up(length, _LENGTH_STEP)


def _power_of_two(at_least: float) -> int:
    return 2 ** max(math.ceil(at_least) - 1, 0).bit_length()


def _padded_length(prompt: Prompt) -> int:
    """Views fill whole multiples of the step, so a few words beside them would otherwise take another."""
    words = int(np.sum(prompt.ids >= 0))
    return len(prompt.ids) - words + min(_power_of_two(max(words, 16)), _rounded_up(words))


class VisionLanguageModel(Model):
    """Its `batch_size` is the number of views per device in one pass of the image tower."""

    @classmethod
    def shapes_to_load(cls, shapes: Tree, compute: Compute, towers: Sequence[str]) -> Tree:
        # Each new token reads all of the decoder's matrices, so they are held in the type that they are used in.
        decoder = jax.tree.map(lambda x: x.update(dtype=compute.dtype) if x.ndim > 1 else x, shapes["decoder"])
        return shapes | {"decoder": decoder}

    @property
    def chat(self) -> Chat:
        return self.tokenizer

    @property
    def _bound(self) -> Any:
        return self.module.bind({"params": self.params})

    def views(self, image: ImageLike, name: str | None = None, *, crops: bool | None = None) -> list[View]:
        cropping = self.description.cropping
        crops = cropping.by_default if crops is None else crops
        return cut_views(decode(image, name), self.preprocessing, cropping, crops=crops)

    def prepare(self, images: Images, prompt: Messages | None = None, *, crops: bool | None = None) -> Prompt:
        """The sequence that the model reads. Pictures go where `prompt` says `<image>`, or else before it."""
        architecture = self.description.architecture
        views = [self.views(image, crops=crops) for image in as_image_list(images)]
        text = self.chat.format.default_prompt if prompt is None else prompt
        prepared = self.chat.prompt(text, views, architecture.tokens_per_view)
        length, limit = len(prepared.ids), architecture.decoder.context_length
        if not length:
            raise UserError("The prompt is empty.")
        if length >= limit:
            advice = ", or --no-crops" if len(prepared.views) > len(views) else ""
            raise UserError(
                f"The prompt has {length:,} tokens, {np.sum(prepared.ids < 0):,} of them for images. The model's "
                f"context holds {limit:,}, answer included. Use less text or fewer images{advice}."
            )
        if prepared.ids.max() >= (known := architecture.decoder.vocab_size):  # JAX would quietly read the last row.
            raise UserError(f"The tokenizer gave the id {prepared.ids.max()}, but the model has {known} tokens.")
        return prepared

    def features(self, items: Collection[Any], to_pixels: Callable[[Any], np.ndarray]) -> Iterator[np.ndarray]:
        """What the projector reads of each item."""
        tower = functools.partial(
            _features,
            Vlm(self.description.architecture, self.compute, frozen_tower=True),
            self.preprocessing,
            self.params["image"],
        )
        tokens = TOWER_TOKENS_ON_A_CPU if sharding.platform_of(self.mesh) == "cpu" else 8192
        rows = self.batch_size or int(np.clip(tokens // self.description.architecture.image.tokens, 1, 16))
        rows = min(rows, _power_of_two(len(items) / self.mesh.size))
        for batch in in_passes(tower, items, lambda chunk: np.stack(list(map(to_pixels, chunk))), self.mesh, rows):
            yield from batch

    def view_features(self, prompts: Sequence[Prompt]) -> Float[np.ndarray, "prompts views tokens width"]:
        """Each row's views are padded with zeros."""
        shape = len(prompts), max(len(prompt.views) for prompt in prompts), *self.description.architecture.feature_shape
        views = {(row, number): view for row, prompt in enumerate(prompts) for number, view in enumerate(prompt.views)}
        features = np.zeros(shape, np.float32)
        for index, tokens in zip(views, self.features(views.values(), lambda view: view.pixels), strict=True):
            features[index] = tokens
        return features

    def _inputs(self, prompts: Sequence[Prompt]) -> tuple[np.ndarray, Positions, Any]:
        """Sequences are padded on the left."""
        length = max(map(_padded_length, prompts))
        ids, position, view = np.full((3, len(prompts), length), -1, np.int32)
        for row, prompt in enumerate(prompts):
            own = np.s_[row, length - len(prompt.ids) :]
            ids[own], position[own], view[own] = prompt.ids, range(len(prompt.ids)), prompt.view
        prefix, features = np.array([[prompt.prefix] for prompt in prompts]), self.view_features(prompts)
        positions = positions_in(self.description.architecture, position, view, prefix)
        return ids, positions, features if features.size else None

    def logits(self, prompts: Sequence[Prompt]) -> list[Float[np.ndarray, "tokens vocabulary"]]:
        """The scores of the next token at every position of each prepared prompt, from one padded batch."""
        logits = np.asarray(_logits(self.module, self.params, *self._inputs(prompts)))
        return [row[-len(prompt.ids) :] for row, prompt in zip(logits, prompts, strict=True)]

    def projected(self, prompt: Prompt) -> Float[np.ndarray, "views tokens width"]:
        """The projector's output for each view."""
        if not prompt.views:
            raise UserError("The prompt has no image.")
        return np.asarray(self._bound.project(jnp.asarray(self.view_features([prompt]))))[0]

    def distances(self, prompt: Prompt, words: Sequence[str]) -> Float[np.ndarray, "words views tokens"]:
        """One less the cosine, between each projected image token and the mean embedding of each word's tokens."""
        if not self.description.architecture.tokens_per_view:
            raise UserError(
                "A resampler's latents do not lie among the word embeddings, so they have no distance to them."
            )
        # As in the middle of a sentence.
        ids = (jnp.array(self.chat.encode_text(f" {word}")) for word in words)
        vectors = np.stack([np.asarray(tokens).mean(axis=0) for tokens in map(self._bound.embed, ids)])
        return 1 - np.einsum("wd,vtd->wvt", unit_vectors(vectors), unit_vectors(self.projected(prompt)))

    def generate(
        self, images: Images, prompt: Messages | None = None, *, crops: bool | None = None, **sampling: Any
    ) -> list[Answer]:
        """One answer for each sample. The keywords are the fields of `Sampling`.

        `prompt` is a question, or a conversation that ends with one: a list of {"role": ..., "content": ...}.
        """
        return self.generate_batch([images], [prompt], crops=crops, **sampling)[0]

    def generate_batch(
        self,
        images: Sequence[Images],
        prompts: Sequence[Messages | None] | str | None = None,
        *,
        crops: bool | None = None,
        **sampling: Any,
    ) -> list[list[Answer]]:
        """Item i is what `generate` gives for `images[i]` and `prompts[i]`, with the seed plus i.

        One string is the prompt of all.
        """
        settings, images = Sampling(**sampling), list(as_image_list(images))
        each = [prompts] * len(images) if isinstance(prompts, str | None) else list(prompts)
        if len(each) != len(images):
            raise UserError(f"There are {len(each)} prompts for {len(images)} lists of images. Give one for each.")
        answers: list[list[Answer]] = []
        prepared = (self.prepare(*request, crops=crops) for request in zip(images, each, strict=True))
        for batch in self._batches(prepared, settings):
            seeded = dataclasses.replace(settings, seed=(settings.seed + len(answers)) % SEEDS)
            answers += itertools.islice(chunks(self.answer(self.read(*batch), seeded), settings.samples), len(batch))
            self.between_batches()
        return answers

    def _batches(self, prompts: Iterable[Prompt], sampling: Sampling) -> Iterator[list[Prompt]]:
        batch: list[Prompt] = []
        for prompt in prompts:
            rows = self._padded_count(len(batch) + 1) * sampling.samples / self.mesh.size
            length = max(len(own.ids) for own in (*batch, prompt)) + sampling.max_new_tokens
            if len(batch) >= self.mesh.size and (rows > _ROWS_AT_ONCE or rows * length > _TOKENS_AT_ONCE):
                yield batch
                batch = []
            batch.append(prompt)
        if batch:
            yield batch

    def _padded_count(self, prompts: int) -> int:
        """A power of two for each device, so that few programs are compiled. One prompt is not spread."""
        return 1 if prompts == 1 else self.mesh.size * _power_of_two(prompts / self.mesh.size)

    def _module_for(self, rows: int) -> Any:
        return self.module if rows == 1 else self.description.module(self.compute)

    def read(self, *prompts: Prompt) -> generation.Prefilled:
        """Rows that fill the batch repeat the last prompt."""
        rows = self._padded_count(len(prompts))
        ids, positions, features = jax.tree.map(
            lambda own: own.take(range(rows), axis=0, mode="clip"), self._inputs(prompts)
        )
        read = generation.prefill(self._module_for(rows), self.params, ids, positions, features)
        return read._replace(positions=positions)  # The host's own copy, which every host can read.

    def answer(self, prompts: generation.Prefilled, sampling: Sampling) -> list[Answer]:
        """The samples of each row in turn."""
        lengths, stop_ids = prompts.positions.position[:, -1] + 1, self.chat.format.stop_ids
        context = self.description.architecture.decoder.context_length
        limits = np.minimum(min(sampling.max_new_tokens, context), context - lengths)
        rows = generation.continue_from(
            self._module_for(len(lengths)),
            self.params,
            prompts,
            np.int32((sampling.seed + np.arange(len(lengths))) % SEEDS),
            limits,
            samples=sampling.samples,
            sampler=sampling.sampler,
            stop_ids=stop_ids,
            capacity=_rounded_up(int(limits.max())),
            placement=sharding.replicated(self.mesh),
        )
        answers = [row[row >= 0].tolist() for row in np.asarray(rows)]
        return [
            Answer(self.chat.decode([t for t in ids if t not in stop_ids]).strip(), ids, ids[-1] in stop_ids, length)
            for ids, length in zip(answers, lengths.repeat(sampling.samples).tolist(), strict=True)
        ]
