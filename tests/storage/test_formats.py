"""What earlier releases stored.

Each archive holds a run and an embedding file. Commit 1307bec wrote format_1.tar.gz, and 9555180 wrote format_2.tar.gz,
whose run holds a quarter of its data out. format_3.tar.gz is from 3c057fa, and has frozen layers.
The digests of `released_readings` are also from 9555180.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import siglip_jax
from tests.samples import read_jsonl
from tests.storage import released_readings


@pytest.mark.parametrize(
    ("version", "logits"), [(1, [-2.574766, -2.998351]), (2, [-8.510007, -8.936774]), (3, [-7.502673, -5.004175])]
)
def test_a_released_run_loads_searches_and_resumes(pairs, tmp_path, version, logits):
    with tarfile.open(Path(__file__).with_name(f"format_{version}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run, photo = tmp_path / "run", pairs / "images/test-red-left-0.png"
    model = siglip_jax.load(run)
    np.testing.assert_allclose(model.logits(photo, ["red left", "blue top"]), [logits], atol=1e-4)
    for given in (run, model):
        (hit,) = siglip_jax.search(tmp_path / "embeddings.parquet", image=photo, model=given, top=1)
        assert (Path(hit.image).name, hit.score) == (photo.name, pytest.approx(1, abs=1e-5))
    with pytest.raises(siglip_jax.UserError, match="another model"):
        siglip_jax.search(tmp_path / "embeddings.parquet", image=photo, model=f"{run}@2")

    config, rows = json.loads((run / "config.json").read_text()), read_jsonl(run / "metrics.jsonl")
    assert config.pop("format_version") == version
    config = {name: value for name, value in config.items() if name in siglip_jax.default_config()}
    data = {"data.train": str(pairs / "train.jsonl"), "data.eval": config["data"]["eval"] and str(pairs / "test.jsonl")}
    for _ in range(2):  # The first resume rewrites config.json in today's format.
        shutil.rmtree(run / "checkpoints/4")
        siglip_jax.train(config, run, data)
        resumed = read_jsonl(run / "metrics.jsonl")
        assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in rows], rel=1e-4)
    scores = siglip_jax.evaluate(run)
    assert (scores.items() <= resumed[-1].items(), scores["num_texts"]) == (True, rows[-1]["num_texts"])


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (released_readings.merged_splits, "af0350ccd481"),
        (released_readings.coarse_table, "ecd71293789f"),
        (released_readings.names_by_position, "d8af55754c0a"),
        (released_readings.streamed_shards, "23bdcab80b79"),
    ],
)
def test_a_released_run_keeps_its_examples_where_the_reading_has_changed(tmp_path, write, expected):
    assert released_readings.digest(write(tmp_path), legacy=True) == expected
