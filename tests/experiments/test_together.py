import os
import signal

import jax
import numpy as np
import pytest

import siglip_jax
from siglip_jax import trees
from siglip_jax.config.loading import resolve
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.streams import Streams
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import Stopped
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.training.slots import Slots
from tests.samples import read_jsonl

TIMES = ("examples_per_second", "data_wait")


@pytest.fixture(scope="module")
def settings(tiny):
    axes = {"batch_size": (24,), "seed": (3,), "loss.name": ("sigmoid",)}
    small = {"model.image.depth": 1, "model.image.pooling": "mean", "model.text.depth": 1, "log_every": 2}
    return tiny | small | {f"sweep.axes.{axis}": values for axis, values in axes.items()}


def without_figures(monkeypatch):
    for name in ("experiments.report.write_report", "training.figures.draw_curves", "tasks.figures.draw_queries"):
        monkeypatch.setattr(f"siglip_jax.{name}", lambda *_: None)


def assert_equals_the_run_alone(folder, alone):
    siglip_jax.train(RunFolder(folder).config, alone)
    ours, theirs = (read_jsonl(own / "metrics.jsonl") for own in (folder, alone))
    assert [list(row) for row in ours] == [list(row) for row in theirs]
    for row, expected in zip(ours, theirs, strict=True):
        assert row | dict.fromkeys(TIMES, 0) == pytest.approx(expected | dict.fromkeys(TIMES, 0), rel=1e-3, abs=1e-6)
    for item in ("params", "optimizer"):
        ours, theirs = (trees.flat(siglip_jax.read_checkpoint(own, item)) for own in (folder, alone))
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-3, atol=3e-5, err_msg=name)


@pytest.mark.slow
def test_runs_in_slots_equal_the_same_configs_trained_alone_even_across_a_stop(settings, tmp_path, monkeypatch):
    """Three slots hold runs of different losses, seeds and lengths, which end and are replaced at different steps."""
    without_figures(monkeypatch)
    axes = {"loss.name": ("sigmoid", "infonce"), "total_examples": (24 * 3, 24 * 8), "seed": (3, 4)}
    settings = {field: value for field, value in settings.items() if field not in axes}
    settings |= {f"sweep.axes.{axis}": values for axis, values in axes.items()}
    settings |= {"sweep.slots": 3, "loss.initial_bias": "prior", "checkpoint_every": 7}
    advance, widths = Slots.advance, []

    def stopping_once(self, *arguments):
        widths.append(self.width)
        if len(widths) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(self, *arguments)

    monkeypatch.setattr(Slots, "advance", stopping_once)
    monkeypatch.setattr("siglip_jax.experiments.sweeps.train", None)  # No run may be trained alone.
    with pytest.raises(Stopped):
        siglip_jax.sweep("batch_size_emoji", tmp_path, settings)
    assert list(tmp_path.glob("runs/*/checkpoints/[1-7]"))
    runs = siglip_jax.sweep("batch_size_emoji", tmp_path, settings).runs
    assert ([run["status"] for run in runs], set(widths)) == (["done"] * 8, {3})
    for loss, seed, steps in (("sigmoid", 3, 8), ("infonce", 4, 3)):
        (run,) = (run for run in runs if (run["loss"], run["seed"], run["steps"]) == (loss, seed, steps))
        assert_equals_the_run_alone(tmp_path / "runs" / run["run"], tmp_path / loss)
    assert siglip_jax.resume(tmp_path / "runs" / run["run"]).scores.items() <= run.items()


@pytest.mark.parametrize("changes", [{}, {"data.augment.flip": True}])
def test_a_stream_has_each_position_s_example_and_is_made_by_one_process(tiny, tmp_path, changes):
    data = TrainingSet(resolve("batch_size_emoji", tiny | changes).data)
    makers = {seed: ExampleMaker(data, seed, Preprocessing(resolution=16), None) for seed in (1, 2)}
    example = {name: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for name, rows in makers[1]([0]).arrays.items()}
    # The second has no way to make a picture, so it must read what the first has left.
    for maker in (makers[1], ExampleMaker(data, 0, None, None)):
        streams = Streams(maker, example, {1: 20, 2: 150}, tmp_path / "shared")
        streams.start()
        for seed, length in ((1, 20), (2, 150)):
            stream, expected = streams[seed], makers[seed](range(length)).arrays
            stream = stream | {name: table[stream[name]] for name, table in streams.tables.items()}
            np.testing.assert_equal(stream, expected)
        assert bool(streams.tables) != bool(changes)
        streams.close()


def test_a_run_trained_alone_leaves_off_to_be_compared_and_goes_on_unchanged(tiny, pairs, tmp_path, monkeypatch):
    without_figures(monkeypatch)
    settings = {field: value for field, value in tiny.items() if field != "optimizer.learning_rate"}
    settings |= {"seed": 0, "loss.name": "sigmoid", "eval.sets.val": str(pairs / "train.jsonl"), "sweep.slots": 0}
    settings |= {"sweep.validation": "val", "sweep.axes.optimizer.learning_rate": (0.0, 1e-3), "sweep.drop_after": 0.5}
    monkeypatch.setattr("siglip_jax.experiments.search.Cell._hopeless", lambda *_: [0.0])
    dropped, kept = runs = siglip_jax.sweep("batch_size_emoji", tmp_path, settings).runs
    folders = [RunFolder(tmp_path / "runs" / run["run"]) for run in runs]
    assert (dropped["status"], kept["status"], [own.steps for own in folders]) == ("dropped", "done", [[2], [4]])
    assert {key.partition("/")[0] for key in folders[1].read("result.json")["early"]["scores"]} == {"val"}
    assert_equals_the_run_alone(folders[1].path, tmp_path / "alone")
