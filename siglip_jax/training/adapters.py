"""Which kernels get LoRA's adapters in a run, and how those start."""

import dataclasses
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from siglip_jax import trees
from siglip_jax.config.schema import LoraConfig
from siglip_jax.errors import UserError
from siglip_jax.models.initializers import BY_INPUTS, ZEROS, constant, draw_array
from siglip_jax.models.lora import DOWN, SCALE, UP
from siglip_jax.training.freezing import Freezing, check_patterns
from siglip_jax.trees import Tree


def with_adapters(
    config: LoraConfig, kernels: Sequence[str], shapes: Tree, freezing: Freezing
) -> tuple[Tree, Freezing]:
    """`kernels` can take an adapter. In a top-level part that gets any, nothing else is trained."""
    named, added = trees.by_name(shapes), {}
    check_patterns("lora.pattern", [config.pattern], named)
    trained = trees.by_name(jax.eval_shape(freezing.split, shapes)[0])
    for name in kernels:
        if name in trained and re.fullmatch(config.pattern, name):
            *layers, inputs, outputs = named[name].shape
            sizes = {DOWN: (inputs, config.rank), UP: (config.rank, outputs), SCALE: ()}
            for leaf, size in sizes.items():
                added[name.removesuffix("kernel") + leaf] = jax.ShapeDtypeStruct((*layers, *size), jnp.float32)
    if not added:
        raise UserError(
            "lora.rank finds no kernel that comes from init_from, matches lora.pattern and is not frozen. "
            "Name a model with --config.init_from=MODEL, or set --config.lora.rank=None."
        )
    parts = sorted({re.escape(name.partition("/")[0]) for name in added})
    others = f"({'|'.join(parts)})/(?!.*/({DOWN}|{UP})$).*"
    return trees.from_names(named | added), dataclasses.replace(freezing, patterns=(*freezing.patterns, others))


def first_adapters(config: LoraConfig, seed: int, target: Tree) -> Tree:
    """Those in `target`. They start by adding nothing."""
    starts = {
        DOWN: BY_INPUTS,
        UP: ZEROS,
        SCALE: constant(config.alpha / config.rank if config.alpha and config.rank else 1),
    }
    return trees.from_names(
        {
            name: draw_array(starts[leaf], seed, name, like)
            for name, like in trees.by_name(target).items()
            if (leaf := name.rpartition("/")[2]) in starts
        }
    )
