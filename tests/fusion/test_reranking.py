import json
import shutil

import jax
import numpy as np
import pytest

import siglip_jax
from siglip_jax import UserError
from siglip_jax.evaluation.ranks import Ranks, best_candidates
from siglip_jax.inference import fusion
from siglip_jax.sharding import make_mesh
from tests.samples import read_jsonl


@pytest.fixture(scope="module")
def known(blip, pairs):
    """The test pictures and captions, with the module's own cosines and match logits, one plain pair at a time."""
    rows = read_jsonl(pairs / "test.jsonl")
    pictures, captions = [pairs / row["image"] for row in rows[::2]], [row["caption"] for row in rows]

    @jax.jit
    def run(params, pixels, ids):
        bound = blip.module.bind({"params": params})
        images, texts, out = bound(pixels, ids)
        each = out["image_tokens"].repeat(len(ids), axis=0), jax.numpy.tile(ids, (len(pixels), 1))[:, None]
        return images @ texts.T, bound.match_logits(*each).reshape(len(pixels), -1)

    return pictures, captions, *jax.device_get(run(blip.params, blip.preprocess(pictures), blip.tokenize(captions)))


@pytest.fixture
def encoded(monkeypatch):
    """Every picture that a fusion model prepares."""
    found, original = [], fusion.ImageReader.image_row
    monkeypatch.setattr(fusion.ImageReader, "image_row", lambda *given: found.append(given[1]) or original(*given))
    return found


def reranked(cosines, logits, top):
    first = np.argsort(-cosines)
    return [*sorted(first[:top], key=lambda number: -logits[number]), *first[top:]]


def test_match_reads_each_picture_once_for_all_texts(blip, known, encoded):
    pictures, captions, _, logits = known
    np.testing.assert_allclose(blip.match(pictures, captions[:6]), 1 / (1 + np.exp(-logits[:, :6])), atol=1e-5)
    assert len(encoded) == len(pictures)
    assert blip.match([], captions).shape == (0, 24)
    assert blip.match(pictures[0], []).shape == (1, 0)


def test_a_large_model_on_a_cpu_gives_the_same_without_padding(blip, known, monkeypatch):
    pictures, captions, _, logits = known
    monkeypatch.setattr(fusion.ImageReader, "image_size", 2**17)
    wanted = [[3], [0], [5], [7], [7], [2, 1], [], [4, 4]]
    scores = blip.score_pairs(zip(pictures, wanted, strict=False), blip.token_rows(captions))
    for own, row, numbers in zip(scores, logits[:8], wanted, strict=True):
        np.testing.assert_allclose(own, row[numbers], atol=1e-5)


def test_evaluation_reranks_each_querys_best_candidates(blip, pairs, known, encoded):
    _, _, cosines, logits = known
    scores = siglip_jax.evaluate(blip, retrieval=pairs / "test.jsonl", rerank=blip, rerank_top=4)
    matches = np.arange(12)[:, None] == np.arange(24) // 2
    for way, turned in (("image_to_text", np.asarray), ("text_to_image", np.transpose)):
        for prefix, top in (("", 0), ("reranked_", 4)):
            queries = zip(*map(turned, (cosines, logits, matches)), strict=True)
            ranks = np.array([right[reranked(*own, top)].argmax() for *own, right in queries])
            for k in (1, 5, 10):
                assert scores[f"{prefix}{way}_recall@{k}"] == pytest.approx(np.mean(ranks < k))
    assert any(scores[name] != scores[f"reranked_{name}"] for name in scores if f"reranked_{name}" in scores)
    assert len(encoded) == 12


def test_the_best_candidates_are_those_of_a_dense_sort_with_ties_in_order():
    images, texts = (np.random.default_rng(n).integers(-2, 3, (n, 3)).astype(np.float32) for n in (5, 23))
    by_image, by_text = best_candidates(images, texts, 7, make_mesh(devices=jax.devices()[:3]), tile_size=3)
    np.testing.assert_array_equal(by_image, np.argsort(-images @ texts.T, kind="stable")[:, :7])
    np.testing.assert_array_equal(by_text, np.argsort(-texts @ images.T, kind="stable"))


def test_a_match_that_ties_with_a_wrong_candidate_after_reranking_counts_for_half():
    before = Ranks(ahead=np.array([2, 1]), tied_wrong=np.array([0, 3]), tied_right=np.array([1, 1]))
    after = before.reranked(np.array([[1.0, 5, 5], [3, 2, 1]]), np.array([[0, 0, 1], [0, 0, 0]], bool))
    # The second query's match was left out of the top three, and ties with one more wrong candidate behind them.
    assert [after.recall(k) for k in (1, 3, 4, 5)] == [0.25, 0.5, 0.75, 1]


def test_search_reranks_and_keeps_a_picture_that_has_gone(blip, pairs, known, encoded, tmp_path, siglip):
    pictures, captions, cosines, logits = known
    data, out = shutil.copytree(pairs, tmp_path / "data"), tmp_path / "images.parquet"
    siglip_jax.embed(blip, data / "test.jsonl", out)
    index = siglip_jax.Index(out, blip, rerank=blip, rerank_top=5)
    for query, hits in enumerate(index.search_many(captions[:4], top=7)):
        assert [hit.row for hit in hits] == reranked(cosines[:, query], logits[:, query], 5)[:7]
        expected = 1 / (1 + np.exp(-logits[[hit.row for hit in hits[:5]], query]))
        assert [hit.probability for hit in hits] == pytest.approx([*expected, None, None], abs=1e-5)
    assert len(encoded) == len(set(encoded))

    order = reranked(cosines[:, 0], logits[:, 0], 12)
    (data / "images" / pictures[order[0]].name).unlink()
    status, output, log = siglip("search", out, captions[0], "--rerank", blip.reference, "--top", 12, "--json")
    hits = json.loads(output)["hits"]
    assert (status, [hit["row"] for hit in hits], hits[-1]["probability"]) == (0, [*order[1:], order[0]], None)
    assert f"{pictures[order[0]].name} is not reranked" in log
    with pytest.raises(UserError, match="needs a text"):
        index.search(image=pictures[0])
    with pytest.raises(UserError, match="holds embeddings, and --rerank needs the pictures"):
        siglip_jax.evaluate(blip, retrieval=out, rerank=blip)
    shutil.rmtree(data / "images")
    with pytest.raises(UserError, match="None of the hits' pictures"):
        index.search("red")


def test_rescore_reranks_the_best_captions(blip, known):
    pictures, captions, cosines, logits = known
    matches = siglip_jax.rescore(blip, pictures[1], captions, rerank=blip, rerank_top=4)
    assert [match.text for match in matches] == [captions[n] for n in reranked(cosines[1], logits[1], 4)]
    assert [match.probability is None for match in matches] == [False] * 4 + [True] * 20


def test_mistakes_are_refused_in_words(blip, captioner, pairs, known, siglip):
    picture, data = known[0][0], pairs / "test.jsonl"
    for arguments, message in (
        (("rescore", blip.reference, picture, "red", "--rerank", captioner.reference), "has no matching head"),
        (("rescore", blip.reference, picture, "red", "--rerank-top", 3), "goes with --rerank MODEL"),
        (("eval", blip.reference, "--zeroshot", data, "--rerank", blip.reference), "--rerank is for retrieval"),
        (("classify", captioner.reference, picture, "--labels", "a,b"), "Here a dual encoder is needed"),
    ):
        status, _, error = siglip(*arguments)
        assert (status, message in error) == (2, True), error
    with pytest.raises(UserError, match="image part was not loaded"):
        siglip_jax.load(blip.reference, towers=["text"]).match(picture, "red")
