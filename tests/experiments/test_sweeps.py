import csv
import json

import pytest

import siglip_jax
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


def test_runs_keep_the_names_under_which_a_released_sweep_stored_them(tiny, tmp_path):
    runs = siglip_jax.sweep("batch_size_emoji", tmp_path, tiny | {"seed": 0}, dry_run=True).runs
    assert [run["run"][-10:] for run in runs] == ["632dd597bd", "667f89d455"]
