import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from siglip_jax import UserError, VisionLanguageModel, load, trees
from siglip_jax.data.chat import BARE_TEMPLATE, Chat, ChatFormat
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.views import Cropping
from siglip_jax.inference import vlm as inference
from siglip_jax.models.architecture import ImageTower
from siglip_jax.models.compute import Compute
from siglip_jax.models.language import decoder
from siglip_jax.models.language.architecture import Decoder, Projector, Resampler, VlmArchitecture
from siglip_jax.models.language.generation import Sampler
from siglip_jax.models.language.masks import Positions
from siglip_jax.models.language.projectors import merge_patches
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.sharding import make_mesh
from siglip_jax.storage.description import Description
from tests.language.checkpoints import word_tokenizer

RNG = np.random.default_rng(0)
A, B, C = (Image.fromarray(RNG.integers(0, 256, (16, 16, 3), np.uint8)) for _ in range(3))
TOWER = ImageTower(width=16, depth=1, mlp_width=16, heads=2, resolution=16, patch_size=4)
LLAMA = Decoder(
    vocab_size=320,
    width=24,
    depth=2,
    mlp_width=32,
    heads=4,
    key_heads=2,
    head_width=8,
    context_length=40,
    query_scale=0.4,
)
GEMMA = dataclasses.replace(LLAMA, gemma_norms=True, local_layers=(0,), window=5)
RESAMPLER = Resampler(latents=3, depth=1, heads=2, head_width=4, every=1)
ARCHITECTURES = {
    "gemma3": VlmArchitecture(
        image=TOWER, projector=Projector(kind="gemma3", merge=2), decoder=GEMMA, bidirectional=True
    ),
    "flamingo": VlmArchitecture(image=TOWER, projector=Projector(kind="resampler", resampler=RESAMPLER), decoder=LLAMA),
    "paligemma": VlmArchitecture(
        image=TOWER,
        projector=Projector(kind="linear", merge=2),
        decoder=dataclasses.replace(GEMMA, gemma_version=2, attention_cap=1.0),
        prefix_lm=True,
    ),
}


def random_model(name, stop_ids=(2,)):
    architecture, form = ARCHITECTURES[name], ChatFormat(template=BARE_TEMPLATE, stop_ids=stop_ids)
    rng = np.random.default_rng(1)
    params = jax.tree.map(
        lambda x: np.float32(x + rng.normal(0, 0.3, x.shape)),
        jax.device_get(Vlm(architecture).draw_params(0)),
    )
    description = Description(
        family="vlm",
        architecture=architecture,
        preprocessing=Preprocessing(resolution=16),
        cropping=Cropping(),
        chat=form,
    )
    return VisionLanguageModel(
        description,
        Chat(word_tokenizer(), form),
        params,
        Compute.on(make_mesh(devices=jax.devices()[:1]), dtype="float32"),
    )


def logits(model, images, text="x<image>y<image>z"):
    return model.logits([model.prepare(images, text)])[0]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_cached_decoding_equals_a_full_pass_and_ends_with_the_context(name):
    model = random_model(name)
    prompt = model.prepare([A, B], "x<image>y<image>z")
    answer, twin = model.generate([A, B], "x<image>y<image>z", samples=2, temperature=1.0, top_k=1)
    assert answer == twin
    assert (len(prompt.ids) + len(answer.ids), answer.finished) == (40, False)
    assert len(set(answer.ids)) > 3
    view = np.r_[prompt.view, [1 if name == "flamingo" else -1] * len(answer.ids)]
    whole = model.logits([prompt._replace(ids=np.r_[prompt.ids, answer.ids], view=view)])[0]
    assert whole[len(prompt.ids) - 1 : -1].argmax(axis=1).tolist() == answer.ids


@pytest.mark.parametrize(("name", "second"), [("gemma3", 7), ("flamingo", 3)])
def test_an_image_changes_only_what_comes_from_it_on(name, second):
    model = random_model(name)
    change = np.abs(logits(model, [A, B]) - logits(model, [A, C])).max(axis=1)
    assert not change[:second].any()
    assert change[second:].min() > 1e-3


def test_closed_gates_leave_the_language_model_as_it_is():
    model = random_model("flamingo")
    fresh = model.module.draw_params(0)
    model.params = trees.merge(model.params, trees.select(fresh, lambda name: name.endswith("gates")))
    bare = Vlm(dataclasses.replace(ARCHITECTURES["flamingo"], projector=Projector(kind="mlp")), model.compute)
    expected = jax.jit(bare.apply)(
        {"params": model.params}, None, model.prepare([], "xyz").ids[None], np.full((1, 4), -1)
    )
    np.testing.assert_allclose(logits(model, [A, B]), expected[0], atol=1e-5)


@pytest.mark.parametrize("name", ["gemma3", "flamingo"])
def test_the_module_is_plain_flax_and_the_model_can_be_saved(name, tmp_path):
    model = random_model(name)
    prompt = model.prepare([A, B], "x<image>y<image>z")
    inputs = model.preprocess([A, B])[None], prompt.ids[None], prompt.view[None]
    np.testing.assert_allclose(
        jax.jit(model.module.apply)({"params": model.params}, *inputs)[0], logits(model, [A, B]), atol=1e-4
    )
    fresh = jax.jit(model.module.init)(jax.random.key(0), *inputs)["params"]
    first, second = (layer["mlp"]["up"]["kernel"] for layer in fresh["decoder"]["layers"].values())
    assert first.std() > 0.1 < np.abs(first - second).mean()
    changed = model.replace(params=fresh)
    np.testing.assert_allclose(logits(load(changed.save(tmp_path)), [A, B]), logits(changed, [A, B]), atol=1e-5)


def test_a_long_prompt_attends_in_pieces_with_the_same_result(monkeypatch):
    layer, x = (
        decoder.DecoderLayer(GEMMA, Compute(), is_local=True, bidirectional=True),
        np.float32(RNG.normal(size=(2, 19, 24))),
    )
    positions = Positions(
        np.maximum(np.arange(19) - [[0], [4]], -1), np.tile(np.r_[[-1] * 6, [0] * 8, [-1] * 5], (2, 1))
    )
    inputs = (
        {"params": random_model("gemma3").params["decoder"]["layers"]["0"]},
        x,
        decoder.Context(positions, positions),
    )
    with jax.default_matmul_precision("highest"):
        whole = jax.jit(lambda: layer.apply(*inputs)[0])()
        monkeypatch.setattr(decoder, "_QUERIES_AT_ONCE", 16)
        np.testing.assert_allclose(jax.jit(lambda: layer.apply(*inputs)[0])(), whole, atol=1e-5)


def test_samples_follow_their_seed_and_each_stops_by_itself():
    stops = tuple(range(0, 320, 8))
    model = random_model("gemma3", stops)
    first, again, other = (model.generate([A], "x", samples=6, temperature=2.0, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert len({len(answer.ids) for answer in first}) > 2
    assert all(
        not set(answer.ids[:-1]) & set(stops) and answer.finished == (answer.ids[-1] in stops) for answer in first
    )


def test_a_prefix_is_read_in_both_directions_and_an_answer_is_not():
    model = random_model("paligemma")
    prompt = model.prepare([A], "xy")
    whole = prompt._replace(ids=np.r_[prompt.ids, 7, 8], view=np.r_[prompt.view, -1, -1])
    variants = [whole._replace(ids=np.where(np.arange(9) == changed, 9, whole.ids)) for changed in (-1, 6, 8)]
    plain, other_question, other_answer = (model.logits([own])[0] for own in variants)
    assert np.abs(other_question - plain).max(axis=1).min() > 1e-4
    assert np.flatnonzero(np.abs(other_answer - plain).max(axis=1)).tolist() == [8]
    with pytest.raises(UserError, match="prefix"):
        model.module.apply({"params": model.params}, None, whole.ids[None], whole.view[None])


@pytest.mark.parametrize(("name", "devices"), [("paligemma", 2), pytest.param("flamingo", 1, marks=pytest.mark.slow)])
def test_a_batch_gives_each_prompt_the_samples_that_it_gets_alone(name, devices, monkeypatch):
    model, options = random_model(name, tuple(range(0, 320, 16))), {"samples": 2, "temperature": 1.0}
    images, prompts = [[A, B], [C], [], [B]], ["x<image>y<image>z", "x" * 30, "zy", "x"]
    alone = [model.generate(*own, seed=5 + n, **options) for n, own in enumerate(zip(images, prompts, strict=True))]
    assert len({len(answer.ids) for answers in alone for answer in answers}) > 3
    spread = dataclasses.replace(model, compute=Compute.on(make_mesh(devices=jax.devices()[:devices])))
    monkeypatch.setattr(inference, "_ROWS_AT_ONCE", 4 // devices)
    assert spread.generate_batch(images, prompts, seed=5, **options) == alone


def test_tokens_are_drawn_by_temperature_top_k_and_top_p():
    scores, keys = np.float32([0, 3, 1, 2, -1]), jax.random.split(jax.random.key(0), 8000)
    for sampler, kept in ((Sampler(2.0, 4, 1.0), [0, 1, 2, 3]), (Sampler(1.0, 50, 0.8), [1, 3])):
        frequencies = np.bincount(jax.jit(jax.vmap(sampler.choose, (None, 0)))(scores, keys), minlength=5) / len(keys)
        np.testing.assert_allclose(frequencies[kept], softmax(scores[kept] / sampler.temperature), atol=0.02)
        assert frequencies[kept].sum() == pytest.approx(1)


def test_patches_are_merged_on_the_grid():
    tokens = np.arange(16.0).reshape(1, 16, 1)
    assert merge_patches(tokens, Projector(kind="gemma3", merge=2)).ravel().tolist() == [2.5, 4.5, 10.5, 12.5]
    assert merge_patches(tokens, Projector(kind="space_to_depth", merge=2))[0, 1].tolist() == [2, 3, 6, 7]
