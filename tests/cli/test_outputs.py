"""What commands write, and what they may replace."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import siglip_jax
from siglip_jax import files
from siglip_jax.data.sources import open_source
from siglip_jax.inference import embeddings
from tests.samples import flags, write_table


@pytest.fixture
def photos(pairs, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, path in enumerate(sorted((pairs / "images").glob("test-*"))):
        shutil.copy(path, folder / f"{number:02d}.png")
        (folder / f"{number:02d}.txt").write_text(" ".join(path.stem.split("-")[1:3]))
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def vectors(path):
    return np.array(pq.read_table(path)["embedding"].to_pylist())


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_changed_picture_gets_its_new_vector(model, photos, tmp_path, monkeypatch, is_killed, overwrite):
    out, embedded = tmp_path / "e.parquet", []
    monkeypatch.setattr(embeddings, "_PART_ROWS", 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if not is_killed:
            siglip_jax.embed(model, photos, out)
        patch.setattr(embeddings, "_join", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        siglip_jax.embed(model, photos, out)
    Image.open(photos / "01.png").rotate(90).save(photos / "01.png")
    counting = dataclasses.replace(model, between_batches=lambda: embedded.append(None))
    siglip_jax.embed(counting, photos, out, overwrite=overwrite)
    np.testing.assert_allclose(vectors(out), model.encode_images(sorted(photos.glob("*.png"))), atol=1e-6)
    assert len(embedded) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e.parquet", "photos"]


def test_embeddings_in_a_bucket_are_brought_up_to_date(model, photos, bucket):
    siglip_jax.embed(model, photos, "gs://bucket/e.parquet")
    (photos / "03.png").unlink()
    assert siglip_jax.embed(model, photos, "gs://bucket/e.parquet").num_images == 11
    assert list(bucket.objects) == ["e.parquet"]


def test_a_model_with_other_kernels_or_settings_is_another_model(model, photos, tmp_path):
    siglip_jax.embed(model, photos, tmp_path / "e.parquet")
    params = jax.tree.map_with_path(lambda path, x: x * 1.01 if "kernel" in str(path[-1]) else x, model.params)
    cropping = dataclasses.replace(model.preprocessing, shorter_side=20)
    tuned = dataclasses.replace(model, params=params)
    for other in (
        tuned,
        dataclasses.replace(model, description=dataclasses.replace(model.description, preprocessing=cropping)),
    ):
        with pytest.raises(siglip_jax.UserError, match="another model"):
            siglip_jax.search(tmp_path / "e.parquet", "red", model=other)
    siglip_jax.embed(tuned, photos, tmp_path / "tuned.parquet")
    assert len(siglip_jax.search(tmp_path / "tuned.parquet", "red", model=tuned, top=2)) == 2
    for given, message in ((model, "another model"), (None, "does not record the model")):
        with pytest.raises(siglip_jax.UserError, match=message):
            siglip_jax.search(tmp_path / "tuned.parquet", "red", model=given)


def test_no_command_replaces_an_input_or_a_file_that_it_did_not_write(siglip, trained, tiny, photos, tmp_path):
    table = write_table(tmp_path / "data.parquet", image=[(photos / "00.png").read_bytes()], caption=["x"])
    index, sheet = tmp_path / "e.parquet", tmp_path / "hits.png"
    assert siglip("embed", trained, photos, "--out", index)[0] == 0
    assert [siglip("search", index, "red", "--sheet", sheet)[0] for _ in range(2)] == [0, 0]
    (tmp_path / "link.png").symlink_to(sheet)
    (tmp_path / "edited.png").write_bytes(sheet.read_bytes().replace(b"Matplotlib", b"My own app"))
    for folder, name in (("run", "loss.png"), ("sweep", "report.md"), ("other", "results.csv")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text("mine")
    before, sweep = contents(tmp_path), flags(tiny | {"sweep.axes.seed": "0,1"})
    for command in (
        ("embed", trained, table, "--out", table, "--overwrite"),
        ("embed", trained, photos, "--out", table, "--overwrite"),
        ("embed", trained, photos, "--out", photos / "00.txt", "--overwrite"),
        ("search", index, "--image", photos / "00.png", "--sheet", photos / "00.png"),
        ("search", index, "--image", tmp_path / "link.png", "--sheet", sheet),
        ("search", index, "red", "--sheet", tmp_path / "edited.png"),
        ("plot", trained, photos, "--out", photos / "03.png"),
        ("data", "check", photos, "--out", photos / "03.png"),
        ("train", "emoji", "--workdir", tmp_path / "run", *flags(tiny)),
        ("sweep", "emoji", "--workdir", tmp_path / "sweep", *sweep),
        ("sweep", "emoji", "--workdir", tmp_path / "other", *sweep),
    ):
        status, _, message = siglip(*command)
        assert (status, "is not replaced" in message) == (2, True), message
    assert contents(tmp_path) == before


def test_our_own_files_never_become_data(siglip, trained, photos, monkeypatch):
    monkeypatch.chdir(photos)
    shutil.copytree(trained, "runs/first")
    Image.new("RGB", (9, 9)).save("runs/first/queries.png")  # As an earlier release drew it, with no seal.
    assert siglip("data", "check", ".", "--model", trained)[0] == siglip("plot", trained, ".", "--out", "p.jpg")[0] == 0
    shutil.copy("p.jpg", "a copy.jpg")
    for _ in range(2):
        assert json.loads(siglip("embed", trained, ".", "--out", "e.parquet", "--json")[1])["num_images"] == 12
    assert open_source(photos).fingerprint == open_source(f"{photos}/[01]*").fingerprint


def test_a_picture_that_has_gone_leaves_a_gap_in_the_sheet(siglip, trained, photos, tmp_path):
    siglip("embed", trained, photos, "--out", tmp_path / "e.parquet")
    (photos / "05.png").unlink()
    status, output, errors = siglip("search", tmp_path / "e.parquet", "red", "--top", 12, "--sheet", tmp_path / "s.png")
    assert (status, len(output.splitlines()), "gap for 05.png" in errors) == (0, 12, True)
    assert Image.open(tmp_path / "s.png").width > 500


def test_an_export_has_the_users_permissions(trained, tmp_path):
    before = os.umask(0o027)
    try:
        folder = siglip_jax.export(trained, tmp_path / "model")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o750, 0o640}
    assert list(tmp_path.iterdir()) == [folder]


def test_a_kill_during_a_write_leaves_nothing(tmp_path):
    script = f"""from siglip_jax import files; import os
with files.draft({str(tmp_path / "a")!r}) as file:
    file.write(bytes(10**6)); os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert not list(tmp_path.iterdir())


def test_a_write_works_where_files_must_have_names(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    with files.draft(tmp_path / "a") as file:
        file.write(b"whole")
    with pytest.raises(KeyError), files.draft(tmp_path / "a") as file:
        raise KeyError
    assert contents(tmp_path) == {tmp_path / "a": b"whole"}


def test_json_stays_valid_and_escape_codes_stay_text(siglip, trained, model, photos, tmp_path):
    embedding = model.encode_texts(["red", "blue"]).tolist()
    index = write_table(tmp_path / "e.parquet", image=["\x1b[2Ja", "b"], embedding=[embedding[0], [np.nan] * 32])
    output = siglip("search", index, "red", "--model", trained, "--json")[1]
    assert [hit["image"] for hit in json.loads(output, parse_constant=pytest.fail)["hits"]] == ["\x1b[2Ja"]
    odd = shutil.copy(photos / "00.png", photos / "\x1b]0;title\x07.png")
    (photos / "\x9b2Jbroken.png").write_text("")
    for command in (
        ("search", index, "red", "--model", trained),
        ("classify", trained, odd, "--labels", "\x1b[31mred,blue"),
        ("classify", trained, "\x1b[2Jgone.png", "--labels", "red,blue"),
        ("embed", trained, photos, "--out", tmp_path / "\x1b[2J.parquet"),
        ("data", "check", photos, "--model", trained, "--out", tmp_path / "s.png"),
    ):
        _, output, errors = siglip(*command)
        assert (output + errors).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "content",
    [
        "[" * 100_000,
        "[1, 2]",
        '{"theme": "dark"}',
        '{"format_version": "1.0"}',
        '{"format_version": 1, "data": 7}',
        '{"model_type": ["siglip"]}',
        '{"model_type": "siglip", "vision_config": 3}',
        '{"model_type": "llava", "text_config": []}',
    ],
)
def test_another_programs_json_gives_one_message(siglip, trained, tiny, photos, tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    for command in (
        ("eval", tmp_path),
        ("train", "emoji", "--workdir", tmp_path, *flags(tiny)),
        ("classify", tmp_path, photos / "00.png", "--label-file", tmp_path / "config.json"),
    ):
        status, output, errors = siglip(*command)
        assert (status, output, errors.count("\n")) == (2, "", 1)
