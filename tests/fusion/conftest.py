"""Small models of the released kinds with random weights, made without `transformers`."""

import jax
import pytest
import tokenizers

import siglip_jax
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.models import ImageTower
from siglip_jax.models.fusion.bert import BertTower
from siglip_jax.models.fusion.blip import BlipArchitecture
from siglip_jax.models.fusion.blip_captioner import BlipCaptionerArchitecture
from siglip_jax.sharding import make_mesh
from siglip_jax.storage.stored_model import InMemory
from tests.fusion.checkpoints import VOCABULARY

SIZES = {"width": 16, "depth": 1, "mlp_width": 32, "heads": 2}
TEXT = BertTower(**SIZES, vocab_size=len(VOCABULARY), length=40, eos_id=VOCABULARY["[SEP]"])
IMAGE = ImageTower(**SIZES, resolution=16, patch_size=8, pooling="class_token", projector="linear")


def saved(folder, family, architecture):
    definition = tokenizers.implementations.BertWordPieceTokenizer(VOCABULARY)._tokenizer
    preprocessing = siglip_jax.Preprocessing(resolution=16)
    description = siglip_jax.Description(family=family, architecture=architecture, preprocessing=preprocessing)
    stored = InMemory(description, Tokenizer(definition, length=40, pad_id=0), description.module().draw_params(0))
    return siglip_jax.load(stored).save(folder)


@pytest.fixture(scope="session")
def blip(tmp_path_factory):
    """For retrieval, on two devices."""
    architecture = BlipArchitecture(image=IMAGE, text=TEXT, embed_dim=8)
    folder = saved(tmp_path_factory.mktemp("blip"), "blip_retrieval", architecture)
    return siglip_jax.load(folder, mesh=make_mesh(devices=jax.devices()[:2]))


@pytest.fixture(scope="session")
def captioner(tmp_path_factory):
    architecture = BlipCaptionerArchitecture(image=IMAGE, text=TEXT, start_id=VOCABULARY["[DEC]"])
    folder = saved(tmp_path_factory.mktemp("captioner"), "blip_captioner", architecture)
    return siglip_jax.load(folder, mesh=make_mesh(devices=jax.devices()[:2]))
