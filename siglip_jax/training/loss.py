"""A loss as a sum of terms over the batch and over examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from siglip_jax.errors import UserError
from siglip_jax.training.hooks import Batch, BatchTerm, Context, ExampleTerm, Term
from siglip_jax.training.objective import Objective
from siglip_jax.trees import Tree

# Terms and their metrics, by name.
Values = dict[str, Array]
# Under this name, the mined fields go to the second pass with the embeddings' cotangents.
MINED = "mined fields"


@dataclasses.dataclass(frozen=True)
class Loss:
    objective: Objective
    terms: Sequence[Term]

    def __post_init__(self) -> None:
        if not self.terms:
            raise UserError("This task has no term in its loss.")
        for term in self.batch_terms:
            if not self._reads(term):
                raise UserError(
                    f"This task makes no embeddings, so the BatchTerm {term.name} needs reads=(OUTPUT, ...)."
                )

    @property
    def batch_terms(self) -> list[BatchTerm]:
        return [term for term in self.terms if isinstance(term, BatchTerm)]

    @property
    def example_terms(self) -> list[ExampleTerm]:
        return [term for term in self.terms if isinstance(term, ExampleTerm)]

    @property
    def splits_by_rows(self) -> bool:
        return len(self.terms) == 1 and any(term.of_rows for term in self.batch_terms)

    def _reads(self, term: BatchTerm) -> Sequence[str]:
        return term.reads or self.objective.embeddings

    @property
    def embeddings(self) -> list[str]:
        """The outputs that are needed for the whole batch at once."""
        mined = self.objective.embeddings * any(term.mine for term in self.example_terms)
        return list(dict.fromkeys([*(name for term in self.batch_terms for name in self._reads(term)), *mined]))

    def groups(self, trained: Tree, embeddings: Sequence[str]) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """(Embeddings, the trained parts below them) whose activations are kept together in the second pass."""
        if self.example_terms:
            return [((*embeddings, MINED), tuple(trained))]
        below = {name: self.objective.parts_of(name) for name in embeddings}
        own = {name: tuple(part for part in trained if parts is None or part in parts) for name, parts in below.items()}
        return [((name,), parts) for name, parts in own.items() if parts]

    def weighted(self, values: Values) -> Array:
        return sum((term.weight * values[term.name] for term in self.terms if term.name in values), jnp.zeros(()))

    def outputs(self, context: Context, names: Sequence[str]) -> dict[str, Any]:
        """At least those `names`."""
        if not self.example_terms:
            return {name: self.objective.embed(name, context.batch, context) for name in names}
        out = self.objective.outputs(context.batch, context)
        return out | {name: self.objective.embed(name, context.batch, context) for name in names if name not in out}

    def over_batch(self, out: dict[str, Any], context: Context) -> Values:
        values: Values = {}
        for term in self.batch_terms:
            values |= term.values(*(out[name] for name in self._reads(term)), context=context)
            if shape := values[term.name].shape:
                raise UserError(f"The BatchTerm {term.name} must give a scalar, and gives the shape {shape}.")
        return values

    def mined(self, out: dict[str, Any], context: Context) -> Batch:
        fields: Batch = {}
        for mine in filter(None, (term.mine for term in self.example_terms)):
            fields |= mine(*(out[name] for name in self.objective.embeddings), context)
        return jax.lax.stop_gradient(fields)

    def per_row(self, term: ExampleTerm, out: dict[str, Any], context: Context) -> Values:
        values, rows = term.values(out, context.batch, context=context), count_rows(context.batch)
        for name, own in values.items():
            if (own.shape if name == term.name else own.shape[:1]) != (rows,):
                raise UserError(
                    f"The ExampleTerm {name} must give a value for each row, of shape ({rows},), and gives {own.shape}."
                )
        return values

    def counts(self, batch: Batch) -> Values:
        """What the rows count for. A mean divides by that of the whole batch, so it does not depend on the cut."""
        ones = jnp.ones(count_rows(batch))
        return {
            term.name: jnp.sum(term.count(batch) if term.count else ones, dtype=jnp.float32)
            for term in self.example_terms
        }

    def over_examples(self, out: dict[str, Any], context: Context, counts: Values) -> Values:
        """The part of each mean that comes from the rows at hand."""
        return {
            name: rows.sum(axis=0) / jnp.where(counts[term.name] == 0, 1, counts[term.name])
            for term in self.example_terms
            for name, rows in self.per_row(term, out, context).items()
        }

    def in_one_pass(self, context: Context) -> tuple[Array, Values]:
        out = self.outputs(context, self.embeddings)
        context = dataclasses.replace(context, batch=context.batch | self.mined(out, context))
        values = self.over_batch(out, context) | self.over_examples(out, context, self.counts(context.batch))
        return self.weighted(values), values


def count_rows(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])
