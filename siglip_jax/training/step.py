"""The compiled training step, with the mesh and the microbatches that it runs on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from siglip_jax import sharding, trees
from siglip_jax.capacity.costs import Execution, Workload, passes
from siglip_jax.capacity.layout import choose_layout, without_remat
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.models.compute import Compute
from siglip_jax.tiling import default_tile_size
from siglip_jax.training.freezing import Freezing
from siglip_jax.training.objective import Batch, Objective
from siglip_jax.training.optimizer import learning_rate, make_optimizer, warmup_fraction
from siglip_jax.trees import Tree


class State(NamedTuple):
    trained: Tree
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The devices at hand, or those that `siglip plan` imagines."""

    make_mesh: Callable[..., Mesh]
    device_memory: int
    slices: int = 1
    # Imagined GPUs have the fused kernel, although it cannot be lowered here.
    assume_fused_attention: bool = False


@functools.lru_cache(maxsize=16)
def _steps_like(decisive: Hashable) -> dict[str, Any]:
    """Runs that differ only in seed, data and schedule, as a sweep's do, share one traced step."""
    return {}


class Trainer:
    """Knows every shape and sharding before any weight exists."""

    def __init__(self, config: TrainConfig, objective: Objective, steps: int, hardware: Hardware) -> None:
        self.config, self.objective, self.steps = config, objective, steps
        self.shapes = objective.shapes()
        self.freezing = Freezing.of(config.freeze, self.shapes, also=objective.always_frozen())
        trained, frozen = jax.eval_shape(self.freezing.split, self.shapes)
        if not trained:
            raise UserError("Every parameter is frozen, so there is nothing to train. Loosen the freeze section.")
        self.optimizer = make_optimizer(config.optimizer, self.shapes)
        self._warmup = warmup_fraction(config.optimizer, steps * config.batch_size)
        self.workload = Workload(
            **objective.costs(trained),
            parameters=trees.count(self.shapes),
            trained_parameters=trees.count(trained),
            batch_size=config.batch_size,
            input_bytes=sum(leaf.size * leaf.dtype.itemsize for leaf in objective.example().values()),
            optimizer=config.optimizer.name,
        )
        self.execution = self._choose_execution(hardware)
        self.passes = passes(self.workload, self.execution)
        self.mesh = hardware.make_mesh(fsdp=self.execution.fsdp)
        self.compute = dataclasses.replace(self._compute_on(self.mesh), remat=self.execution.remat)
        state = State(trained, jax.eval_shape(self.optimizer.init, trained))
        self.state_shapes, self.frozen_shapes = (sharding.abstract_state(tree, self.mesh) for tree in (state, frozen))
        self._state_shardings = sharding.state_shardings(state, self.mesh)
        shardings = self._state_shardings, sharding.replicated(self.mesh)
        step = jax.jit(self._step, donate_argnums=0, out_shardings=shardings)
        unscheduled = dataclasses.replace(config.optimizer, learning_rate=0, warmup=0)
        decisive = objective, self.freezing, unscheduled, config.loss, config.batch_size, self.execution, self.compute
        self.step = _steps_like(decisive).setdefault("step", step)

    def _compute_on(self, mesh: Mesh) -> Compute:
        return Compute.on(mesh, dtype=self.config.compute.dtype, fused_attention=self.config.compute.fused_attention)

    def _choose_execution(self, hardware: Hardware) -> Execution:
        mesh, config = hardware.make_mesh(fsdp=1), self.config
        compute = self._compute_on(mesh)
        assumed = hardware.assume_fused_attention and config.compute.fused_attention and compute.dtype == "bfloat16"
        execution = Execution(
            devices=mesh.size,
            fsdp=1,
            microbatch_size=1,
            dtype_bytes=jnp.dtype(compute.dtype).itemsize,
            remat="dots" if config.compute.remat == "auto" else config.compute.remat,
            fused_attention=compute.fused_attention or assumed,
            tile_size=config.loss.tile_size or default_tile_size(sharding.platform_of(mesh)),
        )
        execution = choose_layout(
            config, self.workload, execution, device_memory=hardware.device_memory, slices=hardware.slices
        )
        # Keeping all activations unrolls the layers. What that costs a TPU's compiler has not been measured.
        if config.compute.remat == "auto" and sharding.platform_of(mesh) != "tpu":
            return without_remat(config, self.workload, execution, hardware.device_memory) or execution
        return execution

    def abstract_arguments(self) -> tuple[Any, ...]:
        """What `step` takes, as shapes with shardings."""
        rows = sharding.row_sharding(self.mesh)
        batch = {
            name: jax.ShapeDtypeStruct((self.config.batch_size, *row.shape), row.dtype, sharding=rows)
            for name, row in self.objective.example().items()
        }
        return (
            self.state_shapes,
            self.frozen_shapes,
            batch,
            jax.ShapeDtypeStruct((self.mesh.size, 2), jnp.int32, sharding=rows),
            jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(self.mesh)),
        )

    def start(self, params: Tree, optimizer_state: Any = None) -> tuple[State, Tree]:
        """The state and the frozen parameters. It takes over the buffers of `params`."""
        split: Any = self.freezing.split
        if self.freezing.layers:
            shardings = self._state_shardings.trained, sharding.state_shardings(self.frozen_shapes, self.mesh)
            split = jax.jit(split, out_shardings=shardings)
        trained, frozen = split(params)
        if optimizer_state is None:
            optimizer_state = jax.jit(self.optimizer.init, out_shardings=self._state_shardings.optimizer)(trained)
        return State(trained, optimizer_state), frozen

    @functools.cached_property
    def join(self) -> Callable[[Tree, Tree], Tree]:
        if not self.freezing.layers:
            return self.freezing.join
        return jax.jit(self.freezing.join, out_shardings=sharding.state_shardings(self.shapes, self.mesh))

    def learning_rate(self, step: int) -> np.float32:
        """An argument of the step, so that runs of any length and rate share one compiled program."""
        return np.float32(
            learning_rate(step, steps=self.steps, peak=self.config.optimizer.learning_rate, warmup=self._warmup)
        )

    def loss_and_gradients(self, trained: Tree, frozen: Tree, batch: Batch) -> tuple[jax.Array, Tree]:
        return jax.value_and_grad(self.objective.loss)(trained, frozen, batch, self.compute, self.passes)

    def _step(
        self, state: State, frozen: Tree, batch: Batch, host_reports: jax.Array, rate: jax.Array
    ) -> tuple[State, Any]:
        """`host_reports` has a row for each device: (asked to stop, broken examples). All hosts get the sums."""
        loss, gradients = self.loss_and_gradients(state.trained, frozen, batch)
        gradients = jax.lax.with_sharding_constraint(gradients, self._state_shardings.trained)
        direction, optimizer_state = self.optimizer.update(gradients, state.optimizer, state.trained)
        trained = jax.tree.map(lambda param, change: param - rate * change, state.trained, direction)
        if self.config.loss.max_scale and "log_scale" in trained:
            trained["log_scale"] = jnp.minimum(trained["log_scale"], math.log(self.config.loss.max_scale))
        gradient_norm = optax.tree.norm(gradients)
        applied = jnp.isfinite(loss) & jnp.isfinite(gradient_norm) & jnp.isfinite(rate)
        metrics = {"loss": loss, "grad_norm": gradient_norm, "learning_rate": rate, "applied": applied}
        metrics |= dict(zip(("stop", "broken"), host_reports.sum(axis=0), strict=True))
        scalars = frozen | state.trained
        if "log_scale" in scalars:
            metrics |= {"scale": jnp.exp(scalars["log_scale"])} | (
                {"bias": scalars["bias"]} if "bias" in scalars else {}
            )
        return jax.tree.map(functools.partial(jnp.where, applied), State(trained, optimizer_state), state), metrics
