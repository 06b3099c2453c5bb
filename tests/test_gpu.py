"""What only a GPU shows: TF32, bfloat16 and cuDNN's attention. Run `JAX_PLATFORMS=cuda pytest -n 0 -m gpu`."""

import dataclasses
import functools
import shutil

import jax
import numpy as np
import pytest

import siglip_jax
from siglip_jax import sharding
from siglip_jax.models import layers
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.storage.run_folder import RunFolder
from tests.language.checkpoints import write_llama
from tests.losses import test_losses as losses
from tests.models import test_towers as towers
from tests.samples import read_jsonl

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("name", losses.LOSSES)
def test_the_losses_are_exact_at_a_large_scale(name, precision):
    losses.assert_equals_dense(
        name, (*losses.pairs(512), *losses.scalars(name, 117.0)), tile_size=256, precision=precision
    )


@pytest.mark.parametrize(("tokens", "causal"), [(197, False), (49, False), (77, True)])
def test_cudnn_has_the_right_gradient_at_an_odd_length(tokens, causal):
    *parts, cotangent = jax.random.normal(jax.random.key(0), (4, 3, tokens, 2, 64), "bfloat16")

    def results(attend, dtype):
        mixed, backward = jax.vjp(attend, *(part.astype(dtype) for part in parts))
        return mixed, *backward(cotangent.astype(dtype))

    fused = functools.partial(layers.attend_fused, causal=causal, compute=Compute())
    exact = results(functools.partial(jax.nn.dot_product_attention, is_causal=causal), "float32")
    for ours, theirs in zip(jax.jit(lambda: results(fused, "bfloat16"))(), exact, strict=True):
        assert np.linalg.norm(np.float32(ours) - theirs) < 0.006 * np.linalg.norm(theirs)


def test_float32_is_exact_and_cudnn_in_bfloat16_is_close_with_its_gradient():
    shape, fused = towers.architecture(style="clip"), Compute.on(sharding.make_mesh(devices=jax.devices()[:1]))
    assert fused.fused_attention
    fused = dataclasses.replace(fused, residual_dtype="bfloat16")
    params, cotangent = towers.noisy_params(DualEncoder(shape)), towers.RNG.normal(size=(3, 64))

    def run(compute):
        def loss(params):
            embeddings = DualEncoder(shape, compute).bind({"params": params}).encode("text", towers.IDS)
            return (embeddings * cotangent).sum(), embeddings

        gradient, embeddings = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params))
        return embeddings, np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])

    exact, rough = run(dataclasses.replace(fused, dtype="float32", fused_attention=False)), run(fused)
    np.testing.assert_allclose(exact[0], towers.textbook(shape.text, params["text"], towers.IDS), atol=3e-6)
    for ours, theirs in zip(rough, exact, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


def test_a_run_learns_and_resumes(trained, tmp_path):
    rows = read_jsonl(trained / "metrics.jsonl")
    assert rows[-1]["text_to_image_recall@1"] > 0.9
    shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/160")
    assert siglip_jax.train(RunFolder(trained).config, tmp_path / "run").loss == pytest.approx(
        rows[-1]["loss"], rel=0.02
    )


def test_stages_a_teacher_and_muon_run_in_microbatches(trained, tiny, tmp_path):
    recipe = {
        "stages": [{"until": 0.5, "resolution": 8, "text_length": 4}],
        "drop_patches": 0.25,
        "microbatch_size": 12,
    }
    recipe |= {"distill.teacher": str(trained), "optimizer.name": "muon", "total_examples": 24 * 80, "data.eval": None}
    siglip_jax.train("emoji", tmp_path, tiny | recipe)
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert rows[-1]["distill"] < rows[0]["distill"] / 2


def test_a_projector_learns_and_generates(trained, pairs, tmp_path):
    data = {"data.train": str(pairs / "train.jsonl"), "data.eval": str(pairs / "test.jsonl")}
    models = {"init_from": str(trained), "caption.language_model": str(write_llama(tmp_path))}
    sizes = {"total_examples": 16 * 120, "caption.length": 8, "optimizer.learning_rate": 0.02}
    scores = siglip_jax.train("caption", tmp_path / "run", data | models | sizes).scores
    assert scores["caption_loss"] < scores["shuffled_caption_loss"] - 0.5
    model, photo = siglip_jax.load(tmp_path / "run"), pairs / "images/test-red-left-0.png"
    assert model.generate(photo, max_new_tokens=8)[0].ids[0] == model.logits([model.prepare(photo)])[0][-1].argmax()
