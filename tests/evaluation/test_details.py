import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import siglip_jax
from siglip_jax import plotting
from siglip_jax.evaluation import details
from tests.samples import COLOURS, write_jsonl


@pytest.fixture
def sheets(monkeypatch):
    drawn = []
    monkeypatch.setattr(plotting, "draw_sheet", lambda *arguments: drawn.append(arguments[1:]))
    return drawn


def test_scores_for_each_class_and_the_worst_mistakes(siglip, trained, model, pairs, tmp_path, sheets):
    photos, names = [str(photo) for photo in sorted(pairs.glob("images/test-*"))], sorted(COLOURS)
    truth = np.array([0, 0, 1, 1, 1, 1, 1, 2, 3, 3, 3, 0])  # Four of the labels are wrong.
    rows = [{"image": photo, "label": names[number]} for photo, number in zip(photos, truth, strict=True)]
    cosines = model.encode_images(photos) @ model.encode_texts(names).T
    chosen, margins = cosines.argmax(axis=1), cosines.max(axis=1) - cosines[range(12), truth]
    command = "eval", trained, "--zeroshot", write_jsonl(tmp_path / "a.jsonl", rows), "--template", "{}", "--per-class"
    figures = "--confusion", tmp_path / "c.png", "--mistakes", tmp_path / "m.png"
    scores = json.loads(siglip(*command, *figures, "--json")[1])
    accuracies = [np.mean(chosen[truth == number] == number) for number in range(4)]
    for number, name in enumerate(names):
        precision = np.mean(truth[chosen == number] == number) if number in chosen else 0
        assert [scores[f"class/{name}/{key}"] for key in ("top1", "precision", "num_images")] == pytest.approx(
            [accuracies[number], precision, np.sum(truth == number)]
        )
    assert scores["mean_class_top1"] == pytest.approx(np.mean(accuracies)) != scores["top1"]
    ((title, pictures, notes),), worst = sheets, np.argsort(-margins)[: np.sum(chosen != truth)]
    assert title.startswith(f"{len(worst)} of 12 images are wrong")
    assert notes == [f"{photos[i][-28:]}\nRight: {names[truth[i]]}\nChosen: {names[chosen[i]]}" for i in worst]
    np.testing.assert_array_equal(pictures[0], Image.open(photos[worst[0]]))
    assert Image.open(tmp_path / "c.png").width > 500
    assert siglip(*command)[1].splitlines()[-4].split()[:2] == [names[np.argmin(accuracies)], f"{min(accuracies):.4f}"]


def test_details_of_a_runs_own_sets_and_of_retrieval(siglip, trained, model, pairs, tmp_path, sheets):
    assert siglip_jax.evaluate(trained, per_class=True)["colours/class/red/num_images"] == 3
    photos = [str(pairs / f"images/test-{name}-0.png") for name in ("red-left", "blue-top", "green-right")]
    captions = ["blue top", "red left", "green right"]
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"image": p, "caption": c} for p, c in zip(photos, captions, strict=True)]
    )
    siglip_jax.evaluate(model, retrieval=siglip_jax.embed(model, data, tmp_path / "e.parquet").path, mistakes="m.png")
    ((_, pictures, notes),) = sheets
    assert {note.partition("\n")[2] for note in notes} == {
        "Right: blue top\nChosen: red left",
        "Right: red left\nChosen: blue top",
    }
    assert [picture.shape for picture in pictures] == [(32, 32, 3)] * 2
    assert "need images with labels" in siglip("eval", trained, "--retrieval", data, "--per-class")[2]
    assert "is an input" in siglip("eval", trained, "--retrieval", data, "--mistakes", photos[0])[2]


def test_of_many_classes_the_most_confused_are_counted(monkeypatch):
    truth, chosen = np.array([[0, 1, 1, 3, 3, 3, 3, 4], [0, 1, 3, 1, 1, 3, 2, 4]])
    assert details.confusion_counts(truth, chosen, 5)[1][3].tolist() == [0, 2, 1, 1, 0]
    monkeypatch.setattr(details, "_CLASSES", 2)
    shown, counts = details.confusion_counts(truth, chosen, 5)
    assert (shown.tolist(), counts.tolist()) == ([1, 3], [[1, 1, 0], [2, 1, 1]])


def test_dtype_decides_what_embed_computes_in(siglip, trained, model, pairs, tmp_path):
    out, vectors = tmp_path / "e.parquet", []
    for dtype in ("float32", "bfloat16"):
        result = json.loads(siglip("embed", trained, pairs / "test.jsonl", "--out", out, "--dtype", dtype, "--json")[1])
        assert result["embedded"] == 12
        vectors.append(np.stack(pq.read_table(out)["embedding"].to_pylist()))
    assert 1e-4 < np.abs(vectors[0] - vectors[1]).max() < 3e-2
    with pytest.raises(siglip_jax.UserError, match="dtype is"):
        siglip_jax.evaluate(model, retrieval=out, dtype="float16")
