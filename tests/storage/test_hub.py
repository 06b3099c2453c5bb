"""Revisions, converted copies, model cards and pushing, against a stand-in for the Hub."""

import huggingface_hub
import numpy as np
import pytest

import siglip_jax
from siglip_jax.storage.models import open_model
from tests.samples import read_jsonl
from tests.storage.hub import serving

TITLE = "Adding `safetensors` variant of this model"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as served:
        yield served


@pytest.fixture(scope="module")
def versions(trained, tmp_path_factory):
    """The files of two exports, each with its scale."""
    models = [siglip_jax.load(f"{trained}@{step}") for step in (120, 160)]
    folders = [siglip_jax.export(model, tmp_path_factory.mktemp("version")) for model in models]
    assert models[0].scale != models[1].scale
    return [({p.name: p.read_bytes() for p in f.iterdir()}, m.scale) for f, m in zip(folders, models, strict=True)]


def test_a_revision_is_loaded_and_then_needs_no_network(hub, versions):
    hub.files = {("me/shapes", "v1.0"): versions[0][0], ("me/shapes", "main"): versions[1][0]}
    for hub.status in (None, 403):
        assert [siglip_jax.load(name).scale for name in ("me/shapes@v1.0", "me/shapes")] == [v[1] for v in versions]
    assert open_model("me/shapes@v1.0").reference == "me/shapes@v1.0"
    hub.status = None
    with pytest.raises(siglip_jax.UserError, match="me/shapes@v2 is not a folder here"):
        siglip_jax.load("me/shapes@v2")


def test_of_pickled_weights_only_the_bots_conversion_of_the_present_ones_is_taken(hub, versions):
    pickled = {name.replace("model.safetensors", "pytorch_model.bin"): own for name, own in versions[0][0].items()}
    hub.files = {("me/old", "main"): pickled} | {("me/old", f"refs/pr/{n}"): versions[n // 2][0] for n in range(3)}
    hub.pull_requests["me/old"] = [("stranger", TITLE, "main"), ("SFconvertbot", TITLE, "an earlier commit")]
    with pytest.raises(siglip_jax.UserError, match="Pickled weights"):
        siglip_jax.load("me/old")
    hub.pull_requests["me/old"].append(("SFconvertbot", TITLE, "main"))
    for hub.status in (None, 403):
        assert siglip_jax.load("me/old").scale == versions[1][1]
    assert not [path for path in hub.requests if path.endswith(".bin")]


@pytest.mark.parametrize("library", ["transformers", "open_clip"])
def test_a_pushed_export_is_private_has_a_card_and_loads_by_name(siglip, hub, trained, model, pairs, tmp_path, library):
    status, _, errors = siglip("export", trained, "--out", tmp_path / "m", "--format", library, "--push", "me/shapes")
    assert status == 0, errors
    (created,), pushed = hub.created, hub.files["me/shapes", "main"]
    assert created.get("private") or created.get("visibility") == "private"
    assert pushed == {path.name: path.read_bytes() for path in (tmp_path / "m").iterdir()}
    inputs = [pairs / "images/test-red-top-0.png"], ["Red, top!", "blue"]
    for hub.status in (None, 403):
        np.testing.assert_allclose(siglip_jax.load("me/shapes").logits(*inputs), model.logits(*inputs), atol=1e-5)
    card, last = huggingface_hub.ModelCard(pushed["README.md"].decode()), read_jsonl(trained / "metrics.jsonl")[-1]
    assert (card.data.library_name, str(pairs) in card.text) == (library, False)
    for words in ("| train.jsonl |", "160 steps of 24", f"| colours/top1 | {last['colours/top1']:.4f} |", 'me/shapes"'):
        assert words in card.text


def test_a_card_names_its_base_model_and_a_failed_push_keeps_the_export(siglip, hub, versions, tmp_path):
    hub.files["me/shapes", "v1"] = versions[0][0]
    folder = siglip_jax.export("me/shapes@v1", tmp_path / "a")
    assert huggingface_hub.ModelCard.load(folder / "README.md").data.base_model == "me/shapes"
    for hub.status, expected in ((403, 2), (503, 1)):
        status, _, message = siglip("export", folder, "--out", tmp_path / str(hub.status), "--push", "me/copy")
        assert (status, "hf upload me/copy" in message) == (expected, True)
        assert (tmp_path / f"{hub.status}/model.safetensors").read_bytes() == versions[0][0]["model.safetensors"]
    assert "OWNER/NAME" in siglip("export", folder, "--out", tmp_path / "b", "--push", "copy")[2]
    assert not (tmp_path / "b").exists()
