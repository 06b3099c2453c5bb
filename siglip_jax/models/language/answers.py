"""The loss of a conversation's answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Integer

from siglip_jax.models.language.masks import positions_in
from siglip_jax.models.language.vlm import Projected, Vlm

# Of more answer tokens, the logits are made in pieces and not kept: 2,048 of Gemma's would take 2 GB for each row.
LOGITS_AT_ONCE = 128


class TokenScores(NamedTuple):
    """Padding has no loss, and is right."""

    losses: Float[Array, "batch answers"]
    # Whether the token is the likeliest, so that greedy decoding would write it.
    are_right: Bool[Array, "batch answers"]


def answer_scores(vlm: Vlm, projected: Projected, rows: Mapping[str, Any]) -> TokenScores:
    """`vlm` is bound to its parameters, and `rows` are those of `ConversationEncoder.row`."""
    ids, answers = rows["text"], rows["answers"]
    # Padding comes last, so no token that counts can see it.
    positions = positions_in(
        vlm.architecture, jnp.arange(ids.shape[1])[None], rows["text_views"], rows["prefix"][:, None]
    )
    hidden = jnp.take_along_axis(vlm.read(ids, positions, projected), rows["answer_positions"][..., None], axis=1)

    def score(hidden: Float[Array, "batch tokens width"], wanted: Integer[Array, "batch tokens"]) -> TokenScores:
        logits = vlm.logits(hidden)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(wanted, 0))
        return TokenScores(jnp.where(wanted >= 0, losses, 0), (wanted < 0) | (logits.argmax(axis=-1) == wanted))

    if (count := answers.shape[1]) <= LOGITS_AT_ONCE:
        return score(hidden, answers)

    def in_pieces(x: Array, padding: int) -> Array:
        widths = [(0, 0), (0, -count % LOGITS_AT_ONCE)] + [(0, 0)] * (x.ndim - 2)
        return einops.rearrange(
            jnp.pad(x, widths, constant_values=padding), "b (n t) ... -> n b t ...", t=LOGITS_AT_ONCE
        )

    scores = jax.lax.map(jax.checkpoint(lambda own: score(*own)), (in_pieces(hidden, 0), in_pieces(answers, -1)))
    return jax.tree.map(lambda x: einops.rearrange(x, "n b t -> b (n t)")[:, :count], scores)
