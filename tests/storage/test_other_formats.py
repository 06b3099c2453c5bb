"""open_clip's and big_vision's files. The comparisons with open_clip itself need it installed, and `-m parity`."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import siglip_jax
from siglip_jax import trees
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.models.architecture import Architecture, named_image_tower, named_text_tower
from siglip_jax.sharding import make_mesh
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import open_clip as format_
from siglip_jax.storage.models import open_model
from siglip_jax.storage.stored_model import InMemory

DOCS = Path(__file__).parents[2] / "docs"
TEXTS = ["A close-up  photo of a TABBY CAT.", "black/white_photo: a man's <camera> (café)", "", "word " * 200]
PICTURES = [Image.open(DOCS / "images/cat.jpg").resize(size) for size in ((300, 200), (96, 144))]
SIGLIP, CLIP = (
    {"image": named_image_tower("mini", s), "text": named_text_tower("mini", s)} for s in ("siglip", "clip")
)
# As timm/ViT-B-16-SigLIP has it.
RELEASED = {
    "embed_dim": 768,
    "init_logit_bias": -10,
    "custom_text": True,
    "vision_cfg": {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"},
    "text_cfg": {"context_length": 64, "vocab_size": 32000, "width": 768, "heads": 12, "no_causal_mask": True}
    | {"proj_bias": True, "pool_type": "last", "norm_kwargs": {"eps": 1e-6}},
}


def random_model(image, text, embed_dim=64, has_bias=True, preprocessing=None):
    architecture = Architecture(image=image, text=text, embed_dim=embed_dim, has_bias=has_bias)
    preprocessing = preprocessing or Preprocessing(resolution=32)
    description, rng = (
        Description(family="dual_encoder", architecture=architecture, preprocessing=preprocessing),
        np.random.default_rng(0),
    )
    params = jax.tree.map(
        lambda like: np.array(0.3 * rng.standard_normal(like.shape), "f"), description.module().shapes()
    )
    params["log_scale"] += 4
    return InMemory(description, Tokenizer.train(TEXTS, vocab_size=300, length=text.length), params)


def logits(model):
    return siglip_jax.load(model, batch_size=2, mesh=make_mesh(devices=jax.devices()[:1])).logits(PICTURES, TEXTS)


def weights(stored):
    return trees.by_name(stored.read_to_host(stored.shapes))


def big_vision_arrays(stored, *, stacked):
    """Our names, respelt as big_vision's, with the heads on an axis of their own."""
    arrays = {}
    for name, array in weights(stored).items():
        if re.search("attention/(query|key|value)", name):
            array = array.reshape(*array.shape[:-1], 2, 32)
        elif name.endswith("attention/out/kernel"):
            array = array.reshape(*array.shape[:-2], 2, 32, 64)
        elif name == "image/patches/kernel":
            array = array.reshape(8, 8, 3, 64)
        elif name.endswith(("positions", "probe")) or not array.ndim:
            array = array[None]
        for ours, theirs in {
            "^log_scale": "t",
            "^bias": "b",
            "pool/mlp_norm|pool/attention_norm": "pool/LayerNorm_0",
            "attention_norm": "LayerNorm_0",
            "mlp_norm": "LayerNorm_1",
            "attention": "MultiHeadDotProductAttention_0",
            "mlp/up": "MlpBlock_0/Dense_0",
            "mlp/down": "MlpBlock_0/Dense_1",
            "image/(?=blocks|final)": "image/Transformer/",
            "text/(?=blocks|final)": "text/Encoder_0/",
            **{"blocks": "encoderblock", "final_norm": "encoder_norm", "pool": "MAPHead_0", "projector": "head"},
            **{"patches": "embedding", "positions": "pos_embedding", "tokens": "Embed_0/embedding"},
            **{"^image": "img", "^text": "txt"},
        }.items():
            name = re.sub(ours, theirs, name)
        if "encoderblock" in name and not stacked:
            arrays |= {name.replace("block/", f"block_{layer}/"): own for layer, own in enumerate(array)}
        else:
            arrays[name] = array
    return arrays


def write_npz(folder, stored, arrays):
    (folder / "tokenizer.json").write_text(stored.tokenizer.definition.to_str())
    np.savez(folder / "model.npz", **arrays)
    return folder / "model.npz"


def test_timms_towers_get_the_gelu_that_timm_gives_them():
    architecture = format_.read_config({"model_cfg": RELEASED}).architecture
    assert architecture.image == dataclasses.replace(named_image_tower("B"), activation="gelu")
    assert architecture.text == dataclasses.replace(named_text_tower("B"), activation="gelu")
    vision = RELEASED["vision_cfg"] | {"timm_model_name": "vit_so400m_patch16_siglip_256", "image_size": 256}
    large = format_.read_config({"model_cfg": RELEASED | {"vision_cfg": vision, "embed_dim": 1152}}).architecture
    assert large.image == dataclasses.replace(named_image_tower("So400m"), resolution=256)
    googles = dataclasses.replace(architecture, image=named_image_tower("B"))
    description = Description(family="dual_encoder", architecture=googles, preprocessing=Preprocessing(resolution=224))
    written = format_.write_config(description, tokenizer_name="a/b")["model_cfg"]["vision_cfg"]
    assert (RELEASED["vision_cfg"] | {"timm_model_kwargs": {"act_layer": "gelu_tanh"}}).items() <= written.items()


def test_an_open_clip_export_packs_its_tensors_and_what_does_not_fit_is_refused(tmp_path):
    stored = random_model(**SIGLIP)
    folder, ours = siglip_jax.export(stored, tmp_path / "a", format="open_clip"), weights(stored)
    tensors = safetensors.numpy.load_file(folder / "open_clip_model.safetensors")
    packed = np.concatenate([ours[f"image/blocks/attention/{part}/kernel"][1].T for part in ("query", "key", "value")])
    np.testing.assert_array_equal(tensors["visual.trunk.blocks.1.attn.qkv.weight"], packed)
    np.testing.assert_array_equal(
        tensors["visual.trunk.attn_pool.kv.bias"][64:], ours["image/pool/attention/value/bias"]
    )
    np.testing.assert_equal(weights(open_model(folder)), ours)
    config = json.loads((folder / "open_clip_config.json").read_text())
    for vision, message in (({"layers": [3, 4]}, "a ResNet"), ({"ls_init_value": 0.1}, "ls_init_value"), (3, "not as")):
        config["model_cfg"]["vision_cfg"] = vision
        (folder / "open_clip_config.json").write_text(json.dumps(config))
        with pytest.raises(siglip_jax.UserError, match=message):
            open_model(folder)
    averaging = random_model(dataclasses.replace(SIGLIP["image"], pooling="mean"), SIGLIP["text"])
    with pytest.raises(siglip_jax.UserError, match=r"model\.image\.pooling=attention \(here mean\)"):
        siglip_jax.export(averaging, tmp_path / "b", format="open_clip")


@pytest.mark.parametrize(("stacked", "prefix"), [(False, "params/"), (True, "")])
def test_big_visions_arrays_are_read_stacked_or_numbered(tmp_path, stacked, prefix):
    stored = random_model(**SIGLIP)
    arrays, expected = big_vision_arrays(stored, stacked=stacked), weights(stored)
    arrays["txt/Encoder_0/pos_embedding"] = np.ones((1, 16, 64), ml_dtypes.bfloat16).view("V2")
    expected["text/positions"] = expected["text/positions"] + 1
    arrays = {prefix + name: array for name, array in arrays.items()}
    found = open_model(write_npz(tmp_path, stored, arrays))
    assert found.description == stored.description
    np.testing.assert_equal(weights(found), expected)
    np.testing.assert_array_equal(found.tokenizer(TEXTS), stored.tokenizer(TEXTS))
    for changed, message in (
        (arrays | {f"{prefix}t": np.array([print], object)}, "t cannot be read"),
        (arrays | {f"{prefix}img/cls": np.ones(64)}, "no place for, such as img/cls"),
        ({"weights": np.ones(3)}, "not a SigLIP checkpoint"),
    ):
        with pytest.raises(siglip_jax.UserError, match=message):
            siglip_jax.load(write_npz(tmp_path, stored, changed))


@pytest.fixture
def open_clip():
    return pytest.importorskip("open_clip")


def their_logits(open_clip, name, checkpoint=None):
    import torch

    model, preprocess = open_clip.create_model_from_pretrained(name)
    if checkpoint:
        for parameter in model.parameters():
            parameter.data.zero_()
        open_clip.load_checkpoint(model, str(checkpoint))
    with torch.no_grad():
        inputs = torch.stack(list(map(preprocess, PICTURES))), open_clip.get_tokenizer(name)(TEXTS)
        return model.eval().get_logits(*inputs)[0].numpy()


@pytest.mark.parity
def test_a_released_open_clip_model(open_clip):
    name = "timm/ViT-B-16-SigLIP2"
    ours, folder = logits(name), Path(open_model(name).weight_files()[0]).parent
    np.testing.assert_allclose(ours, their_logits(open_clip, f"local-dir:{folder}"), atol=1e-3)


@pytest.mark.parity
@pytest.mark.parametrize(
    "settings",
    [
        SIGLIP,
        SIGLIP | {"image": dataclasses.replace(SIGLIP["image"], mlp_width=100, projector="linear"), "embed_dim": 24},
        CLIP | {"has_bias": False, "embed_dim": 24, "preprocessing": Preprocessing.clip(32)},
    ],
)
def test_open_clip_computes_the_same_from_an_export(open_clip, tmp_path, monkeypatch, settings):
    stored = random_model(**settings)
    folder, expected = siglip_jax.export(stored, tmp_path / "model", format="open_clip"), logits(stored)
    np.testing.assert_allclose(their_logits(open_clip, f"local-dir:{folder}"), expected, atol=1e-3)
    monkeypatch.chdir(tmp_path)
    shutil.copy(DOCS / "images/cat.jpg", "photo.jpg")
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], made := {})
    assert made["logits"].shape == (1, 2)


@pytest.mark.parity
def test_a_plain_clip_that_open_clip_made(open_clip, tmp_path):
    import safetensors.torch
    import torch

    folder = siglip_jax.export(random_model(**CLIP), tmp_path / "model", format="open_clip")  # For its tokenizer.
    config = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 128, "layers": 2},
        "text_cfg": {"vocab_size": 300, "width": 32, "heads": 2, "layers": 2, "hf_tokenizer_name": "own"},
    }
    torch.manual_seed(0)
    tensors = {name: own + 0.1 * torch.randn_like(own) for name, own in open_clip.CLIP(**config).state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": {}}))
    np.testing.assert_allclose(logits(folder), their_logits(open_clip, f"local-dir:{folder}"), atol=1e-3)


@pytest.mark.parity
@pytest.mark.parametrize("stacked", [False, True])
def test_open_clip_reads_the_same_from_an_npz(open_clip, tmp_path, stacked):
    stored = random_model(**SIGLIP)
    path = write_npz(tmp_path, stored, big_vision_arrays(stored, stacked=stacked))
    folder = siglip_jax.export(stored, tmp_path / "model", format="open_clip")  # For its config.
    np.testing.assert_allclose(logits(path), their_logits(open_clip, f"local-dir:{folder}", path), atol=1e-3)


@pytest.mark.parity
def test_the_onnx_recipe_in_the_docs_gives_the_same_embeddings(tmp_path, monkeypatch):
    for module in ("onnxruntime", "onnxscript"):
        pytest.importorskip(module)
    stored = random_model(**SIGLIP)
    siglip_jax.export(stored, tmp_path / "my-model")
    monkeypatch.chdir(tmp_path)
    recipe = (DOCS / "formats.md").read_text().partition("## Serve without JAX")[2]
    for code in re.findall(r"```python\n(.*?)```", recipe, re.DOTALL):
        exec(code, made := {})
    model, photos = siglip_jax.load(stored), [DOCS / "images" / name for name in ("cat.jpg", "coffee.jpg", "cat.jpg")]
    np.testing.assert_allclose(made["embed_images"](photos), model.encode_images(photos), atol=1e-5)
    np.testing.assert_allclose(made["embed_texts"](TEXTS[:1]), model.encode_texts(TEXTS[:1]), atol=1e-5)
    np.testing.assert_allclose(made["embed_texts"](TEXTS), model.encode_texts(TEXTS), atol=1e-5)
