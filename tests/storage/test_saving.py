import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import siglip_jax
from siglip_jax import UserError
from siglip_jax.storage.saved_model import FILE

TEXTS = ["red left", "blue top"]


@pytest.fixture
def photo(pairs):
    return pairs / "images/test-red-left-0.png"


def with_noise(params, part):
    rng = np.random.default_rng(0)
    return params | {part: jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape), jax.device_get(params[part]))}


def test_the_module_gives_what_the_model_does(model, photo):
    images, texts, out = model.module.apply({"params": model.params}, model.preprocess(photo), model.tokenize(TEXTS))
    np.testing.assert_allclose(out["scale"] * images @ texts.T + out["bias"], model.logits(photo, TEXTS), atol=1e-4)
    assert (out["image_tokens"].shape, out["text_tokens"].shape) == ((1, 4, 32), (2, 8, 32))


def test_changed_weights_are_a_model_that_saves_and_exports(siglip, model, trained, photo, tmp_path, bucket):
    tuned = model.replace(params=with_noise(model.params, "image"))
    logits = tuned.logits(photo, TEXTS)
    assert np.abs(logits - model.logits(photo, TEXTS)).max() > 0.01
    assert tuned.image_fingerprint != model.image_fingerprint
    model.save(tmp_path / "saved")  # To be replaced.
    for stored in (
        tuned.save(tmp_path / "saved"),
        tuned.save("gs://bucket/saved"),
        siglip_jax.export(tuned, tmp_path / "hf"),
    ):
        again = siglip_jax.load(stored)
        np.testing.assert_allclose(again.logits(photo, TEXTS), logits, atol=1e-5)
        assert again.image_fingerprint == tuned.image_fingerprint
    assert siglip("classify", tmp_path / "saved", photo, "--labels=a,b")[0] == 0
    assert siglip_jax.evaluate(tuned).keys() == siglip_jax.evaluate(trained).keys()


def test_a_tower_that_was_not_loaded_is_saved_too(trained, model, photo, tmp_path):
    text_only = siglip_jax.load(trained, towers=["text"])
    text_only.replace(params=with_noise(text_only.params, "text")).save(tmp_path)
    expected = model.replace(params=with_noise(model.params, "text")).logits(photo, TEXTS)
    np.testing.assert_allclose(siglip_jax.load(tmp_path).logits(photo, TEXTS), expected, atol=1e-5)


def test_embeddings_from_a_changed_text_tower_do_not_name_the_model_it_came_from(model, pairs, tmp_path):
    tuned = model.replace(params=with_noise(model.params, "text"))
    siglip_jax.embed(tuned, pairs / "test.jsonl", tmp_path / "a.parquet")
    with pytest.raises(UserError, match="does not record the model"):
        siglip_jax.search(tmp_path / "a.parquet", "red left")
    vectors = np.stack(pq.read_table(tmp_path / "a.parquet")["embedding"].to_pylist())
    best = siglip_jax.search(tmp_path / "a.parquet", "red left", model=tuned)[0]
    assert best.score == pytest.approx((vectors @ tuned.encode_texts("red left")[0]).max(), abs=1e-5)


def test_wrong_params_other_peoples_folders_and_damage_are_refused(model, trained, tmp_path):
    for params, message in (
        ({"params": model.params}, "names that this model lacks: params/"),
        (model.params | {"text": {}}, "lack: text/"),
        (model.params | {"bias": np.zeros(2)}, r"bias \(2,\), not \(\)"),
    ):
        with pytest.raises(UserError, match=message):
            model.replace(params=params)
    with pytest.raises(UserError, match="not empty"):
        model.save(trained)
    path = model.save(tmp_path) / FILE
    whole = path.read_bytes()
    for content, message in (
        (whole[:-1] + bytes([whole[-1] ^ 1]), "not as it was saved"),
        (whole[:-8], "damaged or incomplete"),
        (whole.replace(b'format_version\\": 2', b'format_version\\": 9'), "newer siglip-jax"),
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            siglip_jax.load(tmp_path)
