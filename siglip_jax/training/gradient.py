"""The loss of the whole batch and its exact gradient, with the activations of one microbatch at a time.

With several microbatches, a first pass makes the embeddings and keeps nothing else. The terms over the batch then give
the embeddings' cotangents. A second pass runs each microbatch again, with its cotangents and the terms over examples.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from siglip_jax.capacity.costs import Passes
from siglip_jax.training.hooks import Batch, Context
from siglip_jax.training.loss import MINED, Loss, Values, count_rows
from siglip_jax.training.microbatches import Replicas, cut, uncut
from siglip_jax.trees import Tree

Embeddings = dict[str, Any]


class Sums(NamedTuple):
    """Over the microbatches so far, with a first axis of replicas."""

    gradients: Tree
    values: Values

    def of(self, parts: Sequence[str]) -> "Sums":
        return Sums(_parts(self.gradients, parts), self.values)

    def updated(self, some: "Sums") -> "Sums":
        return Sums(self.gradients | some.gradients, some.values)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The stages of one step. `context_of(trained, rows)` puts the trained parameters among all else."""

    loss: Loss
    context_of: Callable[[Tree, Batch], Context]
    trained: Tree
    replicas: Replicas

    def __call__(self, batch: Batch, passes: Passes) -> tuple[Values, Tree]:
        """All stages, for a batch that is on the devices."""
        loss, mesh = self.loss, self.replicas.mesh
        if passes.microbatches == 1:
            return jax.grad(lambda own: loss.in_one_pass(self.context_of(own, batch)), has_aux=True)(self.trained)[::-1]
        parts, counts = cut(batch, passes.microbatches, mesh), loss.counts(batch)
        first = [name for name in loss.embeddings if name != passes.run_once]
        embeddings = uncut({name: jax.lax.map(functools.partial(self.embed, name), parts) for name in first}, mesh)
        one = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], parts))
        if passes.run_once:
            sums, others = self.begin(one, optax.tree.zeros_like(self.trained))
            values, others, cotangents, sums = self._run_once(passes.run_once, embeddings, batch, parts, sums)
        else:
            values, gradients, cotangents = self.over_batch(embeddings, batch)
            sums, others = self.begin(one, gradients)
        for names, own in loss.groups(self.trained, first):

            def add(sums: Sums, rows: tuple[Batch, Embeddings]) -> tuple[Sums, None]:
                return self.add(sums, *rows, counts), None

            rows = parts, cut({name: cotangents[name] for name in names}, passes.microbatches, mesh)
            sums = sums.updated(jax.lax.scan(add, sums.of(own), rows)[0])
        return self.end(sums, values, others)

    def embed(self, name: str, rows: Batch) -> Array:
        return self.loss.objective.embed(name, rows, self.context_of(self.trained, rows))

    def over_batch(self, embeddings: Embeddings, batch: Batch) -> tuple[Values, Tree, Embeddings]:
        """The terms over the batch, their gradient where they read parameters, and the embeddings' cotangents."""

        def total(trained: Tree, embeddings: Embeddings) -> tuple[Array, Values]:
            values = self.loss.over_batch(embeddings, self.context_of(trained, batch))
            return self.loss.weighted(values), values

        (gradients, cotangents), values = jax.grad(total, (0, 1), has_aux=True)(self.trained, embeddings)
        return (
            values,
            gradients,
            cotangents | {MINED: self.loss.mined(embeddings, self.context_of(self.trained, batch))},
        )

    def begin(self, rows: Batch, gradients: Tree) -> tuple[Sums, Tree]:
        """Sums that start from `gradients`, and those that no microbatch adds to. `rows` are a microbatch's shapes."""

        def values(rows: Batch) -> Values:
            context = self.context_of(self.trained, rows)
            out = self.loss.outputs(context, self.loss.embeddings)
            context = self.context_of(self.trained, rows | self.loss.mined(out, context))
            return self.loss.over_examples(out, context, self.loss.counts(rows))

        parts = [part for _, own in self.loss.groups(self.trained, self.loss.embeddings) for part in own]
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(values, rows))
        each = Sums(optax.tree.scale(1 / self.replicas.count, _parts(gradients, parts)), zeros)
        return self.replicas.copies(each), {name: own for name, own in gradients.items() if name not in parts}

    def add(self, sums: Sums, rows: Batch, cotangents: Embeddings, counts: Values) -> Sums:
        """The second pass over one microbatch, for the parts that `sums` has."""
        rows, cotangents = rows | cotangents.get(MINED, {}), {k: own for k, own in cotangents.items() if k != MINED}

        def on_a_replica(own: Tree, inputs: tuple[Batch, Embeddings]) -> tuple[Array, Values]:
            context = self.context_of(self.trained | own, inputs[0])
            out = self.loss.outputs(context, list(cotangents))
            values = self.loss.over_examples(out, context, counts)
            total = self.loss.weighted(values) + sum(jnp.sum(out[name] * inputs[1][name]) for name in cotangents)
            return jax.tree.map(lambda x: x[None], (total, values))

        def total(copies: Tree) -> tuple[Array, Values]:
            totals, values = self.replicas.run(on_a_replica, copies, (rows, cotangents))
            return totals.sum(), values

        found = jax.grad(total, has_aux=True)(self.replicas.copies(_parts(self.trained, list(sums.gradients))))
        return self.replicas.placed(optax.tree.add(sums, self.replicas.placed(Sums(*found))))

    def end(self, sums: Sums, values: Values, others: Tree) -> tuple[Values, Tree]:
        """All values and gradients. This is the one time in a step that the replicas' sums meet."""
        summed = self.replicas.total(sums)
        return values | summed.values, others | summed.gradients

    def _run_once(
        self, side: str, embeddings: Embeddings, batch: Batch, parts: Batch, sums: Sums
    ) -> tuple[Values, Tree, Embeddings, Sums]:
        """Each microbatch of `side` meets all embeddings of the other side, and takes its gradient at once."""
        objective, (term,), (other,) = self.loss.objective, self.loss.batch_terms, embeddings
        ((_, own),) = self.loss.groups(self.trained, [side])

        def embed(own: Tree, rows: Batch) -> Array:
            return objective.embed(side, rows, self.context_of(self.trained | own, rows))

        def part(varied: tuple[Tree, Tree, Array], rows: Batch, numbers: Array) -> tuple[Array, Array]:
            assert term.of_rows
            copies, scalars, others = varied
            some = self.replicas.run(embed, copies, rows)
            value = term.of_rows(some, numbers, others, self.context_of(self.trained | scalars, batch))
            return term.weight * value, value

        def add(totals: Any, rows: tuple[Batch, Array]) -> tuple[Any, None]:
            (tower, *rest), value = optax.tree.add(totals, jax.grad(part, has_aux=True)(varied, *rows))
            return ((self.replicas.placed(tower), *rest), value), None

        scalars = _parts(self.trained, [name for name in self.trained if name not in sums.gradients])
        varied = self.replicas.copies(_parts(self.trained, own)), scalars, embeddings[other]
        numbers = cut(jnp.arange(count_rows(batch)), count_rows(parts), self.replicas.mesh)
        start: Any = (_parts(sums.gradients, own), *optax.tree.zeros_like(varied[1:])), jnp.zeros(())
        ((tower, gradients, cotangent), value), _ = jax.lax.scan(add, start, (parts, numbers))
        return {term.name: value}, gradients, {other: cotangent}, Sums(sums.gradients | tower, sums.values)


def _parts(tree: Tree, names: Sequence[str]) -> Tree:
    return {name: part for name, part in tree.items() if name in names}
