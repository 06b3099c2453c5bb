"""`siglip plan`: whether and how a run fits on hardware that is not here."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from siglip_jax import sharding
from siglip_jax.capacity import costs, layout
from siglip_jax.capacity.chips import Topology
from siglip_jax.config.length import count_steps
from siglip_jax.config.loading import ConfigLike, with_code
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.experiments.grid import SEED, Point, expand
from siglip_jax.tasks.registry import hooks_of, task_without_data
from siglip_jax.training.sizing import Hardware
from siglip_jax.training.step import Trainer

DEFAULT_UTILISATION = 0.4


def imagined(topology: Topology) -> Hardware:
    chip = topology.chip
    device = jax.sharding.AbstractDevice(
        chip.device_kinds[0], chip.cores // chip.devices if chip.platform == "tpu" else None, chip.platform
    )
    return Hardware(
        lambda fsdp: sharding.abstract_mesh(data=topology.devices // fsdp, fsdp=fsdp, device=device),
        chip.usable_memory,
        topology.slices,
        assume_fused_attention=chip.platform != "tpu",
    )


def trainer_without_data(config: TrainConfig, hardware: Hardware, embedding_dim: int | None = None) -> Trainer:
    steps = count_steps(config, None) if config.total_examples else 2**40  # A length in epochs depends on the data.
    config = with_code(config)
    return Trainer(config, task_without_data(config, embedding_dim), hooks_of(config), steps, hardware)


def lower(trainer: Trainer) -> list[jax.stages.Lowered]:
    """The real training step, as programs for the trainer's platform and mesh."""
    platforms = (sharding.platform_of(trainer.mesh),)
    return [program.trace(*arguments).lower(lowering_platforms=platforms) for program, arguments in trainer.programs()]


def plan(
    config: ConfigLike,
    topology: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    utilisation: float = DEFAULT_UTILISATION,
    price: float | None = None,
) -> dict[str, Any]:
    """The plan of a run, or of each cell of a sweep. It reads no data and allocates no weights.

    `price` is that of one chip for one hour.
    """
    points = expand(config, overrides)
    topology = topology or points[0].config.sweep.topology
    if not topology:
        raise UserError("Name the hardware, such as --topology v5e-256.")
    if not 0 < utilisation <= 1:
        raise UserError(f"The utilisation is a share of the peak, above 0 and at most 1, not {utilisation}.")
    if price is not None and not 0 <= price < math.inf:
        raise UserError(f"The price is a number from 0 up, not {price}.")
    hardware = Topology.parse(topology)

    def bill(hours: float | None) -> dict[str, Any]:
        chip_hours = hours and hours * hardware.chips
        return {"chip_hours": chip_hours, "cost": None if price is None else chip_hours and chip_hours * price}

    def planned(config: TrainConfig) -> dict[str, Any]:
        own = _plan_run(config, hardware, utilisation)
        return own | bill(own.get("hours"))

    common = {"topology": topology, "chips": hardware.chips, "hosts": hardware.hosts}
    if not points[0].values:
        return common | planned(points[0].config)
    unseeded = (
        Point({axis: value for axis, value in point.values.items() if axis != SEED}, point.config) for point in points
    )
    cells = [
        {"cell": label} | planned(config) for label, config in {point.label: point.config for point in unseeded}.items()
    ]
    hours: list[Any] = [cell.get("hours") for cell in cells]
    advice = next((f"{cell['cell']}: {cell['advice']}" for cell in cells if not cell["fits"]), None)
    return common | {
        "fits": not advice,
        "parameters": max(cell["parameters"] for cell in cells),
        "advice": advice,
        # Each cell is run once for each seed.
        **bill(None if None in hours else sum(hours) * len(points) / len(cells)),
        "cells": cells,
    }


def _plan_run(config: TrainConfig, topology: Topology, utilisation: float) -> dict[str, Any]:
    try:
        layout.check_layout(config, topology.devices)
    except UserError as error:
        one_chip = dataclasses.replace(config, microbatch_size=None, mesh=type(config.mesh)())
        parameters = trainer_without_data(one_chip, imagined(Topology.parse("h100-1"))).workload.parameters
        return {"fits": False, "parameters": parameters, "advice": str(error)}
    trainer = trainer_without_data(config, imagined(topology))
    workload, execution, available = trainer.workload, trainer.execution, topology.chip.usable_memory
    lower(trainer)
    memory, fits = costs.memory(workload, execution), layout.fits(workload, execution, available)

    def per_chip(per_device: dict[str, int]) -> dict[str, int]:
        return {name: size * topology.chip.devices for name, size in per_device.items()}

    return {
        "fits": fits,
        "advice": None if fits else _advice(workload, execution, topology),
        "parameters": workload.parameters,
        "trained_parameters": workload.trained_parameters,
        "batch_size": config.batch_size,
        "mesh_data": topology.devices // execution.fsdp,
        "mesh_fsdp": execution.fsdp,
        "microbatch_size": execution.microbatch_size,
        "remat": execution.remat,
        "feed": "microbatch" if execution.host_fed else "batch",
        "largest_microbatch": layout.largest_microbatch(workload, execution, available),
        **_speed(trainer, topology, utilisation),
        "memory_bytes_per_chip": per_chip(memory._asdict() | {"total": memory.total, "available": available}),
        "bytes_sent_per_chip_per_step": per_chip(costs.bytes_sent(workload, execution)),
    }


def flops_per_pair(trainer: Trainer) -> tuple[float, float]:
    """The model's, as a mean over the run, and the optimiser's, which every replica runs."""
    flops, steps = zip(*((float(own.workload.flops_per_example), own.steps) for own in trainer.phases), strict=True)
    optimizer = trainer.workload.optimizer_flops * trainer.mesh.shape["data"] / trainer.config.batch_size
    return float(np.average(flops, weights=steps)), optimizer


def _speed(trainer: Trainer, topology: Topology, utilisation: float) -> dict[str, Any]:
    workload, config = trainer.workload, trainer.config
    if not workload.flops_per_example:  # A task without a cost model.
        return {"flops_per_pair": None, "hours": None}
    mean, optimizer = flops_per_pair(trainer)
    pairs_per_second = float(utilisation * topology.chip.peak_flops * topology.chips / (mean + optimizer))
    return {
        "forward_flops_per_pair": int(workload.forward_flops),
        "flops_per_pair": round(mean),
        "optimizer_flops_per_pair": int(optimizer),
        "repeated_flops_per_pair": int(costs.repeated_flops(workload, trainer.execution)),
        "utilisation": utilisation,
        "pairs_per_second": pairs_per_second,
        "pairs_per_second_per_host": pairs_per_second / topology.hosts,
        "hours": trainer.steps * config.batch_size / pairs_per_second / 3600 if config.total_examples else None,
    }


def _advice(workload: costs.Workload, execution: costs.Execution, topology: Topology) -> str:
    """The smallest change that makes the run fit."""
    available = topology.chip.usable_memory
    needed = costs.memory(workload, execution).total
    problem = (
        f"It does not fit: a device needs {needed / 2**30:.1f} GiB and some headroom, and has {available / 2**30:.1f}."
    )
    widest = max(ways for ways in sharding.divisors(topology.devices // topology.slices) if ways <= 64)
    fed: dict[str, Any] = {"host_fed": True}
    for changes in ({}, fed, fed | {"fsdp": widest}, fed | {"fsdp": widest, "remat": "full"}):
        changed = dataclasses.replace(execution, **changes)
        if size := layout.largest_microbatch(workload, changed, available):
            settings = {
                "mesh.fsdp": changed.fsdp != execution.fsdp and changed.fsdp,
                "compute.remat": changes.get("remat"),
                "compute.feed": changed.host_fed != execution.host_fed and "microbatch",
                "microbatch_size": size,
            }
            return f"{problem} Set {' '.join(f'--config.{name}={value}' for name, value in settings.items() if value)}."
    return f"{problem} No microbatch_size or mesh is enough. Use more chips, or a smaller batch_size or model."
