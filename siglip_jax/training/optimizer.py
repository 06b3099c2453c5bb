"""Optax optimisers."""

import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from siglip_jax import trees
from siglip_jax.config.fields import Multipliers
from siglip_jax.config.schema import OptimizerConfig
from siglip_jax.errors import UserError
from siglip_jax.training.freezing import check_patterns
from siglip_jax.training.muon import muon


def _direction(config: OptimizerConfig, precision: str | None) -> optax.GradientTransformation:
    if config.name == "adamw":
        return optax.scale_by_adam(config.beta1, config.beta2)
    if config.name == "muon":
        return muon(config, precision)
    if config.name == "lion":
        return optax.scale_by_lion(config.beta1, config.beta2)

    def capped_beta2(step: Any, exponent: float) -> Any:
        return jnp.minimum(config.beta2, 1 - (step + 1.0) ** -exponent)

    # The paper's Adafactor, which is not Optax's: momentum, a cap on beta2, and no scaling by the parameter's size.
    return optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=32, decay_rate_fn=capped_beta2),
        optax.ema(config.beta1, debias=False, accumulator_dtype=jnp.bfloat16),
    )


def _factors(multipliers: Multipliers, params: trees.Tree, default: float) -> trees.Tree:
    def factor(name: str) -> float:
        return next((factor for pattern, factor in multipliers if re.fullmatch(pattern, name)), default)

    return trees.from_names({name: factor(name) for name in trees.by_name(params)})


def response(transform: optax.GradientTransformation, shapes: trees.Tree) -> float | None:
    """How far a user's optimiser goes along some made-up gradients. That tells two apart, and shows the sign."""
    rng = np.random.default_rng(0)
    gradient = jax.tree.map(
        lambda x: np.asarray(rng.normal(size=np.minimum(x.shape, 2).astype(int)), np.float32), shapes
    )

    @jax.jit
    def probe() -> jax.Array:
        def step(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
            direction, state = transform.update(optax.tree.scale(size, gradient), state, gradient)
            return state, optax.tree.vdot(direction, gradient)

        return jax.lax.scan(step, transform.init(gradient), 0.7 ** jnp.arange(16.0))[1].mean() / trees.count(gradient)

    try:
        found = float(probe())
    except (TypeError, ValueError):  # It needs the real shapes.
        return None
    if found < 0:
        raise UserError(
            "This optimizer would climb the loss. It must give the direction to subtract, with no learning rate: "
            "optax.scale_by_adam() or optax.trace(0.9), and not optax.adam(rate) or optax.sgd(rate)."
        )
    return found if math.isfinite(found) else None


def make_optimizer(
    config: OptimizerConfig,
    shapes: trees.Tree,
    direction: optax.GradientTransformation | None = None,
    lr_multipliers: Multipliers = (),
    rate_factors: Mapping[str, Any] | None = None,
    precision: str | None = "highest",
) -> optax.GradientTransformation:
    """Gives the direction to subtract. The learning rate is applied outside, so a skipped step keeps the schedule."""
    for field in ("decay_multipliers", "lr_multipliers"):
        if getattr(config, field) != getattr(OptimizerConfig(), field):
            check_patterns(f"optimizer.{field}", dict(getattr(config, field)), trees.by_name(shapes))

    if config.muon_pattern != OptimizerConfig.muon_pattern:
        check_patterns("optimizer.muon_pattern", [config.muon_pattern], trees.by_name(shapes))

    def decay_and_scale(updates: Any, params: Any) -> Any:
        rates = trees.by_name(_factors((*config.lr_multipliers, *lr_multipliers), params, default=1.0))
        return jax.tree.map(
            lambda update, param, decay, rate: rate * (update + config.weight_decay * decay * param),
            updates,
            params,
            _factors(config.decay_multipliers, params, default=0.0),
            trees.from_names({name: rate * (rate_factors or {}).get(name, 1) for name, rate in rates.items()}),
        )

    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, direction or _direction(config, precision), optax.stateless(decay_and_scale))
