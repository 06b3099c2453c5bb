"""What earlier releases stored. format_1.tar.gz holds a run and an embedding file that commit 1307bec wrote."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import siglip_jax
from tests.samples import read_jsonl


def test_format_1_loads_searches_and_resumes(pairs, tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run, photo = tmp_path / "run", pairs / "images/test-red-left-0.png"
    model = siglip_jax.load(run)
    np.testing.assert_allclose(model.logits(photo, ["red left", "blue top"]), [[-2.574766, -2.998351]], atol=1e-4)
    (hit,) = siglip_jax.search(tmp_path / "embeddings.parquet", image=photo, model=run, top=1)
    assert (Path(hit.image).name, hit.score) == (photo.name, pytest.approx(1, abs=1e-5))

    config, rows = json.loads((run / "config.json").read_text()), read_jsonl(run / "metrics.jsonl")
    assert config.pop("format_version") == 1
    del config["data_fingerprint"]
    shutil.rmtree(run / "checkpoints/4")
    siglip_jax.train(config, run, {"data.train": str(pairs / "train.jsonl"), "data.eval": str(pairs / "test.jsonl")})
    assert [row["loss"] for row in read_jsonl(run / "metrics.jsonl")] == pytest.approx(
        [row["loss"] for row in rows], rel=1e-4
    )
