"""How a step is laid out on the hardware, and what is asked of the compiler for a task without a cost model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from siglip_jax import sharding
from siglip_jax.capacity.costs import Execution, Measured, Workload
from siglip_jax.capacity.layout import choose_layout, without_remat
from siglip_jax.config.schema import TrainConfig
from siglip_jax.models.compute import Compute, Remat
from siglip_jax.tiling import default_tile_size
from siglip_jax.training.hooks import Context
from siglip_jax.training.loss import Loss, count_rows

# The rows with which the compiler is asked.
MEASURED_ROWS = 32
# A CPU is at full speed with this much, and its memory is wanted for other things. A small model may take twice as
# much, which spares it a second pass.
_ACTIVATION_BYTES_ON_A_CPU = 3 * 2**28
LARGE_MODEL_PARAMETERS = 50e6


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The devices at hand, or those that `siglip plan` imagines."""

    make_mesh: Callable[..., Mesh]
    device_memory: int
    slices: int = 1
    # Imagined GPUs have the fused kernel, although it cannot be lowered here.
    assume_fused_attention: bool = False


def compute_on(config: TrainConfig, mesh: Mesh, remat: Remat = "none") -> Compute:
    compute = Compute.on(mesh, dtype=config.compute.dtype, fused_attention=config.compute.fused_attention)
    residual: str = config.compute.residual_dtype
    if residual == "auto":
        residual = compute.dtype if sharding.platform_of(mesh) == "gpu" else "float32"
    return dataclasses.replace(
        compute, residual_dtype=residual, remat=remat, unroll=remat == "none", adapters=bool(config.lora.rank)
    )


def choose_execution(config: TrainConfig, workload: Workload, hardware: Hardware) -> Execution:
    mesh = hardware.make_mesh(fsdp=1)
    compute = compute_on(config, mesh)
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
    limits: Any = {"device_memory": hardware.device_memory}
    if sharding.platform_of(mesh) == "cpu" and not config.microbatch_size:
        limits["activation_bytes"] = _ACTIVATION_BYTES_ON_A_CPU * (1 + (workload.parameters < LARGE_MODEL_PARAMETERS))
    execution = choose_layout(config, workload, execution, **limits, slices=hardware.slices)
    # Keeping all activations unrolls the layers, which may take a TPU's compiler long.
    if config.compute.remat == "auto" and sharding.platform_of(mesh) != "tpu":
        return without_remat(config, workload, execution, **limits) or execution
    return execution


def measured_costs(
    loss: Loss, context_of: Callable[..., Context], trained: Any, rest: Any, batch: Any
) -> dict[str, Any]:
    """What `Objective.costs` would give. `context_of(trained, rest, batch, remat)` is traced with these shapes."""

    @functools.cache
    def bytes_per_example(remat: Remat) -> float:
        gradient = jax.jit(jax.grad(lambda *arrays: loss.in_one_pass(context_of(*arrays, remat))[0]))
        sizes: Any = gradient.lower(trained, rest, batch).compile().memory_analysis()
        return sizes.temp_size_in_bytes / count_rows(batch)

    out = jax.eval_shape(
        lambda *arrays: loss.outputs(context_of(*arrays, "none"), loss.embeddings), trained, rest, batch
    )
    embed_dim = sum(out[name].size for name in loss.embeddings) // (2 * count_rows(batch))
    return {"stacks": (Measured(bytes_per_example=bytes_per_example),), "embed_dim": embed_dim}
