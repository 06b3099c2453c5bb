"""`optimizer.ema_decay`: the model that a run scores and stores is a moving average of the weights that it trains."""

from typing import Any

import jax
import jax.numpy as jnp

from siglip_jax.training.freezing import Freezing
from siglip_jax.training.hooks import Context, State
from siglip_jax.trees import Tree

# The state's name in the step, and the name under which a checkpoint keeps the weights that were trained.
_AVERAGE, _LATEST = "averaged_weights", "latest_weights"


def weight_average(decay: float, freezing: Freezing) -> State:
    def update(average: Tree, context: Context) -> Tree:
        # As in Adam, the steps so far are weighted to sum to one, so the random start leaves no trace.
        share = (1 - decay) / -jnp.expm1(context.step * jnp.log1p(decay - 1))
        return jax.tree.map(lambda old, new: old + share * (new - old), average, freezing.split(context.params)[0])

    return State(_AVERAGE, lambda params: freezing.split(params)[0], update)


def as_stored(trained: Tree, extra: dict[str, Any]) -> tuple[Tree, dict[str, Any]]:
    """The weights to use, and the rest. Whatever reads a checkpoint's parameters then gets the average."""
    return _exchanged(trained, extra, _AVERAGE, _LATEST)


def as_trained(stored: Tree, extra: dict[str, Any]) -> tuple[Tree, dict[str, Any]]:
    return _exchanged(stored, extra, _LATEST, _AVERAGE)


def _exchanged(weights: Tree, extra: dict[str, Any], taken: str, left: str) -> tuple[Tree, dict[str, Any]]:
    if taken not in extra:
        return weights, extra
    return extra[taken], {name: own for name, own in extra.items() if name != taken} | {left: weights}
