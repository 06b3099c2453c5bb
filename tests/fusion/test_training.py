import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import siglip_jax
from siglip_jax import UserError, sharding, trees
from siglip_jax.config.loading import resolve
from siglip_jax.experiments.planning import trainer_without_data
from siglip_jax.losses.mining import hard_negatives
from siglip_jax.models.layers import fold_keys
from siglip_jax.storage.stored_model import InMemory
from siglip_jax.tasks.blip import _MINING
from siglip_jax.training.sizing import Hardware
from tests.samples import TINY, flags, read_jsonl
from tests.training.test_step import BATCH, assert_close

SHALLOW = {"model.image.depth": 1, "model.text.depth": 1}


def make_trainer(devices=1, **changes):
    hardware = Hardware(lambda fsdp: sharding.make_mesh(fsdp=fsdp, devices=jax.devices()[:devices]), 2**32)
    return trainer_without_data(resolve("blip_emoji", TINY | SHALLOW | changes), hardware)


def stirred_params(trainer):
    """The heads start at zero, and would pass no gradient on."""
    rng = np.random.default_rng(0)
    params = trainer.objective.initial_params(trainer.mesh)
    return jax.tree.map(
        lambda x: jax.device_put(x + 0.05 * rng.standard_normal(x.shape, np.float32), x.sharding), params
    )


def values_and_gradients(trainer):
    batch = jax.device_put(BATCH, sharding.row_sharding(trainer.mesh))
    values, found = jax.jit(trainer.values_and_gradients)(*trainer.start(stirred_params(trainer)), batch, 3)
    return jax.tree.map(float, values), trees.by_name(jax.device_get(found))


def test_the_matching_loss_is_the_cross_entropy_of_the_models_own_match_logits():
    trainer = make_trainer()
    params, module, ids = stirred_params(trainer), trainer.objective.module(trainer.compute), BATCH["text"]

    @jax.jit
    def run(params):
        model, pixels = module.bind({"params": params}), BATCH["image"] / 127.5 - 1
        images, texts, out = model(pixels, ids)
        duplicates, keys = (BATCH["image_keys"], BATCH["text_keys"]), fold_keys(BATCH["key"], _MINING)
        drawn = hard_negatives(images, texts, out["scale"], np.arange(24)[:, None], keys, duplicates=duplicates)
        values = trainer.loss.in_one_pass(
            siglip_jax.Context(module, params, trainer.compute, batch=jax.device_put(BATCH))
        )
        return values, drawn, model.match_logits(model.read_images(pixels), np.tile(ids, (24, 1, 1)))

    (loss, values), drawn, logits = jax.device_get(run(params))
    matches = 1 / (1 + np.exp(-logits.astype(np.float64)))
    wrong = drawn.weights * np.log1p(-np.take_along_axis(matches, drawn.ids[..., 0], axis=1))
    assert values["matching"] == pytest.approx(-(np.log(matches.diagonal()).sum() + wrong.sum()) / 72, rel=1e-5)
    assert loss == pytest.approx(values["sigmoid"] + values["matching"] + values["caption"])


def test_every_gradient_is_the_same_with_another_mesh_microbatch_and_tile():
    common = {"model.text.dropout": 0.1, "loss.initial_bias": -1.0}
    plain, expected = values_and_gradients(make_trainer(**common))
    values, found = values_and_gradients(
        make_trainer(4, **common, **{"microbatch_size": 2, "mesh.fsdp": 2, "loss.tile_size": 4})
    )
    assert values == pytest.approx(plain, rel=1e-5)
    assert np.abs(found["fusion/blocks/cross_attention/key/kernel"]).max() > 1e-4
    assert_close(found, expected)


@pytest.fixture(scope="module")
def settings(tiny):
    shapes = {name: value for name, value in tiny.items() if name.startswith(("model.", "data."))}
    return shapes | SHALLOW | {"batch_size": 24, "total_examples": 24 * 150, "checkpoint_every": 146, "log_every": 1}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    """On one device."""
    folder = tmp_path_factory.mktemp("blip-run")
    command = sys.executable, "-m", "siglip_jax", "train", "blip_emoji", "--workdir", folder, *flags(settings)
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, check=True)
    return folder


@pytest.mark.slow
def test_a_run_matches_captions_and_serves_as_a_dual_encoder(run, pairs, tmp_path, siglip):
    rows = read_jsonl(pairs / "test.jsonl")[::2]
    pictures, captions = [pairs / row["image"] for row in rows], [row["caption"] for row in rows]
    model = siglip_jax.load(siglip_jax.load(run).save(tmp_path / "saved"))
    assert np.mean(model.match(pictures, captions).argmax(axis=1) == np.arange(12)) > 0.9
    written = [answer.text for (answer,) in model.generate_batch(pictures)]
    assert np.mean([set(right.split()) <= set(own.split()) for own, right in zip(written, captions, strict=True)]) > 0.8
    assert siglip_jax.classify(model, pictures[4], captions, templates=["{}"])[0][0].text == captions[4]
    status, output, _ = siglip("eval", run, "--rerank", run, "--rerank-top", 4, "--json")
    assert (status, json.loads(output)["reranked_text_to_image_recall@1"] > 0.9) == (0, True)


@pytest.mark.slow
def test_a_run_resumed_on_eight_devices_with_microbatches_from_the_host_goes_on_as_it_would_have(
    run, settings, tmp_path
):
    shutil.copytree(run, copy := tmp_path / "run")
    shutil.rmtree(copy / "checkpoints" / "150")
    siglip_jax.train("blip_emoji", copy, settings | {"microbatch_size": 1, "compute.feed": "microbatch"})
    ours, theirs = ([row for row in read_jsonl(own / "metrics.jsonl") if row["step"] > 146] for own in (copy, run))
    assert len(ours) == 4 and ours[0]["examples_per_second"] != theirs[0]["examples_per_second"]
    for name in ("matching", "caption", "grad_norm"):
        assert [row[name] for row in ours] == pytest.approx([row[name] for row in theirs], rel=1e-3)


@pytest.mark.slow
def test_on_a_trained_dual_encoder_matching_starts_from_its_logits(run, settings, pairs, tmp_path):
    def first_model(start):
        trainer = make_trainer(init_from=str(start))
        task = trainer.objective
        return siglip_jax.load(InMemory(task.description, task.tokenizer, task.initial_params(trainer.mesh)))

    trained, picture, texts = siglip_jax.load(run), pairs / "images/test-red-top-0.png", ["red top", "blue top"]
    towers = siglip_jax.load(siglip_jax.export(trained, tmp_path / "siglip"))
    np.testing.assert_allclose(
        first_model(towers.reference).match_logits(picture, texts), trained.logits(picture, texts), atol=1e-4
    )
    np.testing.assert_array_equal(
        first_model(run).params["fusion"]["head"]["kernel"], trained.params["fusion"]["head"]["kernel"]
    )


def test_what_no_task_can_train_is_refused(blip):
    with pytest.raises(UserError, match="does not read blip"):
        siglip_jax.build("emoji", {"blip.fusion_depth": 2})
    with pytest.raises(UserError, match="is a BERT"):
        siglip_jax.build("blip_emoji", {"init_from": blip.reference})
    with pytest.raises(UserError, match="precomputed embeddings"):
        siglip_jax.build("blip_emoji", {"data.assumed_embedding_dim": 8})
