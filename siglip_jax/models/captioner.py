"""A small decoder that attends to an image's tokens, and writes a caption, a phrase's box or a box's phrase."""

import dataclasses
import enum
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from siglip_jax.losses.cross_entropy import Logits
from siglip_jax.models.architecture import CaptionerTower
from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import BY_WIDTH, ZEROS, Initializer, with_axes
from siglip_jax.models.layers import Tokens, layer_norm
from siglip_jax.models.transformer import Block, Mask, apply_blocks
from siglip_jax.sharding import gathered, look_up

Ids = Integer[Array, "batch tokens"]


class Start(enum.IntEnum):
    """The first input, which says what to write. In parallel prediction every input is the `MASK`."""

    CAPTION, BOX, PHRASE, MASK = range(4)


class Script(NamedTuple):
    """Sequences of ids, and the part of each that is scored: from `first` up to `stop`."""

    start: Start
    ids: Ids
    first: Integer[Array, " batch"]
    stop: Integer[Array, " batch"]
    # The most tokens that a row can have scored.
    longest: int

    @property
    def targets(self) -> Ids:
        """-1 where nothing is scored."""
        positions = jnp.arange(self.ids.shape[1])
        return jnp.where((positions >= self.first[:, None]) & (positions < self.stop[:, None]), self.ids, -1)


def scored(script: Script, logits: Logits) -> tuple[Logits, Ids]:
    """The logits and targets from `first` on, so that none are computed for what is given."""
    positions = script.first[:, None] + jnp.arange(script.longest)
    features = jnp.take_along_axis(logits.features, positions[..., None], axis=1)
    return logits._replace(features=features), jnp.take_along_axis(script.targets, positions, axis=1)


def _lengths(tower: CaptionerTower, ids: Ids) -> Integer[Array, " batch"]:
    """Up to and with the first EOS. Some tokenizers pad with it."""
    return jnp.argmax((ids == tower.eos_id).at[:, -1].set(True), axis=1) + 1


def _coordinate_ids(tower: CaptionerTower, boxes: Float[Array, "batch 4"]) -> Ids:
    return tower.vocab_size + jnp.clip(boxes * tower.bins, 0, tower.bins - 1).astype(jnp.int32)


def caption_script(tower: CaptionerTower, captions: Ids) -> Script:
    return Script(Start.CAPTION, captions, jnp.zeros(len(captions), int), _lengths(tower, captions), captions.shape[1])


def box_script(tower: CaptionerTower, phrases: Ids, boxes: Float[Array, "batch 4"]) -> Script:
    """The phrase is given, and the box follows its EOS."""
    lengths, padded = _lengths(tower, phrases), jnp.pad(phrases, ((0, 0), (0, 4)))
    past = jnp.arange(padded.shape[1]) - lengths[:, None]
    coordinates = jnp.take_along_axis(_coordinate_ids(tower, boxes), jnp.clip(past, 0, 3), axis=1)
    return Script(Start.BOX, jnp.where(past < 0, padded, coordinates), lengths, lengths + 4, 4)


def phrase_script(tower: CaptionerTower, phrases: Ids, boxes: Float[Array, "batch 4"]) -> Script:
    ids = jnp.concatenate([_coordinate_ids(tower, boxes), phrases], axis=1)
    return Script(Start.PHRASE, ids, jnp.full(len(ids), 4), 4 + _lengths(tower, phrases), phrases.shape[1])


class Captioner(nn.Module):
    tower: CaptionerTower
    compute: Compute = dataclasses.field(default_factory=Compute)

    @nn.compact
    def __call__(
        self,
        ids: Ids,
        context: Tokens,
        context_mask: Mask | None = None,
        *,
        start: Start = Start.CAPTION,
        parallel: Bool[Array, " batch"] | None = None,
    ) -> Logits:
        """The logits for each of `ids`, from those before it. A row that is `parallel` sees none of them."""
        tower, compute, (rows, length) = self.tower, self.compute, ids.shape

        def table(name: str, initializer: Initializer, axis: str, size: int) -> Array:
            own = self.param(name, with_axes(initializer, (axis, "embed"), compute), (size, tower.width))
            return jnp.asarray(own)

        inputs, seen = jnp.concatenate([jnp.full((rows, 1), tower.outputs + start), ids[:, :-1]], axis=1), None
        if parallel is not None:
            inputs = jnp.where(parallel[:, None], tower.outputs + Start.MASK, inputs)
            seen = jnp.tri(length, dtype=bool) | parallel[:, None, None]
        words = gathered(table("tokens", BY_WIDTH, "vocabulary", tower.outputs + len(Start)), compute.mesh)
        positions = gathered(table("positions", BY_WIDTH, "positions", tower.length), compute.mesh)
        x = look_up(words, inputs, compute.mesh) + positions[:length]
        x = apply_blocks(Block(tower, compute, causal=seen is None, name="blocks"), x, seen, context, context_mask)
        x = layer_norm("final_norm", tower.norm_epsilon, compute, compute.dtype)(x)
        bias = self.param("output_bias", with_axes(ZEROS, ("vocabulary",), compute), (tower.outputs,))
        return Logits(x, table("output", ZEROS, "vocabulary", tower.outputs), jnp.asarray(bias))
