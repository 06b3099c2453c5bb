"""Chooses the mesh and the microbatch that fit. Training and `siglip plan` both call this."""

import dataclasses
import math

from siglip_jax.capacity.costs import RESIDENT_BATCHES, Execution, Workload, memory
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.sharding import divisors

# The estimate is not exact.
_HEADROOM = 0.85
# Sharding the weights costs traffic at every layer, so it is done only as far as they crowd out the activations.
_STATE_SHARE = 0.25
# Feeding microbatches from the host reads every example twice, so it waits until batches would take this much.
_INPUT_SHARE = 1 / 3


def check_layout(config: TrainConfig, devices: int) -> None:
    batch, microbatch, mesh = config.batch_size, config.microbatch_size, config.mesh
    if (
        devices % (mesh.data or 1)
        or devices % (mesh.fsdp or 1)
        or (mesh.data and mesh.fsdp and mesh.data * mesh.fsdp != devices)
    ):
        raise UserError(
            f"A mesh of mesh.data={mesh.data} x mesh.fsdp={mesh.fsdp} cannot be made of {devices} device(s). "
            f"Leave both unset, or set mesh.fsdp alone to one of {divisors(devices)}."
        )
    if batch % devices:
        nearest = " or ".join(
            str(size) for size in (batch - batch % devices, batch - batch % devices + devices) if size
        )
        raise UserError(f"batch_size={batch} cannot be split evenly over {devices} devices. Set it to {nearest}.")
    rows = batch // devices
    if microbatch and microbatch < rows and rows % microbatch:
        nearest = " or ".join(map(str, sorted(sorted(divisors(rows), key=lambda size: abs(size - microbatch))[:2])))
        raise UserError(
            f"microbatch_size={microbatch} does not divide the {rows} examples that each of {devices} device(s) gets "
            f"of batch_size={batch}. Set it to {nearest}, or leave it unset."
        )


def fits(workload: Workload, execution: Execution, device_memory: int, activation_bytes: float = math.inf) -> bool:
    needed = memory(workload, execution)
    of_the_rows = needed.activations - memory(workload, dataclasses.replace(execution, microbatch_size=0)).activations
    return needed.total <= _HEADROOM * device_memory and of_the_rows <= activation_bytes


def largest_microbatch(
    workload: Workload, execution: Execution, device_memory: int, activation_bytes: float = math.inf
) -> int | None:
    sizes = reversed(divisors(workload.batch_size // execution.devices))
    layouts = (dataclasses.replace(execution, microbatch_size=size) for size in sizes)
    return next((own.microbatch_size for own in layouts if fits(workload, own, device_memory, activation_bytes)), None)


def choose_layout(
    config: TrainConfig,
    workload: Workload,
    execution: Execution,
    *,
    device_memory: int,
    activation_bytes: float = math.inf,
    slices: int = 1,
) -> Execution:
    """`execution` with the config's mesh and microbatch, and with ones that fit where the config leaves them unset."""
    devices = execution.devices
    check_layout(config, devices)

    def leaves_room(fsdp: int) -> bool:
        needed = memory(workload, dataclasses.replace(execution, fsdp=fsdp, microbatch_size=1))
        return needed.weights + needed.optimizer <= _STATE_SHARE * device_memory

    ways = divisors(devices // slices)
    # Past 64 ways, the layers' widths no longer divide.
    chosen = next(filter(leaves_room, ways), max(way for way in ways if way <= 64))
    execution = dataclasses.replace(
        execution, fsdp=config.mesh.fsdp or (devices // config.mesh.data if config.mesh.data else chosen)
    )
    if execution.fsdp not in ways:
        raise UserError(f"mesh.fsdp={execution.fsdp} must divide the {devices // slices} chips of one slice: {ways}.")
    rows, feed = workload.batch_size // devices, config.compute.feed
    is_large = RESIDENT_BATCHES * rows * (workload.input_bytes - workload.light_bytes) > _INPUT_SHARE * device_memory
    execution = dataclasses.replace(execution, host_fed=is_large if feed == "auto" else feed == "microbatch")
    microbatch = config.microbatch_size or largest_microbatch(workload, execution, device_memory, activation_bytes)
    microbatch = min(microbatch or 1, rows)
    return dataclasses.replace(execution, microbatch_size=microbatch, host_fed=execution.host_fed and microbatch < rows)


def without_remat(
    config: TrainConfig,
    workload: Workload,
    execution: Execution,
    device_memory: int,
    activation_bytes: float = math.inf,
) -> Execution | None:
    """The layout that keeps all activations, which is the fastest unless it costs a second pass."""
    plain = dataclasses.replace(execution, remat="none")
    if fits(workload, plain, device_memory, activation_bytes):
        return plain
    if config.microbatch_size or execution.microbatch_size == workload.batch_size // execution.devices:
        return None
    size = largest_microbatch(workload, plain, device_memory, activation_bytes) or 0
    return dataclasses.replace(plain, microbatch_size=size) if 4 * size >= execution.microbatch_size else None
