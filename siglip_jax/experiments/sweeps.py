"""`siglip sweep`: runs what is left of a grid, and writes its report."""

import contextlib
import dataclasses
import functools
import logging
import re
import statistics
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from siglip_jax import cluster, files, outputs
from siglip_jax.capacity.chips import Topology
from siglip_jax.config.loading import ConfigLike, decisive_code, field_value, is_within, result_fields, with_code
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data import checksums
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.location import parse_mixture
from siglip_jax.data.records import Source
from siglip_jax.data.sources import open_source
from siglip_jax.data.sources.shard_index import Scan, scanning
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import Diverged, TransportError, UserError
from siglip_jax.experiments import planning
from siglip_jax.experiments.grid import BATCH, LOSS, SEED, Point, check_budgets, expand, show
from siglip_jax.storage.run_folder import FORMAT_VERSION, RunFolder
from siglip_jax.tasks.contrastive import Contrastive
from siglip_jax.tasks.entry import train
from siglip_jax.tasks.registry import task_class
from siglip_jax.training.step import Trainer

_DUPLICATE_SAMPLE = 8192
_UNSEALED_REPORT = re.compile(rb"# Sweep report\n\n\d+ of \d+ runs have finished\.")
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SweepResult:
    runs: list[dict[str, Any]]
    report: str | None


def _open_all(index_folder: epath.Path, data: str | None, legacy: bool = False) -> list[Source]:
    parts = parse_mixture(data, legacy=legacy) if data else []
    with scanning(Scan.TOGETHER):  # All hosts ask in the same order.
        return [open_source(part, index_folder=index_folder, quiet=True) for part in parts]


def _topology_of(config: TrainConfig) -> Topology:
    return Topology.parse(config.sweep.topology or "h100-1")


class _Sweep:
    def __init__(self, points: list[Point], workdir: files.PathLike) -> None:
        self.points, self.folder = points, files.absolute(workdir)
        index_folder = files.lasting_cache("index", self.folder)
        self._sources = functools.cache(functools.partial(_open_all, index_folder))
        self._training_set = functools.lru_cache(maxsize=1)(functools.partial(TrainingSet, index_folder=index_folder))
        runs = self.folder / "runs"
        self._existing = (
            {path.name.rpartition("-")[2]: RunFolder(path) for path in runs.iterdir()} if runs.exists() else {}
        )
        self.runs = list(map(self._run_of, points))

    def _fingerprint(self, data: str | None, legacy: bool = False) -> list[str]:
        return [source.fingerprint for source in self._sources(data, legacy)]

    def _checksums(self, data: str | None) -> checksums.Checksums:
        return checksums.joined([source.checksums for source in self._sources(data, False)])

    def _run_of(self, point: Point) -> RunFolder:
        key = self._key(point)
        if key not in self._existing and self._has_legacy_runs:
            with contextlib.suppress(UserError):
                if (run := self._existing.get(self._key(point, legacy=True))) and run.has_legacy_data:
                    return run
        # Files that were edited in place keep their fingerprint.
        own = self._checksums(point.config.data.train)
        if key in self._existing and self._existing[key].has_other_data(None, own):
            key = files.digest(key, own)[:10]
        name = f"{re.sub(r'[^A-Za-z0-9_.,=+-]', '_', point.label)[:150]}-{key}"
        return self._existing.get(key) or RunFolder(self.folder / "runs" / name)

    @functools.cached_property
    def _has_legacy_runs(self) -> bool:
        return any(run.has_legacy_data for run in self._existing.values())

    def check_outputs(self) -> None:
        outputs.check_replaceable(self.folder / "results.csv", is_ours=outputs.is_sweep_table)
        # A report from before reports were sealed is known by its first words, and its figures by that.
        report = self.folder / "report.md"
        content = report.read_bytes() if report.is_file() else b""
        if not (_UNSEALED_REPORT.match(content) and b"<!-- siglip-jax" not in content):
            for name in ("report.md", *outputs.SWEEP_FIGURES):
                outputs.check_replaceable(self.folder / name)

    def _key(self, point: Point, legacy: bool = False) -> str:
        """Names a run by what decides its result, so that it is found again after the axes have changed."""
        fields, defaults = result_fields(point.config), result_fields(TrainConfig())
        decisive = {field: value for field, value in fields.items() if value != defaults.get(field)}
        if decisive_code(point.config):
            decisive |= self._signature(point.config)
        others = {
            axis: show(value)
            for axis, value in point.values.items()
            if not any(is_within(field, [axis]) for field in fields)
        }
        return files.digest(decisive, others, self._fingerprint(point.config.data.train, legacy))[:10]

    def _signature(self, config: TrainConfig) -> dict[str, Any]:
        signature = self._trainer(config).signature
        return {name: f"{value:.2g}" if isinstance(value, float) else value for name, value in signature.items()}

    def _trainer(self, config: TrainConfig) -> Trainer:
        embedding_dim = next((source.embedding_dim for source in self._sources(config.data.train, False)), None)
        hardware = planning.imagined(_topology_of(config))
        return planning.trainer_without_data(config, hardware, embedding_dim)

    def _eval_key(self, config: TrainConfig) -> str:
        named = {"": config.data.eval, **config.eval.sets}
        return files.digest({name: self._fingerprint(data) for name, data in named.items()}, config.eval.prompts)

    def _eval_checksums(self, config: TrainConfig) -> checksums.Checksums:
        return checksums.joined([self._checksums(data) for data in (config.data.eval, *config.eval.sets.values())])

    def row(self, index: int) -> dict[str, Any]:
        point, run = self.points[index], self.runs[index]
        config, result = point.config, run.read("result.json") or {}
        if result.get("eval_key") != self._eval_key(config) or checksums.differ(
            result.get("eval_checksums", {}), self._eval_checksums(config)
        ):
            result = {"status": "started" if run.is_run else "pending"}
        row = {"index": index, "run": run.path.name, "status": result["status"]}
        row |= {"loss": config.loss.name, "batch_size": config.batch_size, "seed": config.seed}
        row |= {
            axis: show(value) if isinstance(value, Mapping | tuple) else value
            for axis, value in point.values.items()
            if axis not in (LOSS, BATCH, SEED)
        }
        row |= {
            "steps": field_value(config, "total_examples") // config.batch_size,
            "examples_seen": config.total_examples,
        }
        return row | {"duplicates_masked": config.loss.mask_duplicates} | result.get("figures", {})

    def cost(self, index: int) -> dict[str, Any]:
        config = self.points[index].config
        workload = self._trainer(config).workload
        flops = float(workload.flops_per_example * (config.total_examples or 0))
        hours = flops / (planning.DEFAULT_UTILISATION * _topology_of(config).chip.peak_flops * 3600)
        return {"flops": flops, "chip_hours": hours if config.sweep.topology else None}

    def execute(self, index: int) -> None:
        config, run = self.points[index].config, self.runs[index]
        try:
            outcome = train(config, run.path)
            # The first row's time includes compiling.
            rates = [row["examples_per_second"] for row in run.rows()]
            figures: dict[str, Any] = dict(outcome.scores) | {
                "final_loss": outcome.loss,
                "memory_bytes": outcome.memory_bytes,
            }
            figures["examples_per_second"] = statistics.median(rates[1:] or rates or [0])
            status, figures["duplicate_rate"] = "done", self._duplicate_rate(config, run)
        except Exception as error:
            if isinstance(error, TransportError) or (jax.process_count() > 1 and not isinstance(error, Diverged)):
                raise  # It is not the run's result; or the other hosts may not have met it, and would wait.
            log.error("%s", error if isinstance(error, UserError | OSError) else repr(error))
            status, figures = "diverged" if isinstance(error, Diverged) else "failed", {"error": str(error)}
        if cluster.is_leader():
            run.path.mkdir(parents=True, exist_ok=True)
            run.write(
                "result.json",
                {
                    "format_version": FORMAT_VERSION,
                    "status": status,
                    "eval_key": self._eval_key(config),
                    "eval_checksums": self._eval_checksums(config),
                    "figures": figures,
                },
            )
        cluster.barrier("the result is written")

    def _duplicate_rate(self, config: TrainConfig, run: RunFolder) -> float:
        """The share of rows that have the image or the caption of another row of their batch, in the first batches."""
        tokenizer = run.read_tokenizer(run.read_description())
        maker = ExampleMaker(
            self._training_set(config.data, legacy=run.has_legacy_data),
            config.seed,
            None,
            tokenizer,
            tokenizer.vocab_size if tokenizer else 0,
        )
        size = config.batch_size
        total = min(max(_DUPLICATE_SAMPLE // size, 1) * size, config.total_examples or size)
        pieces = (maker(range(start, min(start + 1024, total))).arrays for start in range(0, total, 1024))
        keys = np.concatenate(
            [
                np.hstack([arrays[name].view(np.uint64) for name in arrays if name.endswith("_keys")])
                for arrays in pieces
            ]
        )
        repeated = np.zeros(total, bool)
        for column in keys.T:
            in_batch = np.column_stack([column, np.arange(total, dtype=np.uint64) // size])
            _, kinds, counts = np.unique(in_batch, axis=0, return_inverse=True, return_counts=True)
            repeated |= counts[kinds] > 1
        return float(repeated.mean())


def sweep(
    config: ConfigLike,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    shard: str = "0/1",
    dry_run: bool = False,
    report_only: bool = False,
) -> SweepResult:
    """Runs the unfinished runs whose index is I mod N, for `shard` "I/N", and reports on all that have finished."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard takes I/N, with I from 0 to N - 1, not {shard}.")
    points = expand(config, overrides)
    first = points[0].config
    if not points[0].values:
        raise UserError("This config has no axes. Add one, such as --config.sweep.axes.batch_size=64,256.")
    if not all(issubclass(task_class(with_code(point.config)), Contrastive) for point in points):
        raise UserError("A sweep compares dual encoders. Train each run of this task with `siglip train`.")
    if first.data.rows:
        raise UserError("A sweep knows its runs by their data's files, so it takes data.train and not data.rows.")
    check_budgets(points)
    if not dry_run:
        _check_data(first)
    grid = _Sweep(points, workdir)
    own = range(int(match[1]), len(points), int(match[2]))
    if dry_run:
        return SweepResult([grid.row(index) | grid.cost(index) for index in own], None)
    grid.check_outputs()
    for index in () if report_only else own:
        if grid.row(index)["status"] not in ("done", "diverged"):
            log.info("Run %d of %d: %s", index + 1, len(points), points[index].label)
            grid.execute(index)
    rows = [grid.row(index) for index in range(len(points))]
    if cluster.is_leader():
        from siglip_jax.experiments.report import write_report  # Matplotlib is slow to import.

        write_report(grid.folder, rows, list(points[0].values), first.sweep)
    return SweepResult(rows, str(grid.folder / "report.md"))


def _check_data(config: TrainConfig) -> None:
    if not config.data.train:
        raise UserError("This sweep has no training data. Name it with --config.data.train=DATA.")
    validation = config.sweep.validation
    if not config.data.eval and (validation or not (config.data.holdout or config.eval.sets)):
        raise UserError("This sweep has no test data. Name it with --config.data.eval=DATA.")
    if validation and not (config.data.holdout if validation == "holdout" else config.eval.sets.get(validation)):
        raise UserError(
            f"sweep.validation={validation} must be a name in eval.sets, or holdout with data.holdout above 0."
        )
    if validation and config.eval.sets.get(validation) == config.data.eval:
        raise UserError("sweep.validation names the test data. Learning rates are never chosen on that.")
