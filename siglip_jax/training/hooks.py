"""What a task or a user adds to a run: terms of the loss, extra state, helper models, an optimiser and callbacks."""

import dataclasses
import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from siglip_jax import trees
from siglip_jax.data.images import Preprocessing
from siglip_jax.errors import UserError
from siglip_jax.models.compute import Compute
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

Batch = dict[str, Any]
Row = dict[str, Any]


def check_name(kind: str, name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_][\w-]*", name)):
        raise UserError(f"The name of a {kind} is made of letters, digits, _ and -, not {name!r}.")


@dataclasses.dataclass(frozen=True)
class Helper:
    """A frozen model inside the step."""

    module: nn.Module
    params: Tree
    preprocessing: Preprocessing | None

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.module.apply({"params": self.params}, *inputs, **options)


@dataclasses.dataclass(frozen=True)
class Context:
    """The run as one step sees it. Gradients flow into `params` only."""

    module: nn.Module
    params: Tree
    compute: Compute
    # Counted from 1.
    step: Any = 0
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    helpers: Mapping[str, Helper] = dataclasses.field(default_factory=dict)
    # The whole batch for a `BatchTerm` or a `State`, and otherwise the rows at hand.
    batch: Batch = dataclasses.field(default_factory=dict)
    # For a `State`: the step's terms and their metrics, by the names that they are logged under.
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Term:
    """`function` gives its value, or that and a dict of metrics. A parameter called `context` gets a `Context`."""

    name: str
    function: Callable[..., Any]
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_name("term", self.name)
        if not callable(self.function) or not isinstance(self.weight, numbers.Real) or not math.isfinite(self.weight):
            raise UserError(f"The term {self.name} needs a function, and a finite number as its weight.")

    def values(self, *inputs: Any, context: Context) -> dict[str, Any]:
        """Its own value under its name, and each metric under NAME/METRIC."""
        wants_context = "context" in inspect.signature(self.function).parameters
        result = self.function(*inputs, **({"context": context} if wants_context else {}))
        value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping) or not isinstance(value, jax.Array | np.ndarray | numbers.Real):
            raise UserError(f"The term {self.name} must return an array, or an array and a dict of metrics.")
        named = {self.name: value} | {f"{self.name}/{key}": metric for key, metric in metrics.items()}
        return {name: jnp.asarray(own, jnp.float32) for name, own in named.items()}


@dataclasses.dataclass(frozen=True)
class BatchTerm(Term):
    """`function(images, texts)` sees the embeddings of the whole batch, and gives a scalar."""

    # The outputs that it takes, if not the task's `embeddings`.
    reads: tuple[str, ...] | None = None
    # For a sum over either side's rows: `of_rows(some, their row numbers, the whole other side, context)` gives their
    # part of it. If it is the only term, one tower then need not run twice. It may read no tower's parameters.
    of_rows: Callable[..., Any] | None = None


@dataclasses.dataclass(frozen=True)
class ExampleTerm(Term):
    """`function(out, batch)` gives a value for each row, from that row alone. The term is their mean over the batch."""

    # What each row counts for in the mean, such as its number of tokens. Otherwise 1.
    count: Callable[[Batch], Any] | None = None
    # `mine(images, texts, context)` sees the embeddings of the whole batch, and gives further fields for `batch`, such
    # as each row's hard negatives. No gradient passes through them.
    mine: Callable[..., Batch] | None = None


@dataclasses.dataclass(frozen=True)
class State:
    """Arrays that are checkpointed. `update(state, context)` runs after each step, with the new `params`."""

    name: str
    init: Callable[[Tree], Any]
    update: Callable[[Any, Context], Any]
    # What a resume must find unchanged, as JSON can hold it.
    settings: Any = None

    def __post_init__(self) -> None:
        check_name("state", self.name)


def Ema(decay: float, *, name: str = "ema", pattern: str = ".*") -> State:
    """An exponential moving average of the parameters whose names match `pattern`. It starts at their first values."""
    if not 0 <= decay <= 1:
        raise UserError(f"The decay of an Ema is from 0 to 1, not {decay}.")

    def chosen(params: Tree) -> Tree:
        return trees.select(params, re.compile(pattern).fullmatch)

    def update(average: Tree, context: Context) -> Tree:
        return jax.tree.map(lambda old, new: old + (1 - decay) * (new - old), average, chosen(context.params))

    return State(name, chosen, update, [decay, pattern])


@dataclasses.dataclass(frozen=True)
class Hooks:
    """Those that come from the config, and not from the task."""

    terms: Sequence[Term] = ()
    states: Sequence[State] = ()
    helpers: Mapping[str, StoredModel] = dataclasses.field(default_factory=dict)
    optimizer: optax.GradientTransformation | None = None
    callbacks: Sequence[Callable[[Row], Any]] = ()

    @property
    def change_the_step(self) -> bool:
        return bool(self.terms or self.states or self.helpers or self.optimizer)
