import json
import shutil

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image

import siglip_jax
from siglip_jax import Preprocessing, UserError, patches
from siglip_jax.config.loading import resolve
from siglip_jax.config.stages import Stages
from siglip_jax.inference import dual_encoder
from siglip_jax.models.positions import naflex_weights
from tests.samples import read_jsonl

SMALL = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8))
PICTURES = [SMALL.resize(size, Image.Resampling.BICUBIC) for size in ((900, 31), (40, 333), (1, 1), (3, 2), (64, 48))]
TEXTS = ["red left", "A Blue dot, top"]
NAFLEX = {"model.image.max_patches": 9, "patch_budgets": (4, 12), "checkpoint_every": 2, "eval.every": None}


@pytest.mark.parametrize(
    ("size", "small", "large"),
    [
        ((480, 640), (224, 288), (432, 576)),
        ((100, 3000), (48, 1360), (96, 2720)),
        ((10, 10_000), (16, 4096), (16, 16_000)),
        ((1, 1), (112, 112), (112, 112)),
    ],
)
def test_sizes_are_those_of_transformers(size, small, large):
    assert [tuple(16 * side for side in patches.fitted_grid(*size, 16, budget)) for budget in (256, 1024)] == [
        small,
        large,
    ]


@hypothesis.given(st.integers(1, 3000), st.integers(1, 300), st.integers(1, 600))
def test_a_packed_picture_keeps_to_its_budget_and_loses_nothing(width, height, budget):
    preprocessing, picture = Preprocessing(resolution=8).with_budget(budget, 2), SMALL.resize((width, height))
    packed = preprocessing.pixels(picture)
    assert packed.shape == preprocessing.shape
    np.testing.assert_array_equal(preprocessing.as_picture(packed), preprocessing.fit(picture))


def test_positions_are_resized_as_jax_resizes_an_image():
    table = np.random.default_rng(0).normal(size=(5, 5, 3)).astype(np.float32)
    for rows, columns in ((1, 23), (12, 2), (5, 5), (3, 7)):
        weights = naflex_weights(np.tile(np.float32([rows, columns]), (1, 30, 1)), 5)[0, : rows * columns]
        expected = jax.image.resize(table, (rows, columns, 3), "bilinear", antialias=True)
        np.testing.assert_allclose(weights @ table.reshape(25, 3), expected.reshape(-1, 3), atol=1e-5)


def test_a_budget_is_drawn_for_each_batch_by_the_seed():
    def draws(seed, steps):
        stages = Stages(
            resolve("emoji", NAFLEX | {"seed": seed, "stages": [{"until": 128 * 5, "max_patches": 2}]}), steps
        )
        assert stages.at(128 * 7) == stages.at(128 * 8 - 1)
        return [stages.at(128 * step).max_patches for step in range(205)]

    assert draws(0, 205) == draws(0, 999) != draws(1, 205)
    assert draws(0, 205)[:5] == [2] * 5
    assert 75 < draws(0, 205).count(4) < 125


@pytest.fixture(scope="module")
def naflex(tiny, trained, tmp_path_factory):
    """A fixed-resolution model, carried on."""
    folder = tmp_path_factory.mktemp("naflex")
    siglip_jax.train("emoji", folder, tiny | NAFLEX | {"init_from": str(trained), "data.augment.min_crop_area": 0.8})
    return folder


def test_a_square_picture_at_the_old_number_of_patches_starts_as_in_the_fixed_model(tiny, trained, tmp_path):
    still = tiny | {"init_from": str(trained), "total_examples": 24, "optimizer.learning_rate": 0, "data.eval": None}
    siglip_jax.train("emoji", tmp_path, still | {"model.image.max_patches": 5})
    square = [SMALL.resize((50, 50))]
    np.testing.assert_allclose(*(siglip_jax.load(run).logits(square, TEXTS) for run in (tmp_path, trained)), atol=1e-4)


def test_all_shapes_share_one_program_and_padding_changes_nothing(naflex):
    model = siglip_jax.load(naflex, batch_size=1)
    alone, programs = [model.encode_images(PICTURES[0])], dual_encoder._encode._cache_size()
    alone += [model.encode_images(picture) for picture in PICTURES[1:]]
    assert dual_encoder._encode._cache_size() == programs
    padded = np.pad(model.preprocess(PICTURES), ((0, 0), (0, 6), (0, 0)))
    padded[:, 9:, :-2] = 7
    np.testing.assert_allclose(
        jax.jit(model.module.apply)({"params": model.params}, padded)[0], np.concatenate(alone), atol=2e-6
    )


def test_every_command_takes_it_and_its_budget_can_be_changed(naflex, trained, pairs, siglip, tmp_path):
    model, out, data = f"{naflex}#max_patches=20", tmp_path / "e.parquet", pairs / "test.jsonl"
    photo = pairs / "images/test-red-left-0.png"
    assert siglip_jax.load(model).preprocess(PICTURES).shape == (5, 20, 3 * 64 + 2)
    for command in (
        ("classify", model, photo, "--labels", "red,blue", "--template", "{}"),
        ("eval", model, "--retrieval", data),
        ("embed", model, data, "--out", out),
        ("score", model, data, "--out", tmp_path / "s.parquet"),
        ("plot", model, data, "--out", tmp_path / "p.png"),
        ("data", "check", data, "--model", model, "--out", tmp_path / "c.png"),
        ("export", model, "--out", tmp_path / "exported"),
    ):
        assert siglip(*command)[0] == 0, command
    assert siglip_jax.search(out, image=photo, top=1)[0].score == pytest.approx(1, abs=1e-5)
    with pytest.raises(UserError, match="another model"):
        siglip_jax.search(out, image=photo, model=naflex)
    np.testing.assert_allclose(
        *(siglip_jax.load(own).logits(PICTURES, TEXTS) for own in (model, tmp_path / "exported")), atol=1e-5
    )
    for wrong, cause in ((f"{trained}#max_patches=9", "fixed resolution"), (f"{naflex}#max_patches=0", "whole number")):
        with pytest.raises(UserError, match=cause):
            siglip_jax.load(wrong)
    with pytest.raises(UserError, match="NaFlex"):
        siglip_jax.export(naflex, tmp_path / "other", format="open_clip")


@pytest.mark.slow
def test_a_run_with_drawn_budgets_resumes_on_another_layout(naflex, tmp_path):
    run = shutil.copytree(naflex, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    siglip_jax.resume(run, {"microbatch_size": 1, "mesh.fsdp": 2})
    ours, theirs = ([row["loss"] for row in read_jsonl(folder / "metrics.jsonl")] for folder in (run, naflex))
    assert ours == pytest.approx(theirs, rel=1e-4)


def logits_in_transformers(folder, processor=None, **options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(folder)
    processor = processor or transformers.AutoProcessor.from_pretrained(folder)
    length = model.config.text_config.max_position_embeddings
    inputs = processor(
        text=TEXTS,
        images=PICTURES,
        padding="max_length",
        max_length=length,
        truncation=True,
        return_tensors="pt",
        **options,
    )
    with torch.no_grad():
        return model(**inputs).logits_per_image.numpy()


@pytest.mark.parity
def test_a_checkpoint_of_transformers_gives_its_logits(model, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = tower | {"vocab_size": 320, "max_position_embeddings": 8, "bos_token_id": None, "eos_token_id": 1}
    theirs = transformers.Siglip2Model(
        transformers.Siglip2Config(text_config=text, vision_config=tower | {"num_patches": 36})
    )
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        theirs.logit_scale.fill_(2.5)
    theirs.save_pretrained(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model.tokenizer.definition, pad_token="<pad>", model_input_names=["input_ids"]
    )
    processor = transformers.Siglip2Processor(transformers.Siglip2ImageProcessorPil(max_num_patches=50), tokenizer)
    processor.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "siglip2"
    for reference, budget in ((tmp_path, 50), (f"{tmp_path}#max_patches=300", 300)):
        expected = logits_in_transformers(tmp_path, processor, max_num_patches=budget)
        np.testing.assert_allclose(siglip_jax.load(reference).logits(PICTURES, TEXTS), expected, atol=1e-4)


@pytest.mark.parity
def test_an_export_with_siglip_2s_tokenizer_gives_its_logits_in_transformers(tiny, tmp_path):
    changes = {"tokenizer": "google/siglip2-base-patch16-224", "model.text.vocab_size": None, "data.eval": None}
    siglip_jax.train("emoji", tmp_path / "run", tiny | changes | {"model.image.max_patches": 7, "total_examples": 24})
    expected = logits_in_transformers(siglip_jax.export(tmp_path / "run", tmp_path / "out"))
    np.testing.assert_allclose(siglip_jax.load(tmp_path / "run").logits(PICTURES, TEXTS), expected, atol=1e-4)
    assert "auto_map" not in (tmp_path / "out/tokenizer_config.json").read_text()


@pytest.mark.parity
def test_an_export_gives_its_logits_in_transformers(naflex, tmp_path):
    expected = logits_in_transformers(siglip_jax.export(naflex, tmp_path / "out"))
    np.testing.assert_allclose(siglip_jax.load(naflex).logits(PICTURES, TEXTS), expected, atol=1e-4)
