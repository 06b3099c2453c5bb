import json
import shutil
import time
import types

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import siglip_jax
from siglip_jax.capacity.chips import peak_flops
from siglip_jax.storage.models import open_model
from siglip_jax.storage.run_folder import FORMAT_VERSION, RunFolder
from siglip_jax.tasks.run import _explaining_lack_of_memory
from siglip_jax.training.meter import Meter
from tests.samples import flags, read_jsonl, write_jsonl


def weights(model):
    stored = open_model(model)
    return stored.read_to_host(stored.shapes)


def test_a_run_logs_each_step_once_and_draws_its_figures(trained):
    rows = read_jsonl(trained / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 161))
    assert all(row["examples_per_second"] > 0 and 0 <= row["data_wait"] <= 1 and row["grad_norm"] > 0 for row in rows)
    assert [row["step"] for row in rows if {"text_to_image_recall@1", "colours/top1"} <= row.keys()] == [80, 160]
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in rows])
    assert all(Image.open(trained / name).width > 500 for name in ("loss.png", "queries.png"))


def test_the_latest_and_the_best_checkpoints_are_kept_and_can_be_named(trained):
    rows = [row for row in read_jsonl(trained / "metrics.jsonl") if "num_images" in row]
    best = max(reversed(rows), key=lambda row: row["image_to_text_recall@1"] + row["text_to_image_recall@1"])["step"]
    assert RunFolder(trained).steps == sorted({best, 120, 160})
    names = trained, f"{trained}@best", f"{trained}@120", trained / "checkpoints/120"
    assert [open_model(name).step for name in names] == [160, best, 120, 120]
    with pytest.raises(siglip_jax.UserError, match=r"no checkpoint 15\. It has: .*120, 160"):
        open_model(f"{trained}@15")


def test_a_moved_run_needs_nothing_else_and_a_newer_format_is_refused(trained, model, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved")
    np.testing.assert_array_equal(siglip_jax.load(moved).encode_texts("red top"), model.encode_texts("red top"))
    (moved / "config.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(siglip_jax.UserError, match="newer"):
        siglip_jax.load(moved)


def test_a_different_run_is_refused_and_left_as_it_was(trained, tiny, pairs, tmp_path, siglip):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in trained.rglob("*")}

    before, same = snapshot(), tiny | {"total_examples": 24 * 160}
    status, _, message = siglip(
        "train", "emoji", "--workdir", trained, *flags(same | {"seed": 1, "loss.name": "infonce"})
    )
    assert status == 2
    assert "seed: 0 there, 1 here\n  loss.name: 'sigmoid' there, 'infonce' here" in message
    changed = write_jsonl(tmp_path / "t.jsonl", read_jsonl(pairs / "train.jsonl")[1:])
    assert (
        "data.train"
        in siglip("train", "emoji", "--workdir", trained, *flags(same | {"data.train": f"{changed}#images={pairs}"}))[2]
    )
    assert snapshot() == before


def test_a_folder_of_other_files_or_in_use_is_refused(tiny, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(siglip_jax.UserError, match="Another process"):
        siglip_jax.train("emoji", tmp_path, tiny)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(siglip_jax.UserError, match="not from a run"):
        siglip_jax.train("emoji", tmp_path, tiny)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_sise": 8}, "Did you mean batch_size?"),
        ({"learning_rate": 1}, "Did you mean optimizer.learning_rate?"),
        ({"batch_size": 20}, "Set it to 16 or 24"),
        ({"batch_size": "big"}, "batch_size cannot be 'big'"),
        ({"microbatch_size": 2}, "Set it to 1 or 3"),
        ({"mesh.fsdp": 3}, "one of [1, 2, 4, 8]"),
        ({"total_examples": 8}, "less than one batch"),
        ({"loss.name": "softmax"}, "'sigmoid' or 'infonce'"),
        ({"model.image.heads": 5}, "must divide"),
        ({"optimizer.warmup": 5000}, "give a fraction"),
        ({"freeze.patterns": "vision/.*"}, "matches no parameter"),
        ({"freeze.towers": "image"}, "would be random"),
        ({"eval.best_metric": "text_to_image_recall@2"}, "Did you mean"),
        ({"data.train": "/nowhere/pairs.jsonl"}, "no data at /nowhere/pairs.jsonl"),
        ({"data.train": "{pairs}/train.jsonl#images=/nowhere"}, "no such image file"),
        ({"data.eval": "{pairs}/test.jsonl#images=/nowhere"}, "In the evaluation data"),
        ({"init_from": "/nowhere"}, "no model at"),
        ({"tokenizer": "/nowhere/tokenizer.json"}, "no tokenizer at"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tiny, pairs, tmp_path, siglip, changes, message):
    arguments = [flag.format(pairs=pairs) for flag in flags(tiny | changes)]
    status, output, errors = siglip("train", "emoji", "--workdir", tmp_path / "run", *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (tmp_path / "run").exists()


def test_divergence_stops_the_run_and_saves_nothing_bad(tiny, tmp_path, siglip):
    changes = {"optimizer.learning_rate": 1e30, "total_examples": 24 * 20, "checkpoint_every": 2}
    status, _, errors = siglip("train", "emoji", "--workdir", tmp_path, *flags(tiny | changes))
    assert status == 3
    assert "diverged" in errors
    assert RunFolder(tmp_path).steps == []
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["grad_norm"] is None


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_and_loads(tiny, trained, bucket):
    changes = tiny | {"checkpoint_every": 1, "keep_checkpoints": 2, "tokenizer": str(trained / "tokenizer.json")}
    first = siglip_jax.train("emoji", "gs://bucket/run", changes)
    assert RunFolder("gs://bucket/run").steps == [3, 4]
    expected = weights("gs://bucket/run")["text"]["tokens"]
    del bucket.objects["run/checkpoints/4/commit_success.txt"]  # As if the save had been cut off.
    assert siglip_jax.train("emoji", "gs://bucket/run", changes) == first
    assert [json.loads(line)["step"] for line in bucket.objects["run/metrics.jsonl"].splitlines()] == [1, 2, 3, 4]
    np.testing.assert_array_equal(weights("gs://bucket/run")["text"]["tokens"], expected)


@pytest.mark.slow
def test_finetuning_reports_before_and_after_and_keeps_frozen_layers(trained, pairs, tmp_path, siglip):
    changes = {
        "init_from": trained,
        "data.train": pairs / "train.jsonl",
        "batch_size": 16,
        "epochs": 1,
        "loss.name": "infonce",
    }
    changes |= {
        "lora.rank": None,
        "freeze.image_layers": -1,
        "model.image.resolution": 24,
        "eval.sets.general": pairs / "labels.jsonl",
        "profile_steps": "2,2",
    }
    status, output, _ = siglip("train", "finetune", "--workdir", tmp_path / "tuned", "--json", *flags(changes))
    scores = json.loads(output)
    assert (status, scores["steps"], scores["num_images"], scores["before"]["general/num_images"]) == (0, 3, 5, 12)
    assert siglip_jax.evaluate(tmp_path / "tuned").items() <= scores.items()
    old, new = weights(trained), weights(tmp_path / "tuned")
    moved = np.abs(new["image"]["blocks"]["mlp"]["up"]["kernel"] - old["image"]["blocks"]["mlp"]["up"]["kernel"]).max(
        axis=(1, 2)
    )
    assert moved[0] == 0 < moved[1] < 1e-4
    assert (new["image"]["positions"].shape, "bias" in new) == ((9, 32), False)
    assert list((tmp_path / "tuned/tensorboard").rglob("*.xplane.pb"))
    # Back to the sigmoid loss: the missing bias takes the configured start.
    changes = {
        "init_from": str(tmp_path / "tuned"),
        "data.train": str(pairs / "train.jsonl"),
        "data.holdout": 0,
        "model.image.resolution": 16,
    }
    siglip_jax.train(
        "finetune", tmp_path / "back", changes | {"batch_size": 24, "total_examples": 24, "optimizer.weight_decay": 0.1}
    )
    first = read_jsonl(tmp_path / "back/metrics.jsonl")[0]
    assert (first["bias"], first["scale"]) == (-10, pytest.approx(np.exp(new["log_scale"])))


@pytest.mark.slow
def test_a_locked_tower_and_its_precomputed_embeddings_train_alike(trained, model, pairs, tiny, tmp_path):
    embedded = {
        f"data.{role}": siglip_jax.embed(model, tiny[f"data.{role}"], tmp_path / f"{role}.parquet").path
        for role in ("train", "eval")
    }
    common = tiny | {"init_towers": "image", "freeze.towers": "image"}
    locked = siglip_jax.train("emoji", tmp_path / "locked", common | {"init_from": str(trained)})
    precomputed = siglip_jax.train("emoji", tmp_path / "precomputed", common | embedded)
    assert (precomputed.loss, precomputed.scores) == (pytest.approx(locked.loss, rel=1e-4), locked.scores)
    assert open_model(tmp_path / "locked").image_fingerprint == model.stored.image_fingerprint
    assert len(siglip_jax.search(embedded["data.eval"], "red", model=tmp_path / "precomputed", top=3)) == 3
    with pytest.raises(siglip_jax.UserError, match="no image tower"):
        siglip_jax.load(tmp_path / "precomputed").encode_images([pairs / "images/test-red-top-0.png"])


def test_simclr_trains_the_image_tower_alone_and_is_scored_by_a_probe(pairs, tiny, tmp_path):
    labelled = str(pairs / "labels.jsonl")
    outcome = siglip_jax.train(
        "simclr", tmp_path, tiny | {"data.train": labelled, "data.eval": labelled, "total_examples": 24 * 12}
    )
    assert weights(tmp_path).keys() == {"image", "log_scale"}
    assert outcome.loss < read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"]
    assert outcome.scores.keys() == outcome.before.keys() == {"probe_top1", "num_images", "num_classes"}


def test_running_out_of_memory_names_the_setting_to_change():
    trainer = types.SimpleNamespace(
        execution=types.SimpleNamespace(microbatch_size=48, fsdp=1, remat="dots", host_fed=False)
    )
    with (
        pytest.raises(siglip_jax.UserError, match=r"--config\.microbatch_size=24"),
        _explaining_lack_of_memory(trainer),
    ):
        jax.numpy.zeros(2**50).block_until_ready()


def test_the_meter_gives_utilisation_and_counts_only_waits_that_idle_the_device():
    meter, now = Meter(100, peak_flops=peak_flops("TPU v5 lite")), time.perf_counter()
    meter.count_step(asked=now, arrived=now, finished=now + 400)
    meter.count_step(asked=now, arrived=now + 600, finished=now + 1000)
    assert meter.read(1e9) == pytest.approx(
        {"examples_per_second": 0.2, "data_wait": 0.2, "mfu": 0.2e9 / 197e12}, rel=1e-3
    )


def test_a_plain_command_never_looks_for_a_cluster(trained, siglip, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", pytest.fail)
    assert siglip("eval", trained)[0] == 0
