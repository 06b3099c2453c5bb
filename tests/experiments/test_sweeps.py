import csv
import json

import pytest
import scipy.stats
from etils import epath

import siglip_jax
from siglip_jax.config.schema import SweepConfig
from siglip_jax.experiments.analysis import Analysis, Difference
from siglip_jax.experiments.report import write_report
from tests.samples import flags, read_jsonl

METRIC = "text_to_image_recall@1"


def test_a_sweep_is_shared_out_resumed_and_extended_and_survives_bad_runs(siglip, tiny, tmp_path):
    def sweep(rates, *options):
        axes = {
            "sweep.axes.optimizer.learning_rate": rates,
            "sweep.axes.batch_size": "24,12",
            "seed": 0,
            "loss.name": "sigmoid",
        }
        settings = {field: value for field, value in tiny.items() if f"sweep.axes.{field}" not in axes} | axes
        status, output, _ = siglip(
            "sweep", "batch_size_emoji", "--workdir", tmp_path, "--json", *flags(settings), *options
        )
        return status, json.loads(output)["runs"]

    assert [(run["status"], run["steps"]) for run in sweep("1e-3", "--dry-run")[1]] == [
        ("pending", 8 // n) for n in (2, 1)
    ]
    assert not list(tmp_path.iterdir())
    status, runs = sweep("1e-3", "--shard", "0/2")
    assert (status, [run["status"] for run in runs]) == (0, ["done", "pending"])
    log = tmp_path / "runs" / runs[0]["run"] / "metrics.jsonl"
    written = log.stat().st_mtime_ns
    status, runs = sweep("1e30,1e-3")  # A batch of 12 cannot be split over the 8 devices.
    assert (status, [run["status"] for run in runs]) == (2, ["diverged", "done", "failed", "failed"])
    assert log.stat().st_mtime_ns == written
    row = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))[1]
    assert [row[key] for key in ("loss", "batch_size", "seed", "steps", "examples_seen")] == [
        "sigmoid",
        "24",
        "0",
        "4",
        "96",
    ]
    assert float(row[METRIC]) == read_jsonl(log)[-1][METRIC]
    # Each caption belongs to 4 of the 48 pictures, half of the time.
    assert float(row["duplicate_rate"]) == pytest.approx(1 - (1 - 23 / 47 / 2) ** 3, abs=0.15)
    assert "1 of 4 runs have finished" in (tmp_path / "report.md").read_text()


def test_a_budget_that_a_batch_does_not_divide_is_refused(siglip, tmp_path):
    status, _, errors = siglip("sweep", "batch_size_emoji", "--workdir", tmp_path, "--config.total_examples=100000")
    assert status == 2
    assert "Use a multiple of 1024, such as 100352" in errors


def test_the_interval_is_that_of_a_paired_t_test():
    first, second = [0.5, 0.62, 0.41, 0.55], [0.48, 0.57, 0.40, 0.49]
    gap = Difference.of([a - b for a, b in zip(first, second, strict=True)])
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(
        scipy.stats.ttest_rel(first, second).confidence_interval()
    )
    verdicts = [Difference.of(gaps).verdict for gaps in ([0.1, 0.11], [-0.1, -0.11], [0.1, -0.1], [0.3])]
    assert verdicts == ["sigmoid is better", "InfoNCE is better", "no clear difference", "no clear difference"]


def row(index, loss, rate, validation, test):
    cell = {
        "index": index,
        "run": "=cmd|<b>",
        "status": "done",
        "loss": loss,
        "batch_size": 8,
        "seed": 0,
        "optimizer.learning_rate": rate,
    }
    costs = {
        "steps": 1,
        "examples_seen": 8,
        "examples_per_second": 1,
        "memory_bytes": 1,
        "duplicate_rate": 0,
        "duplicates_masked": True,
    }
    return cell | costs | {METRIC: test, f"holdout/{METRIC}": validation}


def test_the_learning_rate_is_chosen_on_validation_and_names_stay_text(tmp_path):
    rows = [
        row(0, "sigmoid", 1, 0.6, 0.1),
        row(1, "sigmoid", 2, 0.5, 0.9),
        row(2, "infonce", 1, 0.2, 0.8),
        row(3, "infonce", 2, 0.3, 0.4),
    ]
    rows.append(row(4, "infonce", 3, 1, 1) | {"status": "failed"})
    axes = ["optimizer.learning_rate", "loss.name"]
    assert Analysis(rows, axes, "holdout").difference((), 8, METRIC).mean == pytest.approx(0.1 - 0.4)
    write_report(epath.Path(tmp_path), rows, axes, SweepConfig(validation="holdout"))
    table = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [line["chosen"] for line in table] == ["True", "False", "False", "True", "False"]
    assert table[0]["run"] == "'=cmd|<b>"
    assert r"=cmd\|\<b\>" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "results.png").exists()


def test_runs_keep_the_names_under_which_a_released_sweep_stored_them(tiny, tmp_path):
    runs = siglip_jax.sweep("batch_size_emoji", tmp_path, tiny | {"seed": 0}, dry_run=True).runs
    assert [run["run"][-10:] for run in runs] == ["632dd597bd", "667f89d455"]
