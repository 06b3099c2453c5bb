"""The released BLIP for captioning, ready to use."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Integer

from siglip_jax import sharding
from siglip_jax.data.sampling import chunks, rounded_up
from siglip_jax.errors import UserError
from siglip_jax.inference.fusion import ImageReader, Prompts, padded, requests
from siglip_jax.inference.vlm import SEEDS, Answer, Images, Sampling
from siglip_jax.models.fusion.blip_captioner import BlipCaptioner
from siglip_jax.models.language.generation import Sampler
from siglip_jax.models.layers import Tokens
from siglip_jax.trees import Tree

# Each new token reads all of the decoder's weights, so many captions are written at once.
_CAPTIONS_PER_DEVICE = 16
_LENGTH_STEP = 32


@functools.partial(jax.jit, static_argnames=("module", "sampler", "samples"))
def _write(
    module: BlipCaptioner,
    params: Tree,
    images: Tokens,
    prompts: Integer[Array, "images capacity"],
    ends: Integer[Array, " images"],
    seeds: Integer[Array, " images"],
    *,
    sampler: Sampler,
    samples: int,
) -> Integer[Array, "images*samples capacity"]:
    """Fills in each row's -1s, up to its end or its stop token. A prompt goes through the same loop, token by token."""
    ids, ends = prompts.repeat(samples, axis=0), ends.repeat(samples)
    starts = jnp.sum(ids >= 0, axis=1)
    keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(seeds.repeat(samples)), jnp.arange(len(ids)) % samples)

    def goes_on(position: Array, ids: Array) -> Array:
        has_stopped = (position >= starts) & (ids[:, position] == module.architecture.text.eos_id)
        return (ids[:, position] >= 0) & ~has_stopped & (position + 1 < ends)

    def add_token(state: Any) -> Any:
        position, ids, cache = state
        last = jnp.maximum(ids[:, position], 0)
        logits, cache = module.apply({"params": params}, last, position, images, cache, method="next_logits")
        chosen = jax.vmap(sampler.choose)(logits, jax.vmap(jax.random.fold_in)(keys, position + 1 - starts))
        is_new = goes_on(position, ids) & (position + 1 >= starts)
        return position + 1, ids.at[:, position + 1].set(jnp.where(is_new, chosen, ids[:, position + 1])), cache

    start = jnp.zeros((), int), ids, module.empty_cache(*ids.shape)
    _, ids, _ = jax.lax.while_loop(lambda state: goes_on(*state[:2]).any(), add_token, start)
    assert module.compute.mesh
    return jax.lax.with_sharding_constraint(ids, sharding.replicated(module.compute.mesh))


class BlipCaptionModel(ImageReader):
    """A prompt is the beginning of the caption, such as "a photograph of", and is part of the answer's text."""

    def generate(self, images: Images, prompt: str | None = None, **options: Any) -> list[Answer]:
        """One caption of the image for each sample. The keywords are the fields of `Sampling`."""
        return self.generate_batch([images], [prompt], **options)[0]

    def generate_batch(
        self, images: Sequence[Images], prompts: Prompts = None, *, crops: bool | None = None, **sampling: Any
    ) -> list[list[Answer]]:
        """Item i is what `generate` gives for `images[i]` and `prompts[i]`, with the seed plus i."""
        settings = Sampling(**sampling)
        if crops:
            raise UserError("BLIP reads a picture whole, so it takes no crops.")
        rows = [
            (image, self._beginning(prompt), (settings.seed + number) % SEEDS)
            for number, (image, prompt) in enumerate(requests(self, images, prompts))
        ]
        passes = self.read_images(rows, lambda row: self.image_row(row[0]))
        together = max(_CAPTIONS_PER_DEVICE // settings.samples // self.images_per_device(), 1)
        return [answers for group in chunks(passes, together) for answers in self._answers(group, settings)]

    def _beginning(self, prompt: str) -> Int32[np.ndarray, " length"]:
        architecture, (ids,) = self.description.architecture, self.token_rows(prompt)
        if self.tokenizer.is_truncated(prompt):
            raise UserError(f"The prompt is too long: BLIP's captions have at most {architecture.text.length} tokens.")
        # In place of [CLS], and without [SEP].
        return np.array([architecture.start_id, *ids[1:-1]], np.int32)

    def _answers(self, passes: list[tuple[list[Any], Tokens]], settings: Sampling) -> list[list[Answer]]:
        tower, images = self.description.architecture.text, jnp.concatenate([tokens for _, tokens in passes])
        _, prompts, seeds = map(list, zip(*(row for rows, _ in passes for row in rows), strict=True))
        # Only the last pass has padding, and its rows end before they begin.
        ends = np.zeros(len(images), np.int32)
        ends[: len(prompts)] = [min(len(prompt) + settings.max_new_tokens, tower.length) for prompt in prompts]
        given = padded(prompts + prompts[-1:] * (len(images) - len(prompts)), rounded_up(ends.max(), _LENGTH_STEP), -1)
        written = _write(
            self.frozen_module,
            self.params,
            images,
            *self.on_devices((given, ends, np.resize(np.array(seeds, np.int32), len(images)))),
            sampler=settings.sampler,
            samples=settings.samples,
        )
        by_image = np.asarray(written).reshape(len(images), settings.samples, -1)
        return [
            [self._answer(row[row >= 0].tolist(), len(prompt)) for row in rows]
            for prompt, rows in zip(prompts, by_image, strict=False)
        ]

    def _answer(self, ids: list[int], prompt_tokens: int) -> Answer:
        is_finished = ids[-1] == self.description.architecture.text.eos_id
        text = self.tokenizer.decode(ids[1 : len(ids) - is_finished])
        return Answer(text.strip(), ids[prompt_tokens:], is_finished, prompt_tokens)
