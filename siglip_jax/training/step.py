"""The compiled training step, with the mesh and the microbatches that it runs on."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

from siglip_jax import files, sharding, trees
from siglip_jax.capacity.costs import Workload, passes
from siglip_jax.config.code import Code
from siglip_jax.config.schema import TrainConfig
from siglip_jax.config.stages import Form, Stages
from siglip_jax.errors import UserError
from siglip_jax.models.compute import Compute, Remat
from siglip_jax.training import averaging
from siglip_jax.training.adapters import first_adapters, with_adapters
from siglip_jax.training.compiler import compiler_options
from siglip_jax.training.gradient import Gradient
from siglip_jax.training.hooks import Batch, Context, Helper, Hooks
from siglip_jax.training.host_feed import HostFedStep, light_fields
from siglip_jax.training.loss import Loss, Values
from siglip_jax.training.microbatches import Replicas
from siglip_jax.training.muon import muon_flops
from siglip_jax.training.objective import Objective
from siglip_jax.training.optimizer import make_optimizer, response
from siglip_jax.training.schedule import Schedule
from siglip_jax.training.sizing import MEASURED_ROWS, Hardware, choose_execution, compute_on, measured_costs
from siglip_jax.trees import Tree

# What each host tells the others in a step: whether it was asked to stop, its broken examples, whether a save is due.
REPORTED = ("stop", "broken", "save")
# What the step and the loop put in a row of the log, or pass between them.
_LOGGED = (
    *("step", "loss", "grad_norm", "learning_rate", "applied", *REPORTED),
    *("examples_seen", "broken_examples", "examples_per_second", "data_wait", "mfu"),
)


class TrainState(NamedTuple):
    trained: Tree
    optimizer: Any
    # Each `State`, by name.
    extra: dict[str, Any]


class Fixed(NamedTuple):
    frozen: Tree
    # Each helper's parameters, by name.
    helpers: dict[str, Tree]


class Phase(NamedTuple):
    """The steps whose rows have the shapes of `example`."""

    form: Form
    steps: float
    example: Batch
    workload: Workload


@functools.lru_cache(maxsize=16)
def _steps_like(decisive: Hashable) -> dict[str, Any]:
    """Runs that differ only in seed, data and schedule, as a sweep's do, share one traced step."""
    return {}


class Trainer:
    """Knows every shape and sharding before any weight exists."""

    def __init__(self, config: TrainConfig, objective: Objective, hooks: Hooks, steps: int, hardware: Hardware) -> None:
        self.config, self.objective, self.hooks, self.steps = config, objective, hooks, steps
        self.loss = Loss(objective, (*objective.terms(), *hooks.terms))
        self.shapes, self.freezing = objective.shapes(), objective.freezing()
        if config.lora.rank:
            self.shapes, self.freezing = with_adapters(config.lora, objective.adaptable(), self.shapes, self.freezing)
        self.states = (*objective.states(), *hooks.states)
        if decay := config.optimizer.ema_decay:
            self.states += (averaging.weight_average(decay, self.freezing),)
        trained, frozen = jax.eval_shape(self.freezing.split, self.shapes)
        if not trained:
            raise UserError("Every parameter is frozen, so there is nothing to train. Loosen the freeze section.")
        precision = compute_on(config, hardware.make_mesh(fsdp=1)).precision
        rates = objective.lr_multipliers, objective.rate_factors(trained)
        self.optimizer = make_optimizer(config.optimizer, self.shapes, hooks.optimizer, *rates, precision)
        self.schedule = Schedule.of(config.optimizer, steps, config.batch_size, config.planned_steps)
        self._helpers = {name: helper.description for name, helper in hooks.helpers.items()}
        state = TrainState(trained, *jax.eval_shape(self._initial_state, trained, frozen))
        fixed = Fixed(frozen, {name: helper.shapes for name, helper in hooks.helpers.items()})
        self._check_names()
        self._stages, self.phases = Stages(config, steps, objective.late_from), list[Phase]()
        for form, count in self._stages.steps.items():
            staged = objective.at_stage(form)
            self.phases.append(Phase(form, count, staged.example(), self._workload(staged, state, fixed, hardware)))
        # One layout serves the whole run.
        self._largest = max(self.phases, key=lambda phase: phase.workload.flops_per_example)
        self.workload = self._largest.workload
        self.execution = choose_execution(config, self.workload, hardware)
        self.passes = passes(self.workload, self.execution)
        self.mesh = hardware.make_mesh(fsdp=self.execution.fsdp)
        self.compute = compute_on(config, self.mesh, self.execution.remat)
        self.state_shapes, self.fixed_shapes = (sharding.abstract_state(tree, self.mesh) for tree in (state, fixed))
        self._state_shardings = sharding.state_shardings(state, self.mesh)
        self._jit = functools.partial(jax.jit, compiler_options=compiler_options(self.mesh, self.compute.dtype))
        self._results = self._state_shardings, sharding.replicated(self.mesh)
        self.step: Any = self._jit(self._step, donate_argnums=0, out_shardings=self._results)
        self._host_fed = {own.form: self._host_fed_step(own) for own in self.phases if self.execution.host_fed}
        self.is_custom = hooks.change_the_step or isinstance(config.task, Code) or bool(objective.signature())
        if self.is_custom:
            for program, arguments in self.programs():
                program.trace(*arguments)  # A mistake in a term shows before anything is written.
        else:
            unscheduled = dataclasses.replace(
                config.optimizer, learning_rate=0, warmup=0, cooldown=0, schedule="cosine"
            )
            decisive = objective.identity(), self.freezing, unscheduled, config.batch_size, self.execution, self.compute
            self.step = _steps_like(decisive).setdefault("step", self.step)

    def phase_of(self, step: int) -> Phase:
        form = self._stages.at((step - 1) * self.config.batch_size)
        return next(phase for phase in self.phases if phase.form == form)

    def _host_fed_step(self, phase: Phase) -> HostFedStep:
        state, fixed, rows, *_, step = self.abstract_arguments(phase)
        return HostFedStep(
            self.loss,
            lambda given: self._gradient(*given),
            lambda given, *rest: self._update(*given, *rest),
            given=(state, fixed, step),
            rows=rows,
            microbatches=self.passes.microbatches,
            replicas=Replicas(self.mesh),
            jit=self._jit,
            results=self._results,
        )

    @property
    def feeds(self) -> tuple[int, int]:
        """How many times a step goes through its examples on the host, and in how many parts."""
        return (2, self.passes.microbatches) if self.execution.host_fed else (1, 1)

    def programs(self) -> list[tuple[Any, Any]]:
        """The step's compiled functions, each with the shapes of its arguments."""
        if not self.execution.host_fed:
            return [(self.step, self.abstract_arguments(phase)) for phase in self.phases]
        return [own for step in self._host_fed.values() for own in step.programs(self.abstract_arguments()[3:5])]

    def take_step(
        self, state: TrainState, fixed: Fixed, feeds: Sequence[Iterator[Batch]], reports: Callable[[], Any], step: int
    ) -> tuple[TrainState, Any]:
        """`reports` is called once the step's examples have been read."""
        # Both are arguments, so that runs of any length and rate share one compiled program.
        rate, number = np.float32(self.schedule(step)), np.int32(step)
        if self.execution.host_fed:
            first, second = feeds
            return self._host_fed[self.phase_of(step).form](
                (state, fixed, number), first, second, lambda: (reports(), rate)
            )
        return self.step(state, fixed, next(feeds[0]), reports(), rate, number)

    def _check_names(self) -> None:
        logged = [
            *_LOGGED,
            *jax.eval_shape(self.objective.logged, self.shapes),
            *(term.name for term in self.loss.terms),
        ]
        for kind, names in (("term", logged), ("state", [state.name for state in self.states])):
            if taken := [name for name in names if names.count(name) > 1]:
                raise UserError(f"The name {taken[0]} is taken. Give the {kind} another.")

    @functools.cached_property
    def signature(self) -> dict[str, Any]:
        """What can be known of the user's code, for a resume to compare."""
        if not self.is_custom:
            return {}
        optimizer, stored = self.hooks.optimizer, trees.flat((self.shapes, self.state_shapes))
        return self.objective.signature() | {
            "task's class": type(self.objective).__name__,
            "terms": [f"{term.weight:g} x {term.name}" for term in self.loss.terms],
            "states": [[state.name, state.settings] for state in self.states],
            "optimizer's response": optimizer and response(optimizer, self.state_shapes.trained),
            "arrays' shapes": files.digest({name: array.shape for name, array in stored.items()}),
        }

    def _initial_state(self, trained: Tree, frozen: Tree) -> tuple[Any, dict[str, Any]]:
        # Copies, because the step overwrites its parameters.
        params = jax.tree.map(jnp.copy, self.freezing.join(trained, frozen))
        extra = {state.name: jax.tree.map(jnp.asarray, state.init(params)) for state in self.states}
        if empty := [name for name, own in extra.items() if not trees.count(own)]:
            raise UserError(f"The state {empty[0]} holds no array.")
        return self.optimizer.init(trained), jax.tree.map(lambda x: jnp.asarray(x, x.dtype), extra)

    def _workload(self, objective: Objective, state: TrainState, fixed: Fixed, hardware: Hardware) -> Workload:
        def context_of(trained: Tree, rest: Any, batch: Batch, remat: Remat) -> Context:
            compute = compute_on(self.config, hardware.make_mesh(fsdp=1), remat)
            return self.context(trained, rest[0], rest[1], 1, batch, dataclasses.replace(compute, mesh=None))

        example, is_muon = objective.example(), self.config.optimizer.name == "muon" and not self.hooks.optimizer
        rows = _abstract_batch(example, min(self.config.batch_size, MEASURED_ROWS))
        costs = objective.costs(state.trained) or measured_costs(
            self.loss, context_of, state.trained, (state.extra, fixed), rows
        )
        return Workload(
            **costs,
            parameters=trees.count((self.shapes, fixed.helpers)),
            trained_parameters=trees.count(state.trained),
            batch_size=self.config.batch_size,
            input_bytes=trees.count_bytes(example),
            light_bytes=trees.count_bytes(light_fields(example, batch_axes=0)),
            largest_table=max((x.size for x in jax.tree.leaves(self.shapes) if x.ndim == 2), default=0),
            state_bytes=trees.count_bytes((state.optimizer, state.extra)),
            optimizer_flops=is_muon and muon_flops(self.config.optimizer, state.trained),
            splits_by_rows=self.loss.splits_by_rows,
            is_joint=bool(self.loss.example_terms),
        )

    def abstract_arguments(self, phase: Phase | None = None) -> tuple[Any, ...]:
        """What `step` takes, as shapes with shardings."""
        rows, everywhere = sharding.row_sharding(self.mesh), sharding.replicated(self.mesh)
        return (
            self.state_shapes,
            self.fixed_shapes,
            _abstract_batch((phase or self._largest).example, self.config.batch_size // self.feeds[1], rows),
            jax.ShapeDtypeStruct((self.mesh.size, len(REPORTED)), jnp.int32, sharding=rows),
            *(jax.ShapeDtypeStruct((), dtype, sharding=everywhere) for dtype in (jnp.float32, jnp.int32)),
        )

    def split(self, params: Tree) -> tuple[Tree, Tree]:
        """(Trained, frozen), each in its place. Adapters that `params` lack are new."""
        if self.config.lora.rank:
            target = sharding.abstract_state(self.shapes, self.mesh)
            params = trees.merge(first_adapters(self.config.lora, self.config.seed, target), params)
        return self._for_stacks(self.freezing.split, params)

    def join(self, trained: Tree, frozen: Tree) -> Tree:
        return self._for_stacks(self.freezing.join, trained, frozen)

    def _for_stacks(self, function: Callable[..., Any], *given: Tree) -> Any:
        """Compiles `function` for the stacks that are frozen in part. Other arrays pass through without a copy."""
        cut = trees.by_name(self.state_shapes.trained).keys() & trees.by_name(self.fixed_shapes.frozen).keys()
        rest = function(*(trees.select(tree, lambda name: name not in cut) for tree in given))
        if not cut:
            return rest
        stacks = [trees.select(tree, cut.__contains__) for tree in given]
        made = jax.jit(function, out_shardings=sharding.state_shardings(jax.eval_shape(function, *stacks), self.mesh))(
            *stacks
        )
        return trees.merge(rest, made) if isinstance(rest, dict) else tuple(map(trees.merge, rest, made))

    def start(self, params: Tree) -> tuple[TrainState, Fixed]:
        """It takes over the buffers of `params`."""
        trained, frozen = self.split(params)
        optimizer, extra = jax.jit(self._initial_state, out_shardings=self._state_shardings[1:])(trained, frozen)
        return TrainState(trained, optimizer, extra), self._fixed(frozen)

    def resume(self, weights: Tree, frozen: Tree, read: Callable[[str, Any], Any]) -> tuple[TrainState, Fixed]:
        """`read(item, shapes)` gives the other items of the checkpoint that the `weights` are from."""
        shapes = self.state_shapes
        optimizer = read("optimizer", flat) if (flat := trees.flat(shapes.optimizer)) else {}
        _, like = averaging.as_stored(shapes.trained, shapes.extra)
        stored = read("state", serialization.to_state_dict(like)) if like else {}
        trained, extra = averaging.as_trained(weights, serialization.from_state_dict(like, stored))
        return TrainState(trained, trees.restructure(optimizer, shapes.optimizer), extra), self._fixed(frozen)

    def _fixed(self, frozen: Tree) -> Fixed:
        helpers = self.hooks.helpers.items()
        return Fixed(frozen, {name: helper.read(self.fixed_shapes.helpers[name]) for name, helper in helpers})

    def checkpoint(self, state: TrainState) -> dict[str, Any]:
        """The items to store. The frozen weights are not among them."""
        weights, extra = averaging.as_stored(state.trained, state.extra)
        items = {
            "params": weights,
            "optimizer": trees.flat(state.optimizer),
            "state": serialization.to_state_dict(extra),
        }
        return {name: own for name, own in items.items() if own}

    def context(self, trained: Tree, extra: Any, fixed: Fixed, step: Any, batch: Batch, compute: Compute) -> Context:
        helpers = {
            name: Helper(description.module(compute), fixed.helpers[name], description.preprocessing)
            for name, description in self._helpers.items()
        }
        params = self.freezing.join(trained, fixed.frozen)
        return Context(self.objective.module(compute), params, compute, step, extra, helpers, batch)

    def snapshot(self, state: TrainState, fixed: Fixed, step: int) -> Context:
        """The run between two steps, to evaluate or to draw."""
        compute = dataclasses.replace(self.compute, residual_dtype="float32", remat="none", unroll=False)
        context = self.context({}, state.extra, fixed, step, {}, compute)
        return dataclasses.replace(
            context, params=self.join(averaging.as_stored(state.trained, state.extra)[0], fixed.frozen)
        )

    def _gradient(self, state: TrainState, fixed: Fixed, step: Any) -> Gradient:
        def context_of(trained: Tree, rows: Batch) -> Context:
            return self.context(trained, state.extra, fixed, step, rows, self.compute)

        return Gradient(self.loss, context_of, state.trained, Replicas(self.mesh))

    def values_and_gradients(self, state: TrainState, fixed: Fixed, batch: Batch, step: Any) -> tuple[Values, Tree]:
        values, gradients = self._gradient(state, fixed, step)(batch, self.passes)
        return {"loss": self.loss.weighted(values)} | values, gradients

    def _step(
        self, state: TrainState, fixed: Fixed, batch: Batch, host_reports: jax.Array, rate: jax.Array, step: jax.Array
    ) -> tuple[TrainState, Any]:
        return self._update(
            state, fixed, step, *self.values_and_gradients(state, fixed, batch, step), batch, host_reports, rate
        )

    def _update(
        self,
        state: TrainState,
        fixed: Fixed,
        step: jax.Array,
        values: Values,
        gradients: Tree,
        batch: Batch,
        host_reports: jax.Array,
        rate: jax.Array,
    ) -> tuple[TrainState, Any]:
        """`host_reports` has a row of `REPORTED` for each device. All hosts get the sums."""
        values = values | {"loss": self.loss.weighted(values)}
        gradients = jax.lax.with_sharding_constraint(gradients, self._state_shardings.trained)
        with jax.default_matmul_precision("highest"):  # For an optimiser that multiplies matrices.
            direction, optimizer_state = self.optimizer.update(gradients, state.optimizer, state.trained)
        trained = jax.tree.map(lambda param, change: param - rate * change, state.trained, direction)
        trained = self.objective.constrain(trained)
        after = dataclasses.replace(self.context(trained, state.extra, fixed, step, batch, self.compute), values=values)
        extra = {
            own.name: _like(state.extra[own.name], own.update(state.extra[own.name], after), own.name)
            for own in self.states
        }
        gradient_norm = optax.tree.norm(gradients)
        applied = jnp.isfinite(values["loss"]) & jnp.isfinite(gradient_norm) & jnp.isfinite(rate)
        metrics = {name: value for name, value in values.items() if not value.ndim}
        metrics |= {"grad_norm": gradient_norm, "learning_rate": rate, "applied": applied}
        metrics |= dict(zip(REPORTED, host_reports.sum(axis=0), strict=True))
        metrics |= self.objective.logged(self.freezing.join(state.trained, fixed.frozen))
        return jax.tree.map(
            functools.partial(jnp.where, applied), TrainState(trained, optimizer_state, extra), state
        ), metrics


def _abstract_batch(example: Batch, rows: int, placement: Any = None) -> Batch:
    return {
        name: jax.ShapeDtypeStruct((rows, *row.shape), row.dtype, sharding=placement) for name, row in example.items()
    }


def _like(old: Any, new: Any, name: str) -> Any:
    def form(state: Any) -> Any:
        return jax.tree.structure(state), [(jnp.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(state)]

    if form(old) != form(new):
        raise UserError(
            f"The update of the state {name} must keep the structure, shapes and types that its init gives."
        )
    return new
