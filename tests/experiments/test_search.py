import math

import pytest

from siglip_jax.experiments.grid import expand
from siglip_jax.experiments.search import Agenda, cells_of

RATE = "optimizer.learning_rate"


def search(score, **changes):
    """Runs one cell, whose scores are `score(rate, step)`. Gives (rate, seed, steps) of each job, and the last plan."""
    settings = {"batch_size": 8, "total_examples": 80, "loss.name": "sigmoid", "loss.initial_bias": -10}
    settings |= {f"sweep.axes.{RATE}": (1.0, 2.0, 4.0), "sweep.axes.seed": (5, 6, 7), "sweep.drop_after": None}
    (cell,) = cells_of(expand("batch_size_emoji_tuned", settings | {f"sweep.{k}": v for k, v in changes.items()}))
    results, made = {}, []

    def result_of(point):
        return results.get(point, {"status": "pending"})

    agenda = Agenda([cell], result_of)
    while job := agenda.take():
        rate = job.point.values[RATE]
        made.append((rate, job.point.config.seed, job.steps))
        # The test set prefers the opposite, and must not be heard.
        scores = {"holdout/recall@1": (value := score(rate, job.steps)), "recall@1": 1 - value}
        if math.isnan(value):
            results[job.point] = {"status": "diverged"}
        elif job.until:
            results[job.point] = {"status": "started", "early": {"step": job.until, "scores": scores}}
        else:
            results[job.point] = result_of(job.point) | {"status": "done", "figures": scores}
        agenda.finish(job)
    return made, cell.plan(result_of)


def peak_at(best):
    return lambda rate, step: 0.9 - 0.1 * abs(math.log2(rate / best))


@pytest.mark.parametrize(
    ("best", "further", "chosen"), [(2, [], 2), (4, [8], 4), (0.5, [0.5, 0.25], 0.5), (64, [8, 16], 16)]
)
def test_the_grid_grows_while_its_best_rate_is_at_an_edge_and_later_seeds_take_that_rate(best, further, chosen):
    made, plan = search(peak_at(best))
    assert made == [(rate, 5, 10) for rate in (1, 2, 4, *further)] + [(chosen, 6, 10), (chosen, 7, 10)]
    assert (len(plan.points), plan.jobs) == (len(made), [])


def test_a_hopeless_or_diverged_rate_is_not_trained_on():
    early = {1.0: 0.09, 2.0: 0.4, 4.0: math.nan}
    made, plan = search(lambda rate, step: early[rate] if step == 3 else 0.5, drop_after=0.3)
    assert made == [(1, 5, 3), (2, 5, 3), (4, 5, 3), (2, 5, 10), (2, 6, 10), (2, 7, 10)]
    assert [point.values[RATE] for point in plan.dropped] == [1]


def test_no_rate_is_dropped_while_all_are_near_chance():
    early = {1.0: 0.02, 2.0: 0.001, 4.0: 0.003}
    made, plan = search(lambda rate, step: early[rate] if step == 3 else peak_at(2)(rate, step), drop_after=0.3)
    assert (made[-1], plan.dropped) == ((2, 7, 10), [])


def test_infonce_runs_once_for_all_starts_of_the_bias():
    cells = cells_of(expand("batch_size_emoji_tuned", {"batch_size": 8, "total_examples": 80}))
    losses = [(cell.first.config.loss.name, cell.first.config.loss.initial_bias) for cell in cells]
    assert losses == [("sigmoid", -10), ("infonce", -10), ("sigmoid", "prior")]
