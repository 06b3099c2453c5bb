"""Compiled generation: one pass over the prompt, and then a loop that adds a token at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.language.decoder import Cache, Context
from siglip_jax.models.language.masks import Positions, positions_in
from siglip_jax.models.language.vlm import Projected, Vlm
from siglip_jax.trees import Tree


class Sampler(NamedTuple):
    temperature: float
    # Only the likeliest `top_k` tokens can be drawn, and of them the fewest that hold `top_p` of their probability.
    top_k: int
    top_p: float

    def choose(self, logits: Float[Array, " vocabulary"], key: Array) -> Array:
        if not self.temperature:
            return jnp.argmax(logits)
        best, ids = jax.lax.top_k(logits, min(self.top_k, len(logits)))
        scores = (best - best[0]) / self.temperature
        probabilities = jax.nn.softmax(scores)
        return ids[
            jax.random.categorical(
                key, jnp.where(jnp.cumsum(probabilities) - probabilities < self.top_p, scores, -jnp.inf)
            )
        ]


class Prefilled(NamedTuple):
    """Prompts that have been read. They are padded on the left."""

    logits: Float[Array, "prompts vocabulary"]
    caches: list[Cache]
    positions: Positions
    # A resampler's latents, which new tokens go on reading.
    projected: Projected | None


@functools.partial(jax.jit, static_argnums=0)
def prefill(
    vlm: Vlm, params: Tree, ids: Integer[Array, "prompts tokens"], positions: Positions, features: Array | None
) -> Prefilled:
    model = vlm.bind({"params": params})
    projected = None if features is None else model.project(features)
    x = model.interleave(model.embed(ids), positions.view, projected)
    x, caches = model.decode(x, Context(positions, positions), projected, vlm.empty_caches(*ids.shape))
    return Prefilled(model.logits(x[:, -1]), caches, positions, projected if vlm.architecture.gated_layers else None)


@functools.partial(jax.jit, static_argnames=("vlm", "samples", "sampler", "stop_ids", "capacity", "placement"))
def continue_from(
    vlm: Vlm,
    params: Tree,
    prompt: Prefilled,
    seeds: Integer[Array, " prompts"],
    limits: Integer[Array, " prompts"],
    *,
    samples: int,
    sampler: Sampler,
    stop_ids: tuple[int, ...],
    capacity: int,
    placement: jax.sharding.Sharding,
) -> Integer[Array, "prompts*samples capacity"]:
    """For each prompt, `samples` answers of at most its limit of tokens. After an answer's last token comes -1."""
    count, start = prompt.positions.position.shape

    def for_each_sample(x: Array) -> Array:
        return x.reshape(count, -1).repeat(samples, axis=0).reshape(-1, *x.shape[1:]) if samples > 1 else x

    keys = jax.vmap(lambda seed, sample: jax.random.fold_in(jax.random.key(seed), sample))(
        for_each_sample(seeds), jnp.tile(jnp.arange(samples), count)
    )
    prompt, limits = jax.tree.map(for_each_sample, (prompt, limits))
    # New text goes on reading the last image through a resampler, but it is never part of a view.
    view = prompt.positions.view[:, -1:] if vlm.architecture.gated_layers else jnp.full((len(keys), 1), -1)
    position = prompt.positions.position[:, -1:] + 1 + jnp.arange(capacity)
    added = positions_in(vlm.architecture, position, view.repeat(capacity, axis=1), 0)
    known = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), prompt.positions, added)
    caches, projected = [cache.extended(capacity) for cache in prompt.caches], prompt.projected

    def choose(logits: Array, count: Any) -> Array:
        return jax.vmap(lambda row, key: sampler.choose(row, jax.random.fold_in(key, count)))(logits, keys)

    def goes_on(answers: Array, last: Array) -> Array:
        return (last + 1 < limits) & (answers[:, last] >= 0) & ~jnp.isin(answers[:, last], jnp.array(stop_ids, int))

    def add_token(state: Any) -> Any:
        last, answers, caches = state
        new = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, last, 1, axis=1), added)
        model = vlm.bind({"params": params})
        x, caches = model.decode(
            model.embed(answers[:, last, None]), Context(new, known, start + last), projected, caches
        )
        chosen = jnp.where(goes_on(answers, last), choose(model.logits(x[:, 0]), last + 1), -1)
        return last + 1, answers.at[:, last + 1].set(chosen), caches

    def is_unfinished(state: Any) -> Array:
        last, answers, _ = state
        return goes_on(answers, last).any()

    first = jnp.full((len(keys), capacity), -1).at[:, 0].set(choose(prompt.logits, 0))
    _, answers, _ = jax.lax.while_loop(is_unfinished, add_token, (0, first, caches))
    return jax.lax.with_sharding_constraint(answers, placement)
