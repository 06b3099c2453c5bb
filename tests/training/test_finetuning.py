import json
import shutil

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import siglip_jax
from siglip_jax import UserError, read_checkpoint, trees
from siglip_jax.config.loading import resolve
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.storage.checkpoints import stored_shapes
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks import frozen_features
from tests import samples
from tests.samples import read_jsonl

LORA = {"lora.rank": 2, "lora.alpha": 6, "freeze.image_layers": 1, "optimizer.learning_rate": 0.02}


@pytest.fixture(scope="module")
def tuning(tiny, trained):
    return tiny | {"init_from": str(trained), "checkpoint_every": 2, "eval.every": None}


@pytest.fixture(scope="module")
def adapted(tuning, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, siglip_jax.train("emoji", folder, tuning | LORA | {"eval.merge_weights": (0.3,)})


def losses(run):
    return [row["loss"] for row in read_jsonl(run / "metrics.jsonl")]


def assert_alike(first, second, atol=2e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=atol), first, second)


def test_lora_changes_only_the_unfrozen_kernels_and_by_its_rank(adapted, trained):
    before, after = (trees.by_name(read_checkpoint(run)) for run in (trained, adapted[0]))
    assert before.keys() == after.keys()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    kernels = {name for name in before if name.endswith("/kernel") and ("/attention/" in name or "/mlp/" in name)}
    assert changed == kernels | {"log_scale", "bias"}
    name = "image/blocks/mlp/up/kernel"
    assert np.linalg.matrix_rank(after[name] - before[name], tol=1e-5).tolist() == [0, 2]


def test_the_merged_model_has_the_loss_that_training_with_adapters_logged(adapted, tuning, tmp_path):
    """A plain run from step 2's merged weights, which passes its first two batches at a rate of zero."""
    still = {"init_from": f"{adapted[0]}@2", "optimizer.learning_rate": 0}
    siglip_jax.train("emoji", tmp_path, tuning | still)
    assert losses(tmp_path)[2] == pytest.approx(losses(adapted[0])[2], rel=1e-4)
    assert losses(tmp_path)[0] != pytest.approx(losses(adapted[0])[0], rel=1e-2)


def test_checkpoints_hold_only_what_trains_and_a_moved_run_resumes_on_another_layout(adapted, tmp_path):
    held = trees.by_name(stored_shapes(RunFolder(adapted[0]).checkpoints, 4, "params"))
    assert {name.rpartition("/")[2] for name in held} == {"lora_down", "lora_up", "log_scale", "bias"}
    run = shutil.copytree(adapted[0], tmp_path / "moved")
    shutil.rmtree(run / "checkpoints/4")
    siglip_jax.resume(run, {"microbatch_size": 1, "mesh.fsdp": 2, "eval.merge_weights": ()})
    assert losses(run) == pytest.approx(losses(adapted[0]), rel=1e-4)
    assert_alike(read_checkpoint(run), read_checkpoint(adapted[0]), atol=2e-4)
    shutil.rmtree(run / "frozen")
    with pytest.raises(UserError, match="damaged"):
        siglip_jax.load(run)


def test_lora_is_refused_for_random_weights(tiny, tmp_path):
    with pytest.raises(UserError, match="init_from"):
        siglip_jax.train("emoji", tmp_path, tiny | {"lora.rank": 2})


def test_merge_averages_the_weights_and_the_run_reports_that_models_scores(adapted, trained, pairs, siglip, tmp_path):
    run, outcome = adapted
    assert siglip("merge", trained, run, "--weight", 0.3, "--out", tmp_path / "merged")[0] == 0
    expected = jax.tree.map(lambda a, b: 0.7 * a + 0.3 * b, read_checkpoint(trained), read_checkpoint(run))
    assert_alike(siglip_jax.load(tmp_path / "merged").params, expected, atol=1e-6)
    assert [row["weight"] for row in outcome.merging] == [0, 0.3, 1]
    for row, model in zip(outcome.merging, (trained, tmp_path / "merged", run), strict=True):
        scores = siglip_jax.evaluate(model, retrieval=pairs / "test.jsonl")
        assert row == pytest.approx({key: scores.get(key, row["weight"]) for key in row})
    assert json.loads((run / "merging.json").read_text()) == outcome.merging
    assert (run / "merging.png").exists()


def test_merge_refuses_unlike_models_and_a_weight_off_the_line(trained, model, siglip, tmp_path):
    import dataclasses

    other = dataclasses.replace(model.description, preprocessing=siglip_jax.Preprocessing.clip(16))
    with pytest.raises(UserError, match=r"cannot be merged: preprocessing\.shorter_side"):
        siglip_jax.merge(trained, dataclasses.replace(model, description=other))
    status, _, error = siglip("merge", trained, trained, "--weight", 2, "--out", tmp_path / "out")
    assert (status, "from 0 to 1" in error, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize("freeze", [{"freeze.image_layers": 1, "freeze.towers": ("text",)}, {"freeze.text_layers": 2}])
def test_frozen_layers_run_once_for_each_example_with_the_same_result(tuning, tmp_path, monkeypatch, freeze):
    siglip_jax.train("emoji", tmp_path / "each_time", tuning | freeze)
    monkeypatch.setattr(frozen_features, "MIN_PARAMETERS", 0)
    passes, in_passes = [], frozen_features.in_passes
    monkeypatch.setattr(
        frozen_features, "in_passes", lambda f, x, *rest: in_passes(f, passes.append(own := list(x)) or own, *rest)
    )
    siglip_jax.train("emoji", tmp_path / "once", tuning | freeze)
    assert list(map(len, passes)) == [48, 24][-len(freeze) :]
    assert losses(tmp_path / "once") == pytest.approx(losses(tmp_path / "each_time"), rel=1e-4)
    assert_alike(*(read_checkpoint(tmp_path / name) for name in ("once", "each_time")), atol=1e-4)


def test_a_run_stops_when_its_score_stalls_and_stands_for_its_best_step(tuning, tmp_path):
    worsening = {"optimizer.learning_rate": 0.05, "total_examples": 24 * 40, "optimizer.warmup": 0.5}
    settings = tuning | worsening | {"eval.every": 1, "eval.patience": 3, "keep_checkpoints": 1}
    outcome = siglip_jax.train("emoji", tmp_path, settings)
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    scores = [sum(value for key, value in row.items() if key.endswith("@1")) for row in rows]
    best = max(range(len(rows)), key=lambda index: (scores[index], index))
    assert outcome.steps == len(rows) == int(np.argmax(scores)) + 4 < 40
    assert best + 1 < len(rows)
    assert outcome.scores.items() <= rows[best].items()
    assert siglip_jax.load(tmp_path).reference.endswith(f"@{best + 1}")
    assert siglip_jax.resume(tmp_path) == outcome
    assert siglip_jax.resume(tmp_path, {"eval.patience": 4}).steps > outcome.steps


def test_few_shot_teaches_new_names_and_leaves_the_image_tower(trained, model, pairs, siglip, tmp_path):
    names = {"red": "left", "green": "top", "blue": "right", "yellow": "dot"}
    for split in ("train", "test"):
        rows = read_jsonl(pairs / f"{split}.jsonl")[::2]
        labelled = [{"image": str(pairs / row["image"]), "label": names[row["caption"].split()[0]]} for row in rows]
        samples.write_jsonl(tmp_path / f"{split}.jsonl", labelled)
    command = "few-shot", trained, tmp_path / "train.jsonl", "--shots", 12, "--out", tmp_path / "out"
    status, _, error = siglip(*command)  # Its eight tokens end before the class name does.
    assert (status, "the same text" in error) == (2, True)
    assert siglip(*command, "--template", "{}")[0] == 0
    before, after = (
        siglip_jax.evaluate(own, zeroshot=tmp_path / "test.jsonl", templates=["{}"])
        for own in (model, tmp_path / "out")
    )
    assert (before["top1"] < 0.6, after["top1"]) == (True, 1)
    assert siglip_jax.load(tmp_path / "out").image_fingerprint == model.image_fingerprint


@pytest.mark.parametrize("kind", ["table", "shards"])
def test_training_keeps_the_pairs_that_scored_best(model, tiny, pairs, tmp_path, kind):
    from siglip_jax.data.examples import ExampleMaker

    data = pairs / "train.jsonl"
    if kind == "shards":
        data = samples.write_numbered_shards(tmp_path / "shards", [3] * 70)
    siglip_jax.score(model, data, path := tmp_path / "scores.parquet")
    rows = sorted(pq.read_table(path).to_pylist(), key=lambda row: -row["cosine"])
    settings = {"data.train": str(data), "data.scores": str(path), "data.keep": 0.2, "data.shuffle_buffer": 64}
    training, seen = TrainingSet(resolve("emoji", tiny | settings).data), []
    ExampleMaker(training, 0, None, lambda texts: seen.extend(texts) or np.zeros((len(texts), 1)))(range(1200))
    assert set(seen) == {row["caption"] for row in rows[: -(-len(rows) // 5)]}
    with pytest.raises(UserError, match="not of the training data"):
        TrainingSet(resolve("emoji", tiny | settings | {"data.train": str(pairs / "test.jsonl")}).data)
