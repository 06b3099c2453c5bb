"""Runs a frozen tower, or the frozen layers at the bottom of one, once for each example of a small data set."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from siglip_jax import cluster, sharding, trees
from siglip_jax.config.length import count_steps
from siglip_jax.config.schema import AugmentConfig, CorruptConfig, TrainConfig
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.records import ListedSource, short_hash
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.data.vector_table import VectorTable
from siglip_jax.inference.passes import in_passes
from siglip_jax.models.architecture import Architecture
from siglip_jax.progress import progress
from siglip_jax.training.freezing import Freezing
from siglip_jax.training.hooks import Context
from siglip_jax.trees import Tree

# Fewer frozen parameters than this cost less to run again than a second program costs to compile.
MIN_PARAMETERS = 4_000_000
# Every start of the run makes the features again.
_MAX_EXAMPLES, _MAX_BYTES = 50_000, 2**31


@dataclasses.dataclass(frozen=True)
class Kept:
    # A whole tower's "embedding", or the tokens above its "frozen" layers.
    output: str
    shape: tuple[int, ...]
    count: int


def worth_keeping(
    config: TrainConfig, data: TrainingSet, architecture: Architecture, shapes: Tree, freezing: Freezing
) -> dict[str, Kept]:
    """By tower. Only what would come out the same at every visit, and is visited at least once."""
    is_small = data.size <= _MAX_EXAMPLES and all(isinstance(part.source, ListedSource) for part in data.parts)
    is_a_run = config.total_examples or config.epochs  # A check of the data has no length.
    if not (is_small and is_a_run) or config.stages or config.patch_budgets or config.data.corrupt != CorruptConfig():
        return {}
    varies = config.drop_patches or config.data.augment != AugmentConfig() or data.parts[0].source.embedding_dim
    trained, frozen = jax.eval_shape(freezing.split, shapes)
    kept, visits = {}, count_steps(config, data.size) * config.batch_size
    for name, tower in architecture.towers.items():
        if tower.dropout or tower.drop_path or (name == "image" and varies):
            continue
        is_whole = name not in trained
        if not (is_whole or f"{name}/blocks/" in dict(freezing.layers)) or trees.count(frozen[name]) < MIN_PARAMETERS:
            continue
        count = data.size if name == "image" else len({c for p in data.parts for r in p.source for c in p.captions(r)})
        own = (
            Kept("embedding", (architecture.embed_dim,), count)
            if is_whole
            else Kept("frozen", (tower.tokens, tower.width), count)
        )
        # A run of some epochs is rounded to whole batches.
        if count < visits + config.batch_size and 4 * count * math.prod(own.shape) <= _MAX_BYTES:
            kept[name] = own
    return kept


def example_of(kept: Mapping[str, Kept]) -> dict[str, jax.ShapeDtypeStruct]:
    return {f"{tower}_frozen": jax.ShapeDtypeStruct(own.shape, jnp.float32) for tower, own in kept.items()}


def computed(
    tower: str, kept: Kept, maker: ExampleMaker, context: Context, rows: int, between_batches: Callable[[], None]
) -> VectorTable:
    """The features by the hash of their input. A pass has that many `rows` on each device."""
    mesh, module, seen, in_order = context.compute.mesh, context.module, set[bytes](), list[bytes]()
    assert mesh

    @functools.partial(jax.jit, out_shardings=sharding.replicated(mesh))
    def run(params: Tree, inputs: jax.Array) -> jax.Array:
        inputs = maker.preprocessing.normalise(inputs) if tower == "image" and maker.preprocessing else inputs
        return module.apply({"params": params}, tower, inputs, kept.output, method="encode")  # type: ignore[return-value]

    def distinct() -> Iterator[np.ndarray]:
        for row in maker.every_input(tower):
            if (key := short_hash(row.tobytes())) not in seen:
                seen.add(key)
                in_order.append(key)
                yield row

    def batches() -> Iterator[tuple[list[bytes], np.ndarray]]:
        with progress(f"Frozen {tower} layers", kept.count, visible=cluster.is_leader()) as show:
            done = 0
            for features in in_passes(functools.partial(run, context.params), distinct(), np.stack, mesh, rows):
                yield in_order[done : (done := done + len(features))], features
                between_batches()
                show(done)

    return VectorTable(batches(), math.prod(kept.shape))
