"""A step whose batch is never on the devices: the host sends each microbatch once for each of the two passes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from siglip_jax import heartbeat, sharding
from siglip_jax.training.gradient import Embeddings, Gradient, Sums
from siglip_jax.training.hooks import Batch
from siglip_jax.training.loss import Loss, Values
from siglip_jax.training.microbatches import Replicas, cut, uncut
from siglip_jax.trees import Tree


def light_fields(batch: Batch, *, batch_axes: int = 1) -> Batch:
    """Those with a number or a vector for each row, such as keys and token ids. Pictures are left out."""
    return {name: array for name, array in batch.items() if array.ndim <= batch_axes + 1}


class Kept(NamedTuple):
    """What the first pass leaves on the devices. Rows have a first axis of microbatches."""

    embeddings: Embeddings
    fields: Batch
    counts: Values


class HostFedStep:
    """`given` is what stays the same within a step, and `gradient_of(given)` has its stages.

    `update(given, values, gradients, batch, *rest)` ends the step. It may overwrite `given[0]`.
    """

    def __init__(
        self,
        loss: Loss,
        gradient_of: Callable[[Any], Gradient],
        update: Callable[..., Any],
        *,
        given: Any,
        rows: Batch,
        microbatches: int,
        replicas: Replicas,
        jit: Callable[..., Any],
        results: Any,
    ) -> None:
        """`given` and `rows` are shapes with shardings, and `results` the shardings of what `update` gives."""
        mesh, self._microbatches, self._given, self._rows = replicas.mesh, microbatches, given, rows
        self._groups = loss.groups(jax.eval_shape(lambda given: gradient_of(given).trained, given), loss.embeddings)

        def first(given: Any, rows: Batch) -> Kept:
            embeddings = {name: gradient_of(given).embed(name, rows) for name in loss.embeddings}
            return Kept(embeddings, light_fields(rows), loss.counts(rows))

        def empty() -> Kept:
            stacked = jax.tree.map(lambda x: jnp.zeros((microbatches, *x.shape), x.dtype), one[:2])
            return Kept(stacked[0], stacked[1], jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), one.counts))

        def keep(kept: Kept, given: Any, rows: Batch, index: Array) -> tuple[Kept, Array]:
            own = first(given, rows)
            stacked = jax.tree.map(lambda whole, part: whole.at[index].set(part), kept[:2], own[:2])
            return Kept(stacked[0], stacked[1], optax.tree.add(kept.counts, own.counts)), index + 1

        def over_batch(kept: Kept, given: Any) -> tuple[Kept, Sums, Values, Tree]:
            gradient = gradient_of(given)
            values, gradients, cotangents = gradient.over_batch(*uncut(kept[:2], mesh))
            sums, others = gradient.begin(rows, gradients)
            return kept._replace(embeddings=cut(cotangents, microbatches, mesh)), sums, values, others

        def add(sums: Sums, given: Any, rows: Batch, cotangents: Embeddings, counts: Values, index: Array) -> Any:
            own = jax.tree.map(lambda whole: whole[index], cotangents)
            return gradient_of(given).add(sums, rows, own, counts), index + 1

        def finish(state: Any, sums: Sums, rest: Any, values: Values, others: Tree, fields: Batch, *more: Any) -> Any:
            given = state, *rest
            return update(given, *gradient_of(given).end(sums, values, others), uncut(fields, mesh), *more)

        one = jax.eval_shape(first, given, rows)
        by_row, everywhere = sharding.row_sharding(mesh, axis=1), sharding.replicated(mesh)
        kept = Kept(by_row, by_row, everywhere)  # type: ignore[arg-type]
        _, sums, _, others = jax.eval_shape(over_batch, jax.eval_shape(empty), given)
        placed, after = replicas.shardings(sums), (everywhere, sharding.state_shardings(others, mesh))
        self._empty, self._keep = (
            jit(empty, out_shardings=kept),
            jit(keep, donate_argnums=0, out_shardings=(kept, everywhere)),
        )
        self._over_batch = jit(over_batch, donate_argnums=0, out_shardings=(kept, placed, *after))
        self._add = [
            jit(add, donate_argnums=0, out_shardings=(placed.of(parts), everywhere)) for _, parts in self._groups
        ]
        self._finish = jit(finish, donate_argnums=0, out_shardings=results)

    def __call__(self, given: Any, first: Iterator[Batch], second: Iterator[Batch], more: Callable[[], Any]) -> Any:
        """The two iterators give the same microbatches. `more()` gives the `rest` of `update`."""
        return self._run(
            lambda program, *arguments: program(*arguments), self._microbatches, given, first, second, more
        )

    def programs(self, more: Any) -> list[tuple[Any, Any]]:
        """Each program with the shapes of its arguments."""
        found, rows = [], itertools.repeat(self._rows)

        def record(program: Any, *arguments: Any) -> Any:
            found.append((program, arguments))
            return program.eval_shape(*arguments)

        self._run(record, 1, self._given, rows, rows, lambda: more)
        return found

    def _run(
        self, call: Any, count: int, given: Any, first: Iterator[Batch], second: Iterator[Batch], more: Any
    ) -> Any:
        done: list[Any] = [None, None]

        def pace(token: Any) -> None:
            """Calls return at once. Without a wait, the devices' queues would come to hold the whole batch."""
            done.append(token)
            jax.block_until_ready(done.pop(0))
            heartbeat.beat()

        kept = call(self._empty)
        for index in np.arange(count, dtype=np.int32):
            kept, token = call(self._keep, kept, given, next(first), index)
            pace(token)
        kept, sums, values, others = call(self._over_batch, kept, given)
        for index in np.arange(count, dtype=np.int32):
            rows = next(second)
            for add, (names, parts) in zip(self._add, self._groups, strict=True):
                cotangents = {name: kept.embeddings[name] for name in names}
                added, token = call(add, sums.of(parts), given, rows, cotangents, kept.counts, index)
                sums = sums.updated(added)
            pace(token)
        return call(self._finish, given[0], sums, given[1:], values, others, kept.fields, *more())
