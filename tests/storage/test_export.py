import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import siglip_jax
from siglip_jax.models.architecture import Architecture, named_image_tower, named_text_tower
from siglip_jax.storage.huggingface.export import _format_for


@pytest.fixture(scope="module")
def original(trained, tmp_path_factory):
    return siglip_jax.export(trained, tmp_path_factory.mktemp("export") / "model")


@pytest.fixture
def exported(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_an_export_loads_again_whole_in_shards_or_from_a_bucket(exported, model, pairs, bucket):
    inputs = [pairs / "images/test-red-top-0.png"], ["Red, top!", "blue"]
    np.testing.assert_array_equal(
        siglip_jax.load(bucket.upload(exported, "model")).logits(*inputs), model.logits(*inputs)
    )
    tensors = safetensors.numpy.load_file(exported / "model.safetensors")
    shard_of = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        safetensors.numpy.save_file(
            {name: tensors[name] for name in tensors if shard_of[name] == shard}, exported / shard
        )
    (exported / "model.safetensors").unlink()
    (exported / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    np.testing.assert_array_equal(siglip_jax.load(exported).logits(*inputs), model.logits(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_model.head.bias": None}, r"lacks tensors.*text_model\.head\.bias"),
        ({"decoder.weight": np.zeros(3, np.float32)}, r"no place for: decoder\.weight"),
        ({"text_model.head.bias": np.zeros(3, np.float32)}, r"other shapes.*\(3,\), not \(32,\)"),
    ],
)
def test_a_missing_left_over_or_misshapen_tensor_is_an_error(exported, change, message):
    tensors = safetensors.numpy.load_file(exported / "model.safetensors") | change
    safetensors.numpy.save_file(
        {name: value for name, value in tensors.items() if value is not None}, exported / "model.safetensors"
    )
    with pytest.raises(siglip_jax.UserError, match=message):
        siglip_jax.load(exported)


def test_pickles_and_other_models_are_refused(exported):
    (exported / "model.safetensors").rename(exported / "pytorch_model.bin")
    with pytest.raises(siglip_jax.UserError, match="Pickled weights"):
        siglip_jax.load(exported)
    (exported / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(siglip_jax.UserError, match=r"'bert'.*Supported: SigLIP"):
        siglip_jax.load(exported)


def test_export_overwrites_nothing(trained, exported):
    with pytest.raises(siglip_jax.UserError, match="not empty"):
        siglip_jax.export(trained, exported)


def test_an_architecture_that_the_format_cannot_hold_is_refused_with_the_reason():
    shape = Architecture(image=named_image_tower("mini", "clip"), text=named_text_tower("mini", "clip"), embed_dim=8)
    with pytest.raises(siglip_jax.UserError, match="clip, needs: no bias"):
        _format_for(shape)
