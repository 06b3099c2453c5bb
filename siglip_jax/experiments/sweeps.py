"""`siglip sweep`: runs what is left of a grid, and writes its report."""

import dataclasses
import logging
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from siglip_jax import cluster, files, outputs
from siglip_jax.config.loading import ConfigLike, with_code
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.experiments import table
from siglip_jax.experiments.grid import RATE, Point, check_budgets, expand
from siglip_jax.experiments.ledger import Ledger
from siglip_jax.experiments.search import Agenda, Cell, cells_of
from siglip_jax.experiments.together import train_together
from siglip_jax.inference.share import Share
from siglip_jax.tasks.contrastive import Contrastive
from siglip_jax.tasks.entry import train
from siglip_jax.tasks.registry import task_class
from siglip_jax.tasks.run import run_to_end

_SECONDS_BETWEEN_TABLES = 2
_UNFINISHED = ("pending", "started")
_FIGURES = [
    f"{name}.{kind}" for name in ("results", "all_metrics", "examples_needed", "paper") for kind in ("png", "pdf")
]
_UNSEALED_REPORT = re.compile(rb"# Sweep report\n\n\d+ of \d+ runs have finished\.")
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SweepResult:
    runs: list[dict[str, Any]]
    report: str | None


def sweep(
    config: ConfigLike,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    shard: str = "0/1",
    dry_run: bool = False,
    report_only: bool = False,
) -> SweepResult:
    """Runs the unfinished runs whose index is I mod N, for `shard` "I/N", and reports on all that have finished.

    A sweep that searches for learning rates is shared out by batch size, or by cell if it has fewer than N of those.
    With `report_only`, `config` may be a results.csv, from which the report is drawn without any run.
    """
    if isinstance(config, str | os.PathLike) and files.suffix(os.fspath(config)) == "csv":
        if overrides or dry_run or not report_only:
            raise UserError(f"{config} holds results and no config. Give it --report-only, and no other option.")
        return _redraw(files.absolute(config), files.absolute(workdir))
    share, points = Share.parse(shard), expand(config, overrides)
    first = points[0].config
    if not points[0].values:
        raise UserError("This config has no axes. Add one, such as --config.sweep.axes.batch_size=64,256.")
    if not all(issubclass(task_class(with_code(point.config)), Contrastive) for point in points):
        raise UserError("A sweep compares dual encoders. Train each run of this task with `siglip train`.")
    if first.data.rows:
        raise UserError("A sweep knows its runs by their data's files, so it takes data.train and not data.rows.")
    check_budgets(points)
    _check_search(points[0])
    if not dry_run:
        _check_data(first)
    ledger, cells = Ledger(workdir, is_shared=share.count > 1), cells_of(points)
    own = _share(cells, share.number, share.count)
    if dry_run:
        wanted = {point for cell in own for point in cell.plan(ledger.result).points}
        return SweepResult([row | ledger.cost(p) for p, row in _rows(ledger, cells).items() if p in wanted], None)
    _check_outputs(ledger.folder)
    if not report_only:
        _train(ledger, cells, own)
    from siglip_jax.experiments.report import write_report  # Matplotlib is slow to import.

    ledger.forget()
    rows = list(_rows(ledger, cells).values())
    if cluster.is_leader():
        write_report(ledger.folder, rows)
        if ledger.streams and not any(row["status"] in _UNFINISHED for row in rows):
            shutil.rmtree(ledger.streams, ignore_errors=True)
    return SweepResult(rows, str(ledger.folder / "report.md"))


def _redraw(pattern: epath.Path, folder: epath.Path) -> SweepResult:
    rows = table.read(pattern)
    _check_outputs(folder)
    from siglip_jax.experiments.report import write_report

    write_report(folder, rows, with_table=pattern != folder / "results.csv")
    return SweepResult(rows, str(folder / "report.md"))


def _check_outputs(folder: epath.Path) -> None:
    outputs.check_replaceable(folder / "results.csv", is_ours=outputs.is_sweep_table)
    # A report from before reports were sealed is known by its first words, and its figures by that.
    content = report.read_bytes() if (report := folder / "report.md").is_file() else b""
    is_unsealed = _UNSEALED_REPORT.match(content) and b"<!-- siglip-jax" not in content
    for name in {"report.md", *_FIGURES} - ({"report.md", *outputs.SWEEP_FIGURES} if is_unsealed else set()):
        outputs.check_replaceable(folder / name)


def _share(cells: list[Cell], shard: int, shards: int) -> list[Cell]:
    """The runs of one batch size take their steps together, so they are best kept in one process."""
    sizes = sorted({cell.first.config.batch_size for cell in cells})
    if cells[0].first.config.sweep.searches and len(sizes) >= shards:
        return [cell for cell in cells if cell.first.config.batch_size in sizes[shard::shards]]
    return cells[shard::shards]


def _rows(ledger: Ledger, cells: Sequence[Cell]) -> dict[Point, dict[str, Any]]:
    rows: dict[Point, dict[str, Any]] = {}
    for plan in (cell.plan(ledger.result) for cell in cells):
        for point in plan.points:
            rows[point] = {"index": len(rows)} | ledger.row(point)
        for point in plan.dropped:
            rows[point]["status"] = "dropped"
    return rows


def _train(ledger: Ledger, cells: Sequence[Cell], own: Sequence[Cell]) -> None:
    due = 0.0

    def write_table() -> None:
        """As results come in, so that a sweep that is killed leaves them in one file."""
        nonlocal due
        if cluster.is_leader() and time.monotonic() > due:
            started = time.monotonic()
            ledger.forget()
            rows = list(_rows(ledger, cells).values())
            table.write(ledger.folder / "results.csv", rows)
            log.info("%d of %d runs are left", sum(row["status"] in _UNFINISHED for row in rows), len(rows))
            # The table of a large sweep is slow to make, so it is made less often.
            due = started + max(_SECONDS_BETWEEN_TABLES, 10 * (time.monotonic() - started))

    for cell in train_together(own, ledger, write_table):
        agenda = Agenda([cell], ledger.result)
        while job := agenda.take():
            config, run = job.point.config, ledger.run_of(job.point)
            log.info("Training %s", job.point.label)
            try:
                outcome = run_to_end(with_code(config), run, job.until) if job.until else train(config, run.path)
                ledger.record(job.point, outcome)
            except Exception as error:
                ledger.record_failure(job.point, error)
            agenda.finish(job)
            write_table()


def _check_search(point: Point) -> None:
    if point.config.sweep.searches and not (point.config.sweep.validation and RATE in point.values):
        raise UserError(
            "sweep.tuning_seeds, sweep.extend_rates and sweep.drop_after steer the search for a learning rate, "
            f"so they need sweep.validation and an axis {RATE}."
        )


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
