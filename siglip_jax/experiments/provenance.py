"""The columns of results.csv that say what was run, so that a report needs no other file."""

import importlib.metadata
import re
import tomllib
from pathlib import Path

import jax

from siglip_jax import trees
from siglip_jax.config.schema import TrainConfig
from siglip_jax.experiments.grid import Point
from siglip_jax.storage.run_folder import RunFolder


def _without_folders(data: str | None) -> str:
    """A table gets published, and a machine's paths mean nothing elsewhere."""
    return re.sub(r"[^\s,+]*/(?=[^/\s,+])", "", data or "")


def _version() -> str:
    try:
        return importlib.metadata.version("siglip-jax")
    except importlib.metadata.PackageNotFoundError:  # A checkout that was never installed.
        project = Path(__file__).parents[2] / "pyproject.toml"
        return tomllib.loads(project.read_text())["project"]["version"] if project.is_file() else "of unknown version"


def of_config(point: Point) -> dict[str, str | None]:
    config, own = point.config, point.config.optimizer
    warmup = f"{own.warmup:.0%}" if own.warmup < 1 else f"{own.warmup:,.0f} examples"
    optimizer = f"{'your own' if own.transform else own.name} (beta1 {own.beta1:g}, beta2 {own.beta2:g}), "
    optimizer += f"weight decay {own.weight_decay:g}, {own.schedule} schedule, {warmup} warm-up"
    return {
        "train_data": _without_folders(config.data.train),
        "test_data": _without_folders(config.data.eval) or "a part of the training data that was held out",
        "optimiser": optimizer + ("" if "optimizer.learning_rate" in point.values else f", rate {own.learning_rate:g}"),
        "validation": config.sweep.validation,
        "paper_table": config.sweep.paper_table,
    }


def of_run(config: TrainConfig, run: RunFolder) -> dict[str, str]:
    """As it ends, on the machine that trained it."""
    description = run.read_description()
    towers = [
        f"{name} tower {tower.width} wide and {tower.depth} deep on {tower.tokens} tokens"
        for name, tower in description.architecture.towers.items()
    ]
    parameters = trees.count(description.module().shapes())
    start = f"from {_without_folders(config.init_from)}" if config.init_from else "from scratch"
    return {
        "network": f"{', '.join(towers)}, {parameters / 1e6:.2f}M parameters, {start}",
        "device": f"{jax.devices()[0].device_kind}, compute.dtype={config.compute.dtype}",
        "version": f"siglip-jax {_version()}, jax {jax.__version__}",
    }
