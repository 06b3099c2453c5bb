"""A bucket that fails is waited for, and is never taken for a mistake, a broken example or a damaged checkpoint."""

import itertools
import random
import re

import pytest

import siglip_jax
from siglip_jax.errors import TransportError
from siglip_jax.storage.run_folder import RunFolder
from tests.samples import flags, read_jsonl

RUN = "gs://bucket/run"


@pytest.fixture
def remote(bucket, pairs, tiny):
    return tiny | {
        "data.train": f"{bucket.upload(pairs, 'pairs')}/train.jsonl",
        "data.eval": None,
        "checkpoint_every": 2,
    }


def failing(pattern, status, after=0):
    seen = itertools.count()
    return lambda method, url: status if re.search(pattern, f"{method} {url}") and next(seen) >= after else None


@pytest.mark.slow
def test_faults_everywhere_are_waited_out(bucket, remote, trained, tmp_path):
    rng, faults = random.Random(0), []

    def sometimes(method, url):
        faults.append(rng.choice([502, 503, 429, 500, "drop"]) if rng.random() < 0.03 else None)
        return faults[-1]

    siglip_jax.train("emoji", tmp_path, remote)
    bucket.fault = sometimes
    siglip_jax.train("emoji", RUN, remote)
    assert len(list(filter(None, faults))) > 10
    for key in ("loss", "broken_examples"):
        assert [row[key] for row in RunFolder(RUN).rows()] == [
            row[key] for row in read_jsonl(tmp_path / "metrics.jsonl")
        ]


def test_an_outage_that_lasts_ends_with_status_1_and_loses_nothing(siglip, bucket, remote, monkeypatch):
    monkeypatch.setenv("SIGLIP_PATIENCE_SECONDS", "0.05")
    command = "train", "emoji", "--workdir", RUN, *flags(remote)
    assert siglip(*command)[0] == 0
    for name in [name for name in bucket.objects if name.startswith("run/checkpoints/4")]:
        del bucket.objects[name]
    stored = {name for name in bucket.objects if name.startswith("run/checkpoints")}
    for pattern, status in (
        ("run/config.json", 503),
        ("checkpoints/2/checksums", 503),
        ("checkpoints/2/params/_METADATA", 502),
        ("POST.*upload", "drop"),
        ("GET.*images/.*media", 502),
    ):
        bucket.fault = failing(pattern, status, after=60 * ("images" in pattern))
        exit_status, _, message = siglip(*command)
        assert (exit_status, "Cloud Storage has not answered" in message) == (1, True), pattern
        assert not re.search("damaged|broken", message)
        assert {name for name in bucket.objects if name.startswith(("run/checkpoints", "run/damaged"))} == stored
    bucket.fault = lambda *_: None
    assert siglip(*command)[0] == 0


def test_a_sweep_does_not_record_an_outage_as_a_failed_run(bucket, remote, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("SIGLIP_PATIENCE_SECONDS", "0.05")
    bucket.fault = failing("GET.*images/.*media", 503)
    with pytest.raises(TransportError):
        siglip_jax.sweep(
            "emoji", tmp_path, remote | {"sweep.axes.seed": [0, 1], "data.eval": str(pairs / "test.jsonl")}
        )
    assert not list(tmp_path.rglob("result.json"))


def test_check_tries_the_data_and_the_folder_and_leaves_nothing(siglip, bucket, remote, trained, monkeypatch):
    monkeypatch.setenv("SIGLIP_PATIENCE_SECONDS", "0.05")
    before, command = set(bucket.objects), ("check", "emoji", "--workdir", RUN, *flags(remote))
    assert (siglip(*command)[0], set(bucket.objects)) == (0, before)
    for more, fault, status, message in (
        (["--config.data.eval=gs://bucket/none.csv"], None, 2, "none.csv"),
        (["--workdir", trained], None, 2, "holds a different run"),
        ([], 403, 2, "Forbidden"),
        ([], 503, 1, "has not answered"),
    ):
        bucket.fault = failing("POST", fault)
        found = siglip(*command, *more)
        assert (found[0], message in found[2]) == (status, True), found
