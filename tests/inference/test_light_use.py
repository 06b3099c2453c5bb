"""What keeps a small job small."""

import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import siglip_jax
from siglip_jax.inference import dual_encoder
from siglip_jax.sharding import make_mesh, replicated
from siglip_jax.storage.tensor_files import TensorFile, empty_for_device


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_part_of_a_tensor_is_read_transposed_into_memory_that_the_device_takes_over(tmp_path, dtype):
    tensor = np.random.default_rng(0).standard_normal((450, 700)).astype(dtype)
    safetensors.numpy.save_file({"a": tensor[0], "b": tensor}, tmp_path / "t.safetensors")
    array = empty_for_device(jax.ShapeDtypeStruct((700, 300), np.float32))
    TensorFile(epath.Path(tmp_path / "t.safetensors")).read_into("b", array.T, first=100 * 700)
    np.testing.assert_array_equal(array, tensor[100:400].T.astype(np.float32))
    placed = jax.device_put(array, replicated(make_mesh(devices=jax.devices()[:1])))
    assert placed.unsafe_buffer_pointer() == array.ctypes.data


def test_a_large_tower_takes_a_few_inputs_without_padding(trained, model, monkeypatch):
    texts, passes, encode = [f"red {'top ' * n}" for n in range(7)], [], dual_encoder._encode
    expected = model.encode_texts(texts)
    monkeypatch.setattr(dual_encoder.DualEncoderModel, "rows_per_device", lambda *_: 6)
    monkeypatch.setattr(dual_encoder, "_encode", lambda *given: passes.append(len(given[-1])) or encode(*given))
    alone = siglip_jax.load(trained, towers=["text"], mesh=make_mesh(devices=jax.devices()[:1]))
    for count in (2, 7):
        np.testing.assert_allclose(alone.encode_texts(texts[:count]), expected[:count], atol=1e-6)
    assert passes == [1, 1, 6, 6]


@pytest.mark.slow
def test_using_an_export_imports_nothing_of_training(trained, pairs, tmp_path):
    folder, photo = siglip_jax.export(trained, tmp_path / "model"), pairs / "images/test-red-top-0.png"
    code = f"import sys, siglip_jax; siglip_jax.classify('{folder}', '{photo}', ['red']); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"orbax", "grain", "optax", "scipy.special", "matplotlib"} & set(imported)
