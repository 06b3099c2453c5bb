"""Muon for some matrices, with Adam for the other parameters."""

import math
import re
from typing import Any

import jax
import optax

from siglip_jax import trees
from siglip_jax.config.schema import OptimizerConfig

_NEWTON_SCHULZ_STEPS = 5


def _matrices(config: OptimizerConfig, params: trees.Tree) -> dict[str, Any]:
    named = trees.by_name(params).items()
    return {name: x for name, x in named if x.ndim > 1 and re.fullmatch(config.muon_pattern, name)}


def muon(config: OptimizerConfig, precision: str | None) -> optax.GradientTransformation:
    """Each layer of a stack is orthogonalised alone, by products of that `precision`."""
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)

    def labels(params: trees.Tree) -> trees.Tree:
        matrices = _matrices(config, params)
        return trees.from_names({name: "muon" if name in matrices else "adam" for name in trees.by_name(params)})

    plain = optax.contrib.scale_by_muon(
        ns_steps=_NEWTON_SCHULZ_STEPS,
        beta=config.beta1,
        weight_dimension_numbers=lambda updates: jax.tree.map(lambda _: last_two, updates),
    )

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        with jax.default_matmul_precision(precision):
            return plain.update(updates, state, params)

    # This gives the update about the size of Adam's, so one learning rate serves both.
    like_adam = optax.stateless_with_tree_map(lambda update, _: 0.2 * math.sqrt(max(update.shape[-2:])) * update)
    both = {
        "muon": optax.chain(optax.GradientTransformation(plain.init, update), like_adam),
        "adam": optax.scale_by_adam(config.beta1, config.beta2),
    }
    return optax.partition(both, labels)


def muon_flops(config: OptimizerConfig, trained: trees.Tree) -> float:
    """In one step. An iteration on an m x n matrix, with m the shorter side, takes 4 m m n + 2 m m m."""
    sides = ((x.size, *sorted(x.shape[-2:])) for x in _matrices(config, trained).values())
    return _NEWTON_SCHULZ_STEPS * sum(size * m * (4 + 2 * m / n) for size, m, n in sides)
