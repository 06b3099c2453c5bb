"""Writes with the decoder that a dual encoder was trained with."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer

from siglip_jax import sharding
from siglip_jax.data.images import Preprocessing, as_image_list
from siglip_jax.errors import UserError
from siglip_jax.inference.model import Model
from siglip_jax.inference.passes import in_passes
from siglip_jax.inference.vlm import SEEDS, Answer, Images, Sampling
from siglip_jax.models.captioner import Ids, Start
from siglip_jax.models.language.generation import Sampler
from siglip_jax.patches import real_tokens
from siglip_jax.trees import Tree

_ROWS_PER_DEVICE = 16


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _write(
    network: Any, preprocessing: Preprocessing, sampler: Sampler, start: Start, params: Tree, limit: Array, rows: Any
) -> Ids:
    """Each row's given ids, then at most `limit` new ones, and then -1. Every new token reads the sequence again."""
    model, tower, (pixels, given, seeds) = network.bind({"params": params}), network.architecture.captioner, rows
    pixels = preprocessing.normalise(pixels)
    tokens = model.image(pixels, "tokens")
    mask = real_tokens(pixels, tokens.shape[1])
    keys = jax.vmap(lambda seed: jax.random.fold_in(jax.random.key(seed[0]), seed[1]))(seeds)
    first, is_box = (given >= 0).sum(axis=1), start == Start.BOX

    def goes_on(state: tuple[Array, Ids]) -> Integer[Array, " batch"]:
        count, ids = state
        last = jnp.take_along_axis(ids, jnp.maximum(first + count - 1, 0)[:, None], axis=1)[:, 0]
        return (
            (count < limit) & (first + count < ids.shape[1]) & ((count == 0) | ((last >= 0) & (last != tower.eos_id)))
        )

    def add_token(state: tuple[Array, Ids]) -> tuple[Array, Ids]:
        count, ids = state
        logits = network.bind({"params": params}).captioner(jnp.maximum(ids, 0), tokens, mask, start=start)
        features = jnp.take_along_axis(logits.features, (first + count)[:, None, None], axis=1, mode="clip")
        scores = logits._replace(features=features[:, 0]).whole()
        scores = jnp.where((jnp.arange(tower.outputs) >= tower.vocab_size) == is_box, scores, -jnp.inf)
        chosen = jax.vmap(lambda row, key: sampler.choose(row, jax.random.fold_in(key, count)))(scores, keys)
        is_next = goes_on(state)[:, None] & (jnp.arange(ids.shape[1]) == (first + count)[:, None])
        return count + 1, jnp.where(is_next, chosen[:, None], ids)

    _, ids = jax.lax.while_loop(lambda state: goes_on(state).any(), add_token, (jnp.zeros((), int), given))
    return jax.lax.with_sharding_constraint(ids, sharding.replicated(network.compute.mesh))


def generate_batch(
    model: Model, images: Sequence[Images], prompts: Sequence[Any] | str | None, settings: Sampling
) -> list[list[Answer]]:
    """A caption for each picture; or for a prompt, the box of that phrase. Item i is drawn with the seed plus i."""
    if not (tower := model.description.architecture.captioner) or "captioner" not in model.params:
        raise UserError("This model has no decoder to write with, or it was loaded without both towers.")
    pictures = [list(as_image_list(own)) for own in as_image_list(images)]
    phrases = [prompts] * len(pictures) if isinstance(prompts, str | None) else list(prompts)
    if len(phrases) != len(pictures) or any(len(own) != 1 for own in pictures):
        raise UserError("This decoder reads exactly one image for each answer.")
    if any(phrases) and not (tower.bins and all(phrase and isinstance(phrase, str) for phrase in phrases)):
        raise UserError("This decoder takes no question. If it was trained on boxes, a prompt is a phrase to locate.")
    is_box, length = any(phrases), model.tokenizer.length
    given = np.full((len(pictures), tower.length if is_box else length), -1, np.int32)
    for row, ids in zip(given, model.tokenizer(phrases) if is_box else (), strict=False):
        count = [*ids.tolist()[:-1], tower.eos_id].index(tower.eos_id) + 1
        row[:count] = ids[:count]

    def prepare(rows: Sequence[tuple[int, int]]) -> tuple[np.ndarray, ...]:
        items = [item for item, _ in rows]
        pixels = {item: model.preprocessing.pixels(pictures[item][0]) for item in set(items)}
        seeds = [((settings.seed + item) % SEEDS, sample) for item, sample in rows]
        return np.stack([pixels[item] for item in items]), given[items], np.array(seeds, np.int32)

    static = (
        model.description.module(model.compute),
        model.preprocessing,
        settings.sampler,
        Start.BOX if is_box else Start.CAPTION,
    )
    write = functools.partial(
        _write, *static, model.params, np.int32(4 if is_box else min(settings.max_new_tokens, length))
    )
    rows = [(item, sample) for item in range(len(pictures)) for sample in range(settings.samples)]
    per_device = min(-(-len(rows) // model.mesh.size), _ROWS_PER_DEVICE)
    written = (ids for batch in in_passes(write, rows, prepare, model.mesh, per_device or 1) for ids in batch)
    answers: list[list[Answer]] = [[] for _ in pictures]
    for (item, _), ids in zip(rows, written, strict=True):
        new = ids[(ids >= 0) & (given[item] < 0)].tolist()
        sides = (f"{(own - tower.vocab_size + 0.5) / tower.bins:.3f}" for own in new)
        text = " ".join(sides) if is_box else model.tokenizer.decode(new).strip()
        answers[item].append(Answer(text, new, is_box or new[-1] == tower.eos_id, int((given[item] >= 0).sum()) + 1))
    return answers
