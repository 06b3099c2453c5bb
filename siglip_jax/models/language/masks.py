"""Who attends to whom in a sequence of text and images."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from siglip_jax.models.language.architecture import VlmArchitecture


class Positions(NamedTuple):
    """Integer arrays of NumPy or JAX, with an entry for each token."""

    # From 0, and -1 for padding.
    position: Any
    # The number of the view that the token belongs to, or that it reads through a resampler. Otherwise -1.
    view: Any
    # For a prefix language model, whether the token comes before the first answer.
    in_prefix: Any = None


def positions_in(architecture: VlmArchitecture, position: Any, view: Any, prefix: Any) -> Positions:
    """`prefix` is the number of tokens before the first answer, in a shape that broadcasts to that of `position`."""
    return Positions(position, view, position < prefix if architecture.prefix_lm else None)


def visible(
    queries: Positions, keys: Positions, *, bidirectional: bool, window: int | None = None
) -> Bool[Array, "*batch queries keys"]:
    """Causal, except within one view if `bidirectional`. For [text, A, A, text, B, B], a row for each query:

    1 . . . . .
    1 1 1 . . .
    1 1 1 . . .
    1 1 1 1 . .
    1 1 1 1 1 1
    1 1 1 1 1 1

    The tokens of a prefix all see each other, even beyond the `window`.
    """
    asking, asking_view = (x[..., :, None] for x in (queries.position, queries.view))
    read, read_view = (x[..., None, :] for x in (keys.position, keys.view))
    seen = read <= asking
    if bidirectional:
        seen |= (asking_view == read_view) & (read_view >= 0)
    if window:
        seen &= asking - read < window
    if keys.in_prefix is not None:
        seen = seen | (queries.in_prefix[..., :, None] & keys.in_prefix[..., None, :])
    return seen & (read >= 0)


def visible_latents(
    view: Integer[Array, "*batch tokens"], views: int, latents: int
) -> Bool[Array, "*batch tokens all"]:
    """Flamingo's rule: a token reads the latents of the last image before it, and no others."""
    return view[..., None] == jnp.repeat(jnp.arange(views), latents)
