"""Many steps of many small runs in one call: the trainer's own step, under `vmap` and `scan`."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from siglip_jax import sharding, trees
from siglip_jax.training.hooks import Batch, BatchTerm, Context
from siglip_jax.training.loss import Loss
from siglip_jax.training.step import REPORTED, Fixed, Trainer, TrainState

_CHOSEN = "chosen_loss"


class Chunk(NamedTuple):
    """What one call reads."""

    # Arrays of shape (steps, slots, batch, ...). A field that has a table holds numbers of that table's rows.
    rows: Batch
    # The step applies nothing at a rate that is NaN, so that is how a slot stands still.
    rates: Float[np.ndarray, "steps slots"]
    numbers: Integer[np.ndarray, "steps slots"]
    # Which of the `trainers` each slot's run is like.
    kinds: Integer[np.ndarray, " slots"]


class Slots:
    """A program that trains `width` runs for `length` steps. Each slot has its own weights, examples and rates.

    The `trainers` are on one device, and differ at most in their single term and in parameters that only it reads.
    """

    def __init__(self, trainers: Sequence[Trainer], width: int, length: int) -> None:
        self.trainers, self.width, self.length = trainers, width, length
        self._trainer = trainers[0] if len(trainers) == 1 else _with_any_loss(trainers)
        self._shapes = self._trainer.state_shapes, self._trainer.fixed_shapes
        self.placement = sharding.replicated(self._trainer.mesh)
        jit = functools.partial(jax.jit, out_shardings=self.placement)
        self.empty = jit(lambda: jax.tree.map(lambda x: jnp.zeros((width, *x.shape), x.dtype), self._shapes))
        self.put, self.take = jit(self._put, donate_argnums=0), jit(self._take, static_argnums=2)
        self._advance = jit(self._steps, donate_argnums=0)

    def _put(self, held: Any, slot: Array, run: tuple[TrainState, Fixed]) -> Any:
        own = trees.flat(run)
        # What this run lacks, such as a bias under InfoNCE, is zero and gets no gradient.
        return trees.restructure({name: x.at[slot].set(own.get(name, 0)) for name, x in trees.flat(held).items()}, held)

    def _take(self, held: Any, slot: Array, kind: int) -> TrainState:
        return trees.restructure({n: x[slot] for n, x in trees.flat(held[0]).items()}, self.trainers[kind].state_shapes)

    def _steps(self, states: TrainState, fixed: Fixed, tables: Batch, chunk: Chunk) -> tuple[TrainState, Any]:
        def of_one_run(state: TrainState, fixed: Fixed, kind: Array, rows: Batch, rate: Array, number: Array) -> Any:
            batch = rows | {name: table[rows[name]] for name, table in tables.items()}
            batch[_CHOSEN] = jnp.full(self._trainer.config.batch_size, kind)
            return self._trainer._step(state, fixed, batch, jnp.zeros((1, len(REPORTED)), jnp.int32), rate, number)

        def step(states: TrainState, inputs: Any) -> Any:
            arguments: Any = states, fixed, chunk.kinds, *inputs
            if self.width > 1:
                return jax.vmap(of_one_run)(*arguments)
            return jax.tree.map(lambda x: x[None], of_one_run(*jax.tree.map(lambda x: x[0], arguments)))

        return jax.lax.scan(step, states, chunk[:3])

    def blank_chunk(self, tabled: Sequence[str]) -> Chunk:
        """One in which every slot stands still."""
        shape, batch = (self.length, self.width), self._trainer.config.batch_size
        example = self._trainer.objective.example() | dict.fromkeys(tabled, jax.ShapeDtypeStruct((), np.int32))
        rows = {name: np.zeros((*shape, batch, *row.shape), row.dtype) for name, row in example.items()}
        return Chunk(rows, np.full(shape, np.nan, np.float32), np.ones(shape, np.int32), np.zeros(self.width, np.int32))

    def compile(self, tables: Batch) -> None:
        """`tables` may be shapes, so this need not wait for the examples."""
        arguments = *jax.eval_shape(self.empty), tables, self.blank_chunk(list(tables))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.placement), arguments)
        self._compiled = self._advance.lower(*shapes).compile()

    def advance(self, held: Any, tables: Batch, chunk: Chunk) -> tuple[Any, list[dict[str, np.ndarray]]]:
        """The runs after the chunk; and for each slot, what its own trainer would give, with an axis of steps."""
        states, results = self._compiled(*held, tables, jax.device_put(chunk, self.placement))
        results = jax.device_get(results)

        def of_slot(slot: int, kind: int) -> dict[str, np.ndarray]:
            own = {name: values[:, slot] for name, values in results.items() if name not in self._foreign[kind]}
            if _CHOSEN in own:
                own[self.trainers[kind].loss.terms[0].name] = own.pop(_CHOSEN)
            return dict(sorted(own.items()))

        return (states, held[1]), [of_slot(slot, kind) for slot, kind in enumerate(chunk.kinds)]

    @functools.cached_property
    def _foreign(self) -> list[set[str]]:
        """For each trainer, what only the others log."""
        logged = [set(jax.eval_shape(own.objective.logged, own.shapes)) for own in self.trainers]
        return [set.union(*logged) - own for own in logged]


def _with_any_loss(trainers: Sequence[Trainer]) -> Trainer:
    """Computes every loss and keeps the slot's own. At a small batch that costs far less than a second program."""

    def chosen(images: Array, others: Array, context: Context) -> Array:
        terms = [term for own in trainers for term in own.loss.batch_terms]
        values = [term.weight * term.values(images, others, context=context)[term.name] for term in terms]
        return jnp.stack(values)[context.batch[_CHOSEN][0]]

    trainer = copy.copy(max(trainers, key=lambda own: own.workload.parameters))
    trainer.loss = Loss(trainer.objective, [BatchTerm(_CHOSEN, chosen)])
    return trainer
