"""The loss of a caption, given its image and a fixed prompt."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Integer

from siglip_jax.models.language.masks import positions_in
from siglip_jax.models.language.vlm import Vlm


class Prefix(NamedTuple):
    """The prompt that comes before every caption, with one view in it."""

    ids: tuple[int, ...]
    view: tuple[int, ...]


def caption_losses(
    vlm: Vlm,
    prefix: Prefix,
    features: Float[Array, "batch tokens width"],
    captions: Integer[Array, "batch length"],
) -> Float[Array, " batch"]:
    """Each row's cross-entropy, summed over its caption's tokens. Padding is -1, and the prompt does not count.

    `vlm` is bound to its parameters.
    """
    rows, length = captions.shape
    ids = jnp.concatenate([jnp.tile(jnp.array(prefix.ids), (rows, 1)), captions[:, :-1]], axis=1)
    view = np.array(prefix.view + (0 if vlm.architecture.gated_layers else -1,) * (length - 1))
    # Padding comes last, so no token that counts can see it.
    positions = positions_in(vlm.architecture, jnp.arange(len(view))[None], jnp.asarray(view)[None], len(prefix.ids))
    hidden = vlm.read(ids, positions, vlm.project(features[:, None]))
    logits = vlm.logits(hidden[:, -length:])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(captions, 0))
    return jnp.sum(losses, axis=1, where=captions >= 0)
