import re
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import siglip_jax
from siglip_jax import sharding
from siglip_jax.storage import checkpoints
from siglip_jax.storage.models import open_model
from siglip_jax.storage.run_folder import RunFolder
from tests.samples import read_jsonl


@given(st.integers(0, 16 * 24 - 1), st.integers(0, 31))
def test_a_checksum_sees_any_bit_and_no_sharding(index, bit):
    values = np.random.default_rng(0).normal(size=(16, 24)).astype(np.float32)
    whole = checkpoints.checksums({"a": values})
    assert checkpoints.checksums({"a": jax.device_put(values, sharding.row_sharding(sharding.make_mesh()))}) == whole
    assert checkpoints.checksums({"a": values[::-1]}) != whole
    values.reshape(-1).view(np.uint32)[index] ^= 1 << bit
    assert checkpoints.checksums({"a": values}) != whole


@pytest.mark.parametrize("on_the_host", [0, 2**23])
def test_checksums_are_those_that_format_3_stored(on_the_host, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SUMMED_ON_THE_HOST", on_the_host)
    values = np.arange(24).reshape(2, 3, 4)
    arrays = {"a": values.astype(np.float32), "b": values.T.astype(jax.numpy.bfloat16), "c": values > 5}
    assert checkpoints.checksums(arrays | {"d": np.int32(-7)}) == {
        "a": 4155764939,
        "b": 3134429329,
        "c": 1497078839,
        "d": 214441827,
    }


@pytest.fixture(scope="module")
def settings(tiny):
    return tiny | {"checkpoint_every": 1, "keep_checkpoints": 2, "total_examples": 24 * 5, "data.eval": None}


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    return RunFolder(siglip_jax.train("emoji", tmp_path_factory.mktemp("finished"), settings).workdir)


def edit(path, change):
    content = bytearray(path.read_bytes())
    change(content, len(content) // 2)
    path.write_bytes(content)


def damage(folder):
    for path in folder.glob("ocdbt.process_0/d/*"):
        # One bit might fall on bytes that nothing reads, since the files' layout differs from run to run.
        edit(path, lambda content, _: [flip(content, at) for at in range(0, len(content), 101)])


def flip(content, at):
    content[at] ^= 1


def blank(content, at):
    content[at : at + 4096] = bytes(4096)


def cut(content, at):
    del content[at:]


@pytest.mark.parametrize("change", [flip, blank, cut])
def test_damage_to_any_file_is_named_or_does_no_harm(finished, tmp_path, change):
    def weights(run):
        stored = open_model(run)
        return stored.read_to_host(stored.shapes)

    run, expected, messages = shutil.copytree(finished.path, tmp_path / "run"), weights(finished.path), []
    for path in (path for path in run.glob("checkpoints/5/[cp]*/**/*") if path.is_file()):
        whole = path.read_bytes()
        edit(path, change)
        try:
            jax.tree.map(np.testing.assert_array_equal, weights(run), expected)
        except siglip_jax.UserError as error:
            messages.append(str(error))
        path.write_bytes(whole)
    assert len(messages) > 3
    assert all(re.search(r"(?s)checkpoints/5 is damaged.*run@4", message) for message in messages)


def test_a_resume_falls_back_past_damage_and_deletes_nothing(finished, settings, tmp_path):
    run = shutil.copytree(finished.path, tmp_path / "run")
    damage(run / "checkpoints/5/optimizer")
    siglip_jax.train("emoji", run, settings)
    assert [row["loss"] for row in read_jsonl(run / "metrics.jsonl")] == [row["loss"] for row in finished.rows()]
    assert siglip_jax.load(run).image_fingerprint == siglip_jax.load(finished.path).image_fingerprint
    assert len(list((run / "damaged").iterdir())) == 1
    for step in (4, 5):
        damage(run / f"checkpoints/{step}/params")
    with pytest.raises(siglip_jax.UserError, match="checkpoints/4 is damaged"):
        siglip_jax.train("emoji", run, settings)
    assert RunFolder(run).steps == [4, 5]


def test_the_checkpoint_behind_an_embedding_file_is_not_pruned(finished, settings, pairs, tmp_path):
    run = shutil.copytree(finished.path, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/5")
    siglip_jax.embed(run, pairs / "test.jsonl", tmp_path / "e.parquet")
    before = siglip_jax.search(tmp_path / "e.parquet", "red")
    siglip_jax.train("emoji", run, settings | {"keep_checkpoints": 1})
    assert siglip_jax.search(tmp_path / "e.parquet", "red") == before
    assert RunFolder(run).steps == [4, 5]


def test_a_resume_notices_any_edit_of_the_data_and_no_move(finished, settings, pairs, tmp_path, bucket):
    run, data = shutil.copytree(finished.path, tmp_path / "run"), shutil.copytree(pairs, tmp_path / "data")
    siglip_jax.train("emoji", run, settings | {"data.train": f"{bucket.upload(data, 'moved')}/train.jsonl"})
    # Not among the pictures that the fingerprint samples, and of the same size as before.
    edit(data / "images/train-red-right-0.png", flip)
    with pytest.raises(siglip_jax.UserError, match="other data"):
        siglip_jax.train("emoji", run, settings | {"data.train": str(data / "train.jsonl")})
