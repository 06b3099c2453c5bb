"""Reads the config's `freeze` section and `optimizer.layer_decay` for a model with towers."""

from collections.abc import Iterable

import numpy as np

from siglip_jax import trees
from siglip_jax.config.schema import FreezeConfig
from siglip_jax.errors import UserError
from siglip_jax.training.freezing import Freezing, check_patterns
from siglip_jax.trees import Tree

_BELOW_BLOCKS = ("patches", "tokens", "positions", "class_token", "input_norm")


def configured_freezing(config: FreezeConfig, shapes: Tree, *, also: Iterable[str] = ()) -> Freezing:
    """`also` are top-level parts that the task never trains."""
    check_patterns("freeze.patterns", config.patterns, trees.by_name(shapes))
    whole, layers = (*config.towers, *also), []
    patterns = [*config.patterns, *(f"{tower}/.*" for tower in whole)]
    for tower, count in (("image", config.image_layers), ("text", config.text_layers)):
        if count and tower in shapes and tower not in whole:
            if not (depth := _count_layers(shapes[tower])) or count > depth:
                raise UserError(f"freeze.{tower}_layers={count} is more than the {tower} tower's {depth} layers.")
            if count > -depth:
                layers.append((f"{tower}/blocks/", count if count > 0 else depth + count))
                patterns.append(f"{tower}/({'|'.join(_BELOW_BLOCKS)})(/.*)?")
    return Freezing(tuple(patterns), tuple(layers))


def _count_layers(tower: Tree) -> int:
    return min((leaf.shape[0] for leaf in trees.by_name(tower.get("blocks", {})).values()), default=0)


def layer_rates(decay: float, trained: Tree) -> dict[str, np.ndarray]:
    """Factors on the learning rate, as in BEiT: `decay` for a tower's top layer, and once more for each step down."""
    if decay == 1:
        return {}
    rates = {}
    for name, array in trees.by_name(trained).items():
        tower, part, *_ = f"{name}/".split("/")
        if part == "blocks":  # Frozen layers are the lowest, so those that train end at the top.
            rates[name] = decay ** np.arange(len(array), 0, -1).reshape(-1, *[1] * (array.ndim - 1))
        elif part in _BELOW_BLOCKS:
            rates[name] = np.array(decay ** (_count_layers(trained[tower]) + 1))
    if not rates:
        raise UserError("optimizer.layer_decay is for the layers of a tower, and this run trains none. Unset it.")
    return {name: rate.astype(np.float32) for name, rate in rates.items()}


def backward_depth(trained: Tree, depth: int) -> int:
    """How many of a tower's layers the backward pass goes through, given its trained parameters."""
    return depth if any(part in trained for part in _BELOW_BLOCKS) else _count_layers(trained)
