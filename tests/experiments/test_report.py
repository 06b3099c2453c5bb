import csv
import itertools
import math

import numpy as np
import pytest
import scipy.stats
from etils import epath

from siglip_jax.experiments import efficiency, table
from siglip_jax.experiments.analysis import Analysis, Difference, Series
from siglip_jax.experiments.chance import chance_of
from siglip_jax.experiments.efficiency import Needed
from siglip_jax.experiments.report import mean_and_spread

METRIC, RATE = "text_to_image_recall@1", "optimizer.learning_rate"


def row(loss, score, *, validation=0.5, batch=8, seed=0, rate=1.0, bias=-10.0, budget=64, status="done"):
    name = f"=cmd|<b>{loss, batch, seed, rate, bias, budget}"
    own = {"index": name, "run": name, "status": status, "loss": loss, "batch_size": batch, "seed": seed}
    own |= {"loss.initial_bias": bias, RATE: rate, "total_examples": budget}
    own |= {"steps": budget // batch, "examples_seen": budget, "duplicates_masked": True}
    own |= {METRIC: score, "num_images": 1000, "num_texts": 5000, f"holdout/{METRIC}": validation}
    return own | {"train_data": "pets.csv", "version": "siglip-jax 9.9", "validation": "holdout"}


def test_the_interval_is_that_of_a_paired_t_test_at_a_level_shared_among_the_cells():
    scores = np.random.default_rng(0).uniform(size=(2, 3, 4))
    cells = itertools.product(enumerate(("sigmoid", "infonce")), range(3), range(4))
    rows = [row(loss, scores[side, x, seed], batch=8 << x, seed=seed) for (side, loss), x, seed in cells]
    gap = Analysis(rows).difference((), 16, Series("sigmoid"), METRIC)
    expected = scipy.stats.ttest_rel(*scores[:, 1]).confidence_interval(1 - 0.05 / 3)
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(expected)
    cases = [0.1, 0.11], [-0.1, -0.11], [0.1, -0.1], [0.3], [0.3, 0.3]
    verdicts = ["sigmoid is better", "InfoNCE is better", *["no clear difference"] * 3]
    assert [Difference.of(gaps).verdict for gaps in cases] == verdicts


def test_the_learning_rate_is_chosen_on_validation():
    rows = [row("sigmoid", 0.1, validation=0.6), row("sigmoid", 0.9, rate=2.0), row("infonce", 0.8, validation=0.2)]
    rows += [row("infonce", 0.4, validation=0.3, rate=2.0), row("infonce", 1, validation=1, rate=3.0, status="failed")]
    assert Analysis(rows).difference((), 8, Series("sigmoid"), METRIC).mean == pytest.approx(0.1 - 0.4)


def test_no_spread_prints_as_zero():
    cases = [0.5, 0.52], [0.001, 0.0012], [0.25, 0.25], [0.25]
    assert list(map(mean_and_spread, cases)) == ["0.510 ± 0.014", "0.0011 ± 0.0001", "0.250 in every seed", "0.250"]


def test_chance_is_that_of_drawing_without_replacement():
    sizes = {"a/num_images": 200, "a/num_texts": 1000, "num_images": 50, "num_classes": 10}
    expected = scipy.stats.hypergeom.sf(0, 1000, 5, 10)
    ceiling = scipy.stats.binom.ppf(0.99, 200, expected) / 200
    assert chance_of("a/image_to_text_recall@10", sizes) == pytest.approx((expected, ceiling))
    assert [chance_of(name, sizes).mean for name in ("a/text_to_image_recall@5", "top5")] == pytest.approx([0.025, 0.5])


def test_the_critical_batch_is_found_in_runs_that_follow_the_noise_scale_model():
    def needed(target, batch):  # It takes 1,000 (1 + B / 128) examples to score 0.5.
        scores = {2**n: 0.5 + 0.05 * math.log(2**n / (1000 + 1000 * batch / 128)) for n in (9, 11, 13)}
        return efficiency.examples_to_reach(target, scores)

    found = {batch: needed(0.5, batch) for batch in (8, 32, 128, 512, 2048)}
    assert [own.examples for own in found.values()] == pytest.approx([1062.5, 1250, 2000, 5000, 8192])
    assert (found[2048].bound, needed(0.1, 8)) == ("more than", Needed(512, "at most"))
    assert efficiency.critical_batch(found) == (128, False)
    assert efficiency.critical_batch({8: Needed(5000), 32: Needed(8192, "more than")}) == (8, True)
    assert efficiency.critical_batch({8: Needed(512, "at most"), 32: Needed(900)}) is None


def test_a_report_is_drawn_from_the_tables_of_a_sweep_s_parts_alone(siglip, tmp_path):
    series = {("sigmoid", -10.0): 0.002, ("sigmoid", "prior"): 0.3, ("infonce", -10.0): 0.2}
    for batch in (8, 32):
        rows = [
            row(loss, score * budget / 128 + seed / 5000, batch=batch, seed=seed, bias=bias, budget=budget)
            for ((loss, bias), score), budget, seed in itertools.product(series.items(), (64, 128), (0, 1))
        ]
        rows += [
            row("infonce", 0.9, validation=0.1, batch=batch, rate=2.0),
            row("infonce", None, rate=3.0, status="failed"),
        ]
        table.write(epath.Path(tmp_path, f"part{batch}.csv"), rows)
    assert siglip("sweep", tmp_path / "part8.csv", "--workdir", tmp_path / "out")[0] == 2
    assert siglip("sweep", tmp_path / "part*.csv", "--workdir", tmp_path / "out", "--report-only")[0] == 0
    report = (tmp_path / "out/report.md").read_text()
    assert "| 32 | 0.0021 ± 0.0001 (at chance) | 0.3001 ± 0.0001 | 0.2001 ± 0.0001 | 2 | -0.198 (in every" in report
    for words in ("pets.csv", "1000 images, 5000 texts", "siglip-jax 9.9", "all 8 of one score", r"=cmd\|\<b\>"):
        assert words in report
    assert "| 8 | more than 128 | at most 64 | 90 in 11 steps |" in report.partition("To reach 0.15")[2]
    for name in ("results", "all_metrics", "examples_needed", "paper"):
        assert [(tmp_path / f"out/{name}.{kind}").read_bytes()[1:4] for kind in ("png", "pdf")] == [b"PNG", b"PDF"]
    written = list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))
    assert [line["chosen"] for line in written[11:14]] == ["True", "False", "False"]
    assert written[0]["run"].startswith("'=cmd")
