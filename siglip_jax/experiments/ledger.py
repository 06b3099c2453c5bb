"""A sweep's folder: where each run is, and what came of it."""

import collections
import contextlib
import functools
import logging
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from siglip_jax import cluster, files
from siglip_jax.capacity.chips import Topology
from siglip_jax.config.loading import decisive_code, is_within, result_fields
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data import checksums
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.location import parse_mixture
from siglip_jax.data.records import Source
from siglip_jax.data.sources import open_source
from siglip_jax.data.sources.shard_index import Scan, scanning
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import Diverged, TransportError, UserError
from siglip_jax.experiments import planning, provenance
from siglip_jax.experiments.grid import BATCH, LOSS, SEED, Point, show
from siglip_jax.storage.run_folder import FORMAT_VERSION, RunFolder
from siglip_jax.tasks.run import Outcome
from siglip_jax.training.step import Trainer

_DUPLICATE_SAMPLE = 8192
# A run's name leaves these values out. They must never change, even if a default does.
_DEFAULTS = result_fields(TrainConfig()) | {"loss.initial_bias": -10.0}
log = logging.getLogger(__name__)


def _open_all(index_folder: epath.Path, data: str | None, legacy: bool = False) -> list[Source]:
    parts = parse_mixture(data, legacy=legacy) if data else []
    with scanning(Scan.TOGETHER):  # All hosts ask in the same order.
        return [open_source(part, index_folder=index_folder, quiet=True) for part in parts]


def _topology_of(config: TrainConfig) -> Topology:
    return Topology.parse(config.sweep.topology or "h100-1")


class Ledger:
    def __init__(self, workdir: files.PathLike, *, is_shared: bool = False) -> None:
        """Other processes may be at work in a folder that `is_shared`."""
        self.folder, self._is_shared = files.absolute(workdir), is_shared
        # Where they leave examples for each other.
        self.streams = Path(self.folder, ".streams") if is_shared and not files.is_remote(self.folder) else None
        self.index_folder = index_folder = files.lasting_cache("index", self.folder)
        self._sources = functools.cache(functools.partial(_open_all, index_folder))
        self._training_set = functools.lru_cache(maxsize=1)(functools.partial(TrainingSet, index_folder=index_folder))
        runs = self.folder / "runs"
        self._existing = (
            {path.name.rpartition("-")[2]: RunFolder(path) for path in runs.iterdir()} if runs.exists() else {}
        )
        self.run_of = functools.cache(self._run_of)
        self._of_config = functools.cache(provenance.of_config)
        self._eval_basis = functools.cache(self._eval_basis_of)
        self._results: dict[Point, dict[str, Any]] = {}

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

    def _key(self, point: Point, legacy: bool = False) -> str:
        """Names a run by what decides its result, so that it is found again after the axes have changed."""
        fields = result_fields(point.config)
        decisive = {field: value for field, value in fields.items() if value != _DEFAULTS.get(field)}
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

    def _eval_basis_of(self, point: Point) -> tuple[str, checksums.Checksums]:
        config = point.config
        named = {"": config.data.eval, **config.eval.sets}
        key = files.digest({name: self._fingerprint(data) for name, data in named.items()}, config.eval.prompts)
        return key, checksums.joined(list(map(self._checksums, named.values())))

    def result(self, point: Point) -> dict[str, Any]:
        """Its result.json, unless that is of other evaluation data. It is read once, until `forget` is called."""
        if point not in self._results:
            run, (key, sums) = self.run_of(point), self._eval_basis(point)
            result = run.read("result.json") or {}
            if result.get("eval_key") != key or checksums.differ(result.get("eval_checksums", {}), sums):
                result = {"status": "started" if run.is_run else "pending"}
            self._results[point] = result
        return self._results[point]

    def forget(self) -> None:
        """The runs that other processes may have carried on."""
        if self._is_shared:
            self._results = {point: own for point, own in self._results.items() if own["status"] == "done"}

    def row(self, point: Point) -> dict[str, Any]:
        config, result = point.config, self.result(point)
        row: dict[str, Any] = {"run": self.run_of(point).path.name, "status": result["status"]}
        row |= {"loss": config.loss.name, "batch_size": config.batch_size, "seed": config.seed}
        row |= {
            axis: show(value) if isinstance(value, Mapping | tuple) else value
            for axis, value in point.values.items()
            if axis not in (LOSS, BATCH, SEED)
        }
        row |= {"steps": point.steps, "examples_seen": config.total_examples}
        row |= {"duplicates_masked": config.loss.mask_duplicates} | result.get("figures", {})
        return row | self._of_config(point)

    def cost(self, point: Point) -> dict[str, Any]:
        config = point.config
        flops, optimizer = (
            own * (config.total_examples or 0) for own in planning.flops_per_pair(self._trainer(config))
        )
        hours = (flops + optimizer) / (planning.DEFAULT_UTILISATION * _topology_of(config).chip.peak_flops * 3600)
        return {"flops": flops, "chip_hours": hours if config.sweep.topology else None}

    def record(self, point: Point, outcome: Outcome, stream: Mapping[str, np.ndarray] | None = None) -> None:
        """`stream` has the run's examples, if they are at hand."""
        config, run = point.config, self.run_of(point)
        if outcome.steps < point.steps:
            self._write(point, status="started", early={"step": outcome.steps, "scores": outcome.scores})
            return
        # The first row's time includes compiling.
        rates = [row["examples_per_second"] for row in run.rows()]
        figures = outcome.scores | {
            "final_loss": outcome.loss,
            "memory_bytes": outcome.memory_bytes,
            "examples_per_second": statistics.median(rates[1:] or rates or [0]),
            "duplicate_rate": self._duplicate_rate(config, run, stream),
        }
        self._write(point, status="done", figures=figures | provenance.of_run(config, run))

    def record_failure(self, point: Point, error: Exception) -> None:
        if isinstance(error, TransportError) or (jax.process_count() > 1 and not isinstance(error, Diverged)):
            raise error  # It is not the run's result; or the other hosts may not have met it, and would wait.
        log.error("%s: %s", point.label, error if isinstance(error, UserError | OSError) else repr(error))
        self._write(
            point, status="diverged" if isinstance(error, Diverged) else "failed", figures={"error": str(error)}
        )

    def _write(self, point: Point, **fields: Any) -> None:
        run, (key, sums) = self.run_of(point), self._eval_basis(point)
        early = {name: own for name, own in self.result(point).items() if name == "early"}
        if cluster.is_leader():
            run.path.mkdir(parents=True, exist_ok=True)
            header = {"format_version": FORMAT_VERSION, "eval_key": key, "eval_checksums": sums}
            run.write("result.json", header | early | fields)
        cluster.barrier("the result is written")
        self._results.pop(point)

    def _duplicate_rate(self, config: TrainConfig, run: RunFolder, stream: Mapping[str, np.ndarray] | None) -> float:
        """The share of rows that have the image or the caption of another row of their batch, in the first batches."""
        size = config.batch_size
        total = min(max(_DUPLICATE_SAMPLE // size, 1) * size, config.total_examples or size)
        stream = stream or self._first_keys(config, run, total)
        repeated = np.zeros(total, bool)
        for keys in (own[:total].view(np.uint64)[:, 0] for name, own in stream.items() if name.endswith("_keys")):
            in_batch = np.unique(keys, return_inverse=True)[1] * total + np.arange(total) // size
            _, kinds, counts = np.unique(in_batch, return_inverse=True, return_counts=True)
            repeated |= counts[kinds] > 1
        return float(repeated.mean())

    def _first_keys(self, config: TrainConfig, run: RunFolder, total: int) -> dict[str, np.ndarray]:
        tokenizer = run.read_tokenizer(run.read_description())
        data = self._training_set(config.data, legacy=run.has_legacy_data)
        maker = ExampleMaker(data, config.seed, None, tokenizer, tokenizer.vocab_size if tokenizer else 0)
        pieces = collections.defaultdict(list)
        for start in range(0, total, 1024):
            for name, array in maker(range(start, min(start + 1024, total))).arrays.items():
                if name.endswith("_keys"):
                    pieces[name].append(array)
        return {name: np.concatenate(own) for name, own in pieces.items()}
