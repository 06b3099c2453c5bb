"""Each function loads what it needs, and returns the work. That gives a few numbers, to compare with the peer's."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import siglip_jax
from benchmarks.interfaces.inputs import GENERATOR, LABELS, MODEL, QUESTION, Inputs

Work = Callable[[Inputs], Any]


def _new_path(given: Inputs, name: str) -> Path:
    return Path(tempfile.mkdtemp(dir=given.folder.parent), name)


def classify() -> Work:
    model = siglip_jax.load(MODEL)
    return lambda given: [own[0].sigmoid for own in siglip_jax.classify(model, given.photos, LABELS)]


def rescore() -> Work:
    model = siglip_jax.load(MODEL)
    return lambda given: [match.sigmoid for match in siglip_jax.rescore(model, given.photos[0], given.captions)]


def embed() -> Work:
    model = siglip_jax.load(MODEL, towers=["image"])
    return lambda given: [siglip_jax.embed(model, given.folder, _new_path(given, "e.parquet")).num_images]


def search() -> Work:
    model = siglip_jax.load(MODEL, towers=["text"])
    index = functools.cache(lambda given: siglip_jax.Index(given.beside(".parquet"), model))
    return lambda given: [hit.score for hit in index(given).search(given.captions[0])]


def duplicates() -> Work:
    return lambda given: [len(siglip_jax.duplicates(given.beside("-few.parquet")))]


def eval() -> Work:
    model = siglip_jax.load(MODEL)
    return lambda given: [siglip_jax.evaluate(model, retrieval=given.folder)["text_to_image_recall@1"]]


def score() -> Work:
    model = siglip_jax.load(MODEL)
    return lambda given: [siglip_jax.score(model, given.folder, _new_path(given, "s.parquet")).num_pairs]


def plot() -> Work:
    model = siglip_jax.load(MODEL)
    return lambda given: [siglip_jax.plot(model, given.beside("-pairs"), _new_path(given, "p.png")).modality_gap]


def generate() -> Work:
    model = siglip_jax.load(GENERATOR)
    return lambda given: model.generate(given.photos[0], QUESTION, crops=False, max_new_tokens=given.tokens)[0].ids


def export() -> Work:
    model = siglip_jax.load(MODEL)
    return lambda given: [(siglip_jax.export(model, _new_path(given, "model")) / "model.safetensors").exists()]


def data() -> Work:
    return lambda given: [siglip_jax.check_data(given.folder, model=MODEL, sheet=_new_path(given, "d.png")).num_images]
