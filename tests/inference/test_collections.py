"""Keeping embedding files up to date, searching them, and scoring pairs."""

import json
import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.special import expit

import siglip_jax
from siglip_jax import files
from siglip_jax.data import records
from siglip_jax.data.sources import open_source, webdataset
from siglip_jax.evaluation.thresholds import CosineCounts
from siglip_jax.inference import collection
from siglip_jax.storage import vector_column
from tests.samples import read_jsonl, write_jsonl, write_numbered_shards, write_pictures

PLAIN = {"compression": "none", "use_dictionary": False}


def write_vectors(path, vectors, first=0, **options):
    numbers = range(first, first + len(vectors))
    column = pa.FixedSizeListArray.from_arrays(np.float32(vectors).ravel(), vectors.shape[1])
    columns = {"image": [f"{'ab'[n % 2]}/{n}.jpg" for n in numbers], "label": [f"class {n % 3}" for n in numbers]}
    pq.write_table(pa.table(columns | {"embedding": column}), path, **options)
    return path


def unit(vectors):
    return vectors / np.linalg.norm(np.float64(vectors), axis=-1, keepdims=True)


@pytest.fixture
def on_disk(monkeypatch):
    """Small files and tiles behave like large ones."""
    monkeypatch.setattr(vector_column, "_MIN_BYTES_LEFT_ON_DISK", 0)
    monkeypatch.setattr(collection, "_TILE", 7)
    monkeypatch.setattr(collection, "_BLOCK", 11)


@pytest.mark.parametrize(
    ("options", "is_paged"),
    [
        (PLAIN | {"data_page_version": "1.0", "data_page_size": 1000, "write_batch_size": 50}, True),
        (PLAIN | {"data_page_version": "2.0", "data_page_size": 1000, "row_group_size": 30}, True),
        (PLAIN | {"write_page_checksum": True, "write_page_index": True, "write_statistics": False}, True),
        (PLAIN | {"use_byte_stream_split": ["embedding.list.element"]}, False),
        ({"compression": "none"}, False),
        ({"compression": "zstd", "use_dictionary": False}, False),
    ],
)
def test_vectors_are_read_exactly_however_they_are_stored(tmp_path, on_disk, options, is_paged):
    vectors = np.random.default_rng(0).standard_normal((100, 32), np.float32)
    path = write_vectors(tmp_path / "v.parquet", vectors, **options)
    read = vector_column.open_vectors(pq.ParquetFile(path), str(path))
    assert isinstance(read, vector_column.PagedVectors) == is_paged
    for rows in (slice(None), slice(13, 77), slice(95, 200)):
        np.testing.assert_array_equal(read[rows], vectors[rows])


def test_a_missing_vector_or_a_file_that_is_written_over_is_an_error(tmp_path, on_disk):
    for kind, odd in ((pa.list_(pa.float32(), 2), None), (pa.list_(pa.float32()), [1, 2, 3])):
        table = pa.table(
            {"image": ["a", "b", "c"], "embedding": pa.array([[1, 0], odd, [1, 0][: 1 + (not odd)]], kind)}
        )
        pq.write_table(table, tmp_path / "odd.parquet", **PLAIN)
        with pytest.raises(siglip_jax.UserError, match=r"odd\.parquet"):
            collection.Collection(tmp_path / "odd.parquet")
    path = write_vectors(tmp_path / "v.parquet", np.eye(4), **PLAIN)
    os.utime(path, (0, 0))
    kept, stale = collection.Collection(path), collection.Collection(shutil.copy2(path, tmp_path / "w.parquet"))
    write_vectors(tmp_path / "new.parquet", -np.eye(4), **PLAIN).replace(path)
    write_vectors(tmp_path / "w.parquet", -np.eye(4), **PLAIN)
    np.testing.assert_array_equal(kept.vectors, np.eye(4))
    with pytest.raises(siglip_jax.UserError, match="written to since"):
        stale.nearest(np.eye(4))


def test_an_index_over_several_files_finds_what_a_dense_sort_finds(model, tmp_path, on_disk):
    rng = np.random.default_rng(0)
    vectors, queries = rng.standard_normal((90, 32), np.float32), rng.standard_normal((9, 32))
    vectors[50] = vectors[3] = queries[0]
    write_vectors(tmp_path / "0.parquet", vectors[:40], **PLAIN)
    write_vectors(tmp_path / "1.parquet", vectors[:0])
    write_vectors(tmp_path / "2.parquet", vectors[40:], first=40)
    index, cosines, rows = (
        siglip_jax.Index(tmp_path / "*.parquet", model),
        unit(queries) @ unit(vectors).T,
        np.arange(90),
    )
    for filters, allowed in (
        ({}, rows),
        ({"name": "b/*"}, rows[1::2]),
        ({"name": ["a/?.jpg"], "label": ["class 0", "class 2"]}, np.array([0, 2, 6, 8])),
    ):
        many = index.search_many(vectors=queries, top=12, **filters)
        for query, own, hits in zip(queries, cosines, many, strict=True):
            best = np.sort(own[allowed])[::-1][:12]
            for found in (hits, index.search(vector=query, top=12, **filters)):
                assert [hit.score for hit in found] == pytest.approx(best, abs=1e-6)
                assert own[[hit.row for hit in found]] == pytest.approx(best, abs=1e-6)
                assert len({hit.row for hit in found} & set(allowed)) == len(best)
    hits = index.search(vector=queries[0], top=2)
    assert {(hit.image, hit.label, hit.file[-9:]) for hit in hits} == {
        ("b/3.jpg", "class 0", "0.parquet"),
        ("a/50.jpg", "class 2", "2.parquet"),
    }
    by_text = index.search_many(["red left", "blue top"], top=1)
    expected = (model.encode_texts(["red left", "blue top"]) @ unit(vectors).T).argmax(axis=1)
    assert [hits[0].image for hits in by_text] == [index.names[row] for row in expected]
    np.testing.assert_allclose(index.vectors, unit(vectors), atol=1e-6)
    assert index.search(vector=queries[1], top=1)[0].row == cosines[1].argmax()
    for mistake, message in (
        ({"vector": np.ones(31)}, "length 32"),
        ({"vector": np.zeros(32)}, "zero"),
        ({"text": "a", "vector": queries[0]}, "either"),
        ({"text": "a", "label": "clas 1"}, "Did you mean class 1"),
    ):
        with pytest.raises(siglip_jax.UserError, match=message):
            index.search(**mistake)


def test_duplicates_are_the_pairs_above_the_threshold(siglip, tmp_path, on_disk):
    vectors = np.random.default_rng(0).standard_normal((40, 4), np.float32)
    vectors[33] = 3 * vectors[2]
    path, cosines = write_vectors(tmp_path / "v.parquet", vectors, **PLAIN), np.triu(unit(vectors) @ unit(vectors).T, 1)
    found = json.loads(siglip("duplicates", path, "--threshold", 0.9, "--json")[1])["duplicates"]
    expected = sorted(np.argwhere(cosines >= 0.9).tolist(), key=lambda pair: -cosines[tuple(pair)])
    assert [[pair["first"]["row"], pair["second"]["row"]] for pair in found] == expected
    assert siglip("duplicates", path, "--threshold", 1)[1].split() == ["1.0000", "a/2.jpg", "b/33.jpg"]
    assert not siglip_jax.duplicates(path, threshold=1, name="a/*")


def test_an_update_reads_only_what_changed_and_counts_it(model, tmp_path, monkeypatch):
    photos, out = write_pictures(tmp_path / "photos", [f"{n}.png" for n in range(8)]), tmp_path / "e.parquet"
    time.sleep(0.03)  # A file that has only just been written is not yet known by its stamp.
    assert siglip_jax.embed(model, photos, out).added == 8
    (photos / "0.png").unlink()
    (photos / "1.png").rename(photos / "renamed.png")
    before = (photos / "2.png").stat()
    write_pictures(photos, ["2.png", "new.png"], start=200)
    os.utime(photos / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.03)
    read = []
    monkeypatch.setattr(records, "read_image_file", lambda path: read.append(path) or files.read_bytes(path))
    result = siglip_jax.embed(model, photos, out)
    assert (result.added, result.changed, result.unchanged, result.removed, result.embedded) == (2, 1, 5, 2, 2)
    assert sorted(path.rpartition("/")[2] for path in read) == ["2.png", "new.png", "renamed.png"]
    table = pq.read_table(out).to_pydict()
    assert table["image"] == sorted(path.name for path in photos.iterdir())
    np.testing.assert_allclose(table["embedding"], model.encode_images(sorted(photos.iterdir())), atol=1e-6)
    out.unlink()  # The stamps are still known, but no vector is.
    assert siglip_jax.embed(model, photos, out).embedded == 8


@pytest.mark.parametrize("kind", ["shards", "folder"])
def test_shares_hold_each_image_once_and_are_searched_together(siglip, trained, model, tmp_path, monkeypatch, kind):
    if kind == "shards":
        data, units, read = write_numbered_shards(tmp_path / "data", [4, 3, 5, 2]), [], webdataset.TarSource.read
    else:
        data = write_pictures(tmp_path / "data", ["a.png", "b.png"])  # One of three shares is empty.
    whole = pq.read_table(siglip_jax.embed(model, data, tmp_path / "whole.parquet").path).to_pydict()
    if kind == "shards":
        monkeypatch.setattr(webdataset.TarSource, "read", lambda s, unit, *a: units.append(unit) or read(s, unit, *a))
    paths = [siglip_jax.embed(model, data, tmp_path / "e.parquet", shard=f"{n}/3").path for n in range(3)]
    assert paths[1] == str(tmp_path / "e-00001-of-00003.parquet")
    assert kind == "folder" or [unit for unit in units if unit] == [3, 1, 2]
    index = siglip_jax.Index(paths, model)
    assert sorted(index.names) == sorted(whole["image"])
    order = [whole["image"].index(name) for name in index.names]
    np.testing.assert_allclose(index.vectors, np.array(whole["embedding"])[order], atol=1e-6)
    assert open_source(tmp_path / "e-*.parquet").size == len(order)
    if kind == "folder":
        output = siglip("search", *paths, "red", "--name", "b*", "--sheet", tmp_path / "hits.png")[1]
        assert output.split()[1:] == ["b.png"]
        siglip_jax.embed(f"{trained}@120", data, tmp_path / "other.parquet")
        assert "different models" in siglip("search", *paths, tmp_path / "other.parquet", "red")[2]
        assert "I/N" in siglip("embed", trained, data, "--out", tmp_path / "e.parquet", "--shard", "3/3")[2]


def test_score_gives_each_pair_its_cosine_in_order(siglip, trained, model, pairs, tmp_path):
    rows = [row | {"image": str(pairs / row["image"])} for row in read_jsonl(pairs / "train.jsonl")]
    rows.insert(2, {"image": "gone.png", "caption": "lost"})
    data, out = write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "scores.parquet"
    status, output, _ = siglip("score", trained, data, "--out", out, "--figure", tmp_path / "scores.png")
    table = pq.read_table(out).to_pylist()
    assert table.pop(2) == rows.pop(2) | {"cosine": None, "probability": None, "example": 1}
    assert [{"image": row["image"], "caption": row["caption"]} for row in table] == rows
    logits = model.logits([row["image"] for row in rows], [row["caption"] for row in rows])
    cosines = (logits - model.bias) / model.scale
    assert [row["cosine"] for row in table] == pytest.approx(np.diag(cosines), abs=1e-5)
    assert [row["probability"] for row in table] == pytest.approx(expit(np.diag(logits)), rel=1e-3)
    assert (status, "1 unreadable" in output, Image.open(tmp_path / "scores.png").width > 500) == (0, True, True)

    # The same scores come from stored embeddings. Its 48 pictures are of 12 kinds, each with two captions.
    embeddings = siglip_jax.embed(model, data, tmp_path / "e.parquet").path
    result = siglip_jax.score(model, embeddings, out)
    assert pq.read_table(out)["cosine"].to_pylist() == pytest.approx(np.diag(cosines), abs=1e-5)
    mismatched = cosines[::2, :24][np.arange(48)[:, None] % 12 != np.arange(24) // 2]
    assert (sum(own.pairs for own in result.histogram), len(result.thresholds)) == (96, 2)
    for threshold, share in zip(result.thresholds, (0.1, 0.01), strict=True):
        assert threshold.cosine == pytest.approx(np.quantile(mismatched, 1 - share, method="inverted_cdf"), abs=2e-4)
        assert threshold.kept == pytest.approx(np.mean(np.diag(cosines) >= threshold.cosine))
    assert "is not replaced" in siglip("score", trained, data, "--out", embeddings)[2]


def test_advice_worked_out_on_paper():
    counts = CosineCounts()
    counts.add(np.array([0.05, 0.25, 0.35, 0.45]) + 1e-6, np.arange(1000) / 5000 + 1e-6)
    assert counts.advice(counts.thresholds(), 0.3).startswith(
        "A cosine of at least 0.1979 keeps 75.0% of the pairs, and would keep 1.0% of captions paired with another "
        "image. A probability of at least 0.5 keeps 50.0%"
    )
