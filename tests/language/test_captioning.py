import dataclasses
import json
import shutil

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.special import log_softmax

import siglip_jax
from siglip_jax import sharding, trees
from siglip_jax.config.loading import resolve
from siglip_jax.config.schema import DataConfig
from siglip_jax.data.sources import open_source
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.experiments.planning import trainer_without_data
from siglip_jax.inference.vlm import Answer
from siglip_jax.models import Compute
from siglip_jax.storage.models import open_model
from siglip_jax.tasks.caption import base
from siglip_jax.tasks.caption.blueprint import Blueprint
from siglip_jax.training.sizing import Hardware
from tests.samples import flags, read_jsonl, write_table
from tests.training.test_step import assert_close

RESAMPLER = {"caption.projector": "resampler", "caption.resampler.latents": 2, "caption.resampler.depth": 1}


def weights(model):
    stored = open_model(model)
    return trees.by_name(jax.device_get(stored.read(sharding.abstract_state(stored.shapes, sharding.make_mesh()))))


def test_the_projector_alone_learns_and_uses_the_image(captioner, trained):
    last, before = read_jsonl(captioner / "metrics.jsonl")[-1], json.loads((captioner / "before.json").read_text())
    assert last["caption_loss"] < min(before["caption_loss"], last["shuffled_caption_loss"]) - 0.5
    assert (last["num_images"], last["num_texts"]) == (12, 24)
    early, late, tower = weights(f"{captioner}@100"), weights(captioner), weights(trained)
    assert {name.partition("/")[0] for name in late if not np.array_equal(early[name], late[name])} == {"projector"}
    assert all(np.array_equal(late[name], tower[name]) for name in late if name.startswith("image/"))
    assert (captioner / "captions.png").exists()


def test_the_score_is_the_cross_entropy_of_the_captions_alone(captioner, pairs):
    model, losses = siglip_jax.load(captioner), []
    for record in open_source(pairs / "test.jsonl"):
        prompt = model.prepare(record.image)
        for answer in map(model.chat.answer_ids, record.captions):
            whole = prompt._replace(ids=np.r_[prompt.ids, answer], view=np.r_[prompt.view, [-1] * len(answer)])
            losses += list(
                -log_softmax(model.logits([whole])[0][-len(answer) - 1 : -1], axis=1)[range(len(answer)), answer]
            )
    scores = siglip_jax.evaluate(model)
    assert scores["caption_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert scores["caption_loss"] == pytest.approx(
        read_jsonl(captioner / "metrics.jsonl")[-1]["caption_loss"], rel=1e-5
    )


def test_a_run_resumes_bit_for_bit_without_the_models_that_it_joined(captioner, captioning, tmp_path, monkeypatch):
    shutil.copytree(captioner, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/120")
    monkeypatch.setattr(base, "Blueprint", None)
    siglip_jax.train("caption", tmp_path / "run", captioning)
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "run"), weights(captioner))


def test_kept_tokens_train_as_pixels_do(captioner, captioning, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_KEPT_BYTES", 0)
    siglip_jax.train("caption", tmp_path, captioning | {"data.eval": None, "data.holdout": 0, "microbatch_size": 1})
    from_pixels, from_tokens = (
        [row["loss"] for row in read_jsonl(run / "metrics.jsonl")[:20]] for run in (tmp_path, captioner)
    )
    np.testing.assert_allclose(from_pixels, from_tokens, rtol=1e-4)


def test_the_tower_runs_once_on_a_picture_that_many_rows_repeat(captioning, pairs, tmp_path, monkeypatch):
    photos, counts = sorted(pairs.glob("images/*-left-0.png"))[:4], []
    rows = {"image": [photo.read_bytes() for photo in photos] * 4, "caption": [f"shape {n}" for n in range(16)]}
    pq.write_table(pa.table(rows), tmp_path / "pairs.parquet")
    features = siglip_jax.VisionLanguageModel.features

    def counted(model, items, to_pixels):
        counts.append(len(items))
        return features(model, items, to_pixels)

    monkeypatch.setattr(siglip_jax.VisionLanguageModel, "features", counted)
    data = {"data.train": str(tmp_path / "pairs.parquet"), "data.eval": None, "data.holdout": 0}
    siglip_jax.train("caption", tmp_path / "run", captioning | data | {"total_examples": 48})
    assert counts == [4]


def test_the_resamplers_gradient_is_the_same_in_any_layout(captioning):
    rng = np.random.default_rng(0)
    text = np.where(np.arange(8) <= rng.integers(8, size=(16, 1)), rng.integers(3, 250, (16, 8)), -1)
    batch = {
        "image": rng.integers(0, 256, (16, 16, 16, 3), np.uint8),
        "text": text,
        "key": np.zeros((16, 2), np.uint32),
    }

    def gradients(devices, **changes):
        config = resolve("caption", captioning | RESAMPLER | changes)
        hardware = Hardware(lambda fsdp: sharding.make_mesh(fsdp=fsdp, devices=jax.devices()[:devices]), 2**32)
        trainer = trainer_without_data(config, hardware)
        state, fixed = trainer.start(Blueprint(config).initial_params(trainer.mesh))
        state.trained["gated"]["0"]["gates"] += 0.5
        rows = jax.device_put(batch, sharding.row_sharding(trainer.mesh))
        values, found = jax.device_get(jax.jit(trainer.values_and_gradients)(state, fixed, rows, 1))
        return values["loss"], found

    plain, spread = gradients(1), gradients(4, **{"mesh.fsdp": 2, "microbatch_size": 2, "compute.remat": "full"})
    assert plain[1].keys() == {"projector", "gated"}
    assert all(np.any(leaf) for leaf in jax.tree.leaves(plain))
    assert spread[0] == pytest.approx(plain[0], rel=1e-5)
    assert_close(trees.by_name(spread[1]), trees.by_name(plain[1]))


def test_a_whole_model_can_be_trained_on_and_planned(captioner, captioning):
    config = resolve("caption", captioning | {"init_from": str(captioner), "caption.language_model": None})
    jax.tree.map(
        np.testing.assert_array_equal,
        trees.by_name(Blueprint(config).initial_params(sharding.make_mesh())),
        weights(captioner),
    )
    plan = siglip_jax.plan("caption", "v5e-4", captioning | {"caption.projector": "space_to_depth"})
    assert (plan["fits"], plan["trained_parameters"]) == (True, 4 * 32 * 32)


def test_generate_rescore_and_plot(siglip, captioner, trained, pairs, tmp_path):
    photo = pairs / "images/test-red-left-0.png"
    status, out, _ = siglip("generate", captioner, "--image", photo, "--max-new-tokens=8", "--json")
    model = siglip_jax.load(captioner)
    assert (status, json.loads(out)["answers"][0]["ids"][0]) == (
        0,
        model.logits([model.prepare(photo)])[0][-1].argmax(),
    )
    _, out, _ = siglip("rescore", trained, photo, "red left", "--generator", captioner, "--samples=4", "--json")
    ranked = json.loads(out)["captions"]
    assert 1 < len(ranked) <= 5
    expected = siglip_jax.load(trained).logits(photo, [row["caption"] for row in ranked])[0]
    np.testing.assert_allclose([row["logit"] for row in ranked], np.sort(expected)[::-1], atol=1e-4)
    _, out, _ = siglip(
        "plot",
        captioner,
        photo,
        "--image",
        photo,
        "--prompt",
        "<image> red? <image>",
        "--out",
        tmp_path / "a.png",
        "--json",
    )
    word, tokens = (
        model.params["decoder"]["tokens"][model.chat.encode_text(" red")[0]],
        model.projected(model.prepare(photo))[0],
    )
    cosines = tokens @ word / np.linalg.norm(tokens, axis=1) / np.linalg.norm(word)
    assert json.loads(out)["nearest"] == {"red": pytest.approx(1 - float(cosines.max()), abs=1e-5)}
    assert (json.loads(out)["num_image_tokens"], Image.open(tmp_path / "a.png").width) == (8, 1950)


def test_a_data_set_is_captioned_into_a_table_that_training_reads(siglip, captioner, pairs, tmp_path):
    photos, model = sorted(pairs.glob("images/test-*-left-0.png")), siglip_jax.load(captioner)
    expected = [answer.text for (answer,) in model.generate_batch(photos, max_new_tokens=8)]
    assert len(set(expected)) > 1
    (tmp_path / "set").mkdir()
    for photo in photos:
        shutil.copy(photo, tmp_path / "set")
    (tmp_path / "set/broken.png").write_bytes(b"?")
    for _ in range(2):  # The table lies among the pictures, and is not taken for their list.
        status, out, _ = siglip(
            "generate", captioner, tmp_path / "set", "--out", tmp_path / "set/c.parquet", "--max-new-tokens=8", "--json"
        )
        assert (status, len(json.loads(out)["skipped"])) == (0, 1)
    (tmp_path / "set").rename(tmp_path / "moved")
    rows = {"image": [photo.read_bytes() for photo in photos] * 2, "group": list(map(str, range(len(photos)))) * 2}
    siglip_jax.caption(model, write_table(tmp_path / "a.parquet", **rows), tmp_path / "b.parquet", max_new_tokens=8)
    for table in ("moved/c.parquet", "b.parquet"):
        records = list(TrainingSet(DataConfig(train=str(tmp_path / table))).parts[0].source)
        assert [(own.content(), *own.captions) for own in records] == list(zip(rows["image"], expected, strict=False))
    assert [record.group for record in records] == rows["group"][: len(photos)]
    for out, message in (("a.parquet", "is not replaced"), ("b.csv", "with .parquet")):
        with pytest.raises(siglip_jax.UserError, match=message):
            siglip_jax.caption(model, tmp_path / "moved", tmp_path / out)


def test_any_model_that_writes_text_can_caption_and_gets_a_seed_for_each_image(model, pairs, tmp_path):
    class Counter(siglip_jax.Model):
        def generate(self, images, prompt=None, *, seed=0):
            return [Answer(f"{prompt} {seed}", [], True, 0)]

        def generate_batch(self, images, prompts, *, seed):
            return [self.generate(own, prompts[n], seed=seed + n) for n, own in enumerate(images)]

    description = dataclasses.replace(model.description, family="counter")
    counter = Counter(description, None, {}, Compute.on(sharding.make_mesh(devices=jax.devices()[:1])))
    assert siglip_jax.generate(counter, [], "a", seed=3)[0].text == "a 3"
    siglip_jax.caption(counter, pairs / "train.jsonl", tmp_path / "a.parquet", "a", seed=3)
    assert pq.read_table(tmp_path / "a.parquet")["caption"].to_pylist() == [f"a {n}" for n in range(3, 51)]


def test_mistakes_get_one_message(siglip, captioner, captioning, trained, pairs, tmp_path):
    photo, train = pairs / "images/test-red-left-0.png", ["train", "caption", "--workdir", tmp_path, *flags(captioning)]
    for arguments, message in (
        (["generate", captioner, "--image", photo, "--prompt", "x" * 300], "306 tokens, 4 of them for images"),
        (["generate", captioner, "--image", tmp_path / "none.png"], "no such image"),
        (["generate", captioner, "--image", photo, "--samples=2"], "temperature 0"),
        (["generate", captioner, pairs / "test.jsonl"], "--out FILE.parquet"),
        (["export", captioner, "--out", tmp_path / "export"], "only SmolVLM"),
        (["generate", trained, "--image", photo], "is a dual encoder"),
        (["classify", captioner, photo, "--labels=a"], "is a vision-language model"),
        (["rescore", trained, photo, "a", "--samples=3"], "--generator"),
        ([*train, "--config.caption.merge=3"], "one of [1, 2]"),
        ([*train, "--config.caption.length=300"], "context of 256"),
        ([*train, f"--config.init_from={captioner}"], "--config.caption.language_model=None"),
    ):
        status, out, error = siglip(*arguments)
        assert (status, out) == (2, ""), arguments
        assert message in error
