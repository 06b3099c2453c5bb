import shutil

import jax
import numpy as np
import pytest

import siglip_jax
from tests.samples import read_jsonl

pytestmark = pytest.mark.slow


def assert_same(first, second):
    for item in ("params", "optimizer"):
        jax.tree.map(np.testing.assert_array_equal, *(siglip_jax.read_checkpoint(own, item) for own in (first, second)))


def test_a_run_made_longer_ends_as_one_that_was_long_and_the_short_one_is_kept(tiny, tmp_path):
    recipe = tiny | {"optimizer.schedule": "wsd", "optimizer.cooldown": 0.25, "keep_checkpoints": 1}
    short = recipe | {"total_examples": 24 * 8, "optimizer.warmup": 0.25}
    siglip_jax.train("emoji", tmp_path / "run", short)
    shutil.copytree(tmp_path / "run", tmp_path / "short")
    siglip_jax.resume(tmp_path / "run", {"total_examples": 24 * 12})
    # The first command, with only its length changed, extends it too.
    siglip_jax.train("emoji", tmp_path / "run", short | {"total_examples": 24 * 16})
    siglip_jax.train("emoji", tmp_path / "long", recipe | {"total_examples": 24 * 16, "optimizer.warmup": 48})
    assert_same(tmp_path / "run", tmp_path / "long")
    assert_same(tmp_path / "run/shorter/8", tmp_path / "short")
    ours, theirs = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("run", "long"))
    assert [row["loss"] for row in ours] == [row["loss"] for row in theirs]
    assert siglip_jax.load(f"{tmp_path}/run@best").scale
    with pytest.raises(siglip_jax.UserError, match="total_examples"):
        siglip_jax.resume(tmp_path / "run", {"total_examples": 24 * 12})
    with pytest.raises(siglip_jax.UserError, match="learning_rate"):
        siglip_jax.resume(tmp_path / "run", {"total_examples": 24 * 20, "optimizer.learning_rate": 1})
    shutil.rmtree(tmp_path / "short/checkpoints/6")
    with pytest.raises(siglip_jax.UserError, match="before its cooldown"):
        siglip_jax.resume(tmp_path / "short", {"total_examples": 24 * 12})


def test_a_cosine_cannot_be_made_longer(trained):
    with pytest.raises(siglip_jax.UserError, match="cosine schedule cannot"):
        siglip_jax.resume(trained, {"total_examples": 10**6})
