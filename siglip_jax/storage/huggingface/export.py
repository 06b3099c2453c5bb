"""Writes a model as a folder that `transformers` or open_clip loads."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from siglip_jax import files, trees
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError, suggest
from siglip_jax.models.architecture import Architecture, TextTower
from siglip_jax.storage.huggingface import configs, hub, names, open_clip, smolvlm
from siglip_jax.storage.huggingface.model_card import model_card
from siglip_jax.storage.huggingface.repository import OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS
from siglip_jax.storage.huggingface.weights import to_tensors
from siglip_jax.storage.models import ModelLike, check_family, open_model
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.storage.tensor_files import write_tensors

_FIXED = {
    "image": ("pooling", "projector", "patch_bias", "input_norm", "cross_attention"),
    "text": ("pooling", "projector", "causal", "projector_bias", "cross_attention"),
}
# Heads that are trained beside a dual encoder's towers, and that neither format has.
_LEFT_OUT = ("captioner", "fusion")
Tensors = dict[str, np.ndarray]


def export(
    model: ModelLike,
    out: files.PathLike,
    *,
    format: str = "transformers",
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Writes MODEL, or a loaded model, with a model card to the new or empty folder `out`.

    `format` is "transformers" or "open_clip". `push` names a repository on the Hub to upload the folder to. If that is
    new, it is private unless `public` is set.
    """
    folder = files.absolute(out)
    if format not in _FORMATS:
        raise UserError(f"There is no format {format!r}. {suggest(format, _FORMATS)}")
    if files.is_remote(folder):
        raise UserError("Export to a local folder, and copy that to the bucket.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Export to a new folder.")
    if push is not None:
        hub.check_can_push(push)
    elif public:
        raise UserError("--public goes with --push OWNER/NAME.")
    stored, (weights_name, converters) = open_model(model), _FORMATS[format]
    if (family := stored.description.family) not in converters:
        check_family(stored, family := "dual_encoder")
    tensors, settings = converters[family](stored, push or folder.name)
    parameters = trees.count(_exported(stored))
    # A loaded model is described by what it came from, as long as its weights are still those.
    origin = getattr(model, "stored", None) if getattr(model, "reference", None) else None
    documents = {name: json.dumps(own, indent=2) for name, own in settings.items()} | {
        "tokenizer.json": stored.tokenizer.definition.to_str(),
        "README.md": model_card(origin or stored, parameters, format, folder.name, push),
    }
    _write_folder(Path(folder), weights_name, tensors, documents)
    if push:
        hub.push(Path(folder), push, public=public)
    return Path(folder)


def _exported(stored: StoredModel) -> trees.Tree:
    return {part: shapes for part, shapes in stored.shapes.items() if part not in _LEFT_OUT}


def _check_towers(architecture: Architecture) -> None:
    if architecture.image is None or architecture.text is None:
        raise UserError(
            f"This model has no {'text' if architecture.image else 'image'} tower, and the format needs both."
        )
    if type(architecture.text) is not TextTower:
        raise UserError("This model's text tower is a BERT, which cannot be exported.")


def _for_open_clip(stored: StoredModel, name: str) -> tuple[Tensors, dict[str, Any]]:
    _check_towers(stored.description.architecture)
    if stored.description.architecture.image.max_patches:
        raise UserError("open_clip's format cannot hold a NaFlex model. Export it with --format transformers.")
    config = open_clip.write_config(stored.description, tokenizer_name=name)
    tensors = to_tensors(open_clip.tensor_names(config["model_cfg"]), stored.read_to_host(_exported(stored)))
    return tensors, {OPEN_CLIP_CONFIG: config, "tokenizer_config.json": _tokenizer_config(stored.tokenizer)}


def _for_transformers(stored: StoredModel, _: str) -> tuple[Tensors, dict[str, Any]]:
    architecture, preprocessing, tokenizer = (
        stored.description.architecture,
        stored.description.preprocessing,
        stored.tokenizer,
    )
    _check_towers(architecture)
    kind = _format_for(architecture)
    assert preprocessing
    eos_id = {"eos": architecture.text.eos_id, "highest_id": configs.LEGACY_EOS}.get(
        architecture.text.pooling, tokenizer.eos_id
    )
    text_config = configs.tower_config(architecture.text)
    text_config |= {"pad_token_id": tokenizer.pad_id, "bos_token_id": None, "eos_token_id": eos_id}
    config: dict[str, Any] = {"model_type": kind, "vision_config": configs.tower_config(architecture.image)}
    config |= {"text_config": text_config, "dtype": "float32"}
    tensors = to_tensors(names.DUAL_ENCODERS[kind], stored.read_to_host(_exported(stored)))
    if kind != "clip":
        text_config["projection_size"] = architecture.embed_dim
        config |= {"architectures": [f"{kind.title()}Model"], "has_logit_bias": architecture.has_bias}
        tensors.setdefault("logit_bias", np.zeros(1, np.float32))
    else:
        config |= {"architectures": ["CLIPModel"], "projection_dim": architecture.embed_dim}
        for tower in ("text_config", "vision_config"):
            config[tower]["projection_dim"] = architecture.embed_dim
    # Siglip2Processor would put 256 patches of 16 px in place of the model's own.
    processor = {"processor_class": "CLIPProcessor" if kind == "clip" else "SiglipProcessor"}
    # For this kind of model AutoTokenizer puts Gemma's rules in place of the file's, unless there is an auto_map.
    is_like_gemmas = getattr(tokenizer.definition.model, "byte_fallback", False)
    as_written: dict[str, Any] = {"auto_map": []} if kind == "siglip2" and not is_like_gemmas else {}
    return tensors, {
        "config.json": config,
        "tokenizer_config.json": _tokenizer_config(tokenizer) | processor | as_written,
        "preprocessor_config.json": configs.preprocessor_config(preprocessing) | processor,
    }


# Each format's file of weights, and how it holds each family.
_FORMATS: dict[str, tuple[str, dict[str, Callable[[StoredModel, str], tuple[Tensors, dict[str, Any]]]]]] = {
    "transformers": (
        "model.safetensors",
        {"dual_encoder": _for_transformers, "vlm": lambda stored, _: smolvlm.convert(stored)},
    ),
    "open_clip": (OPEN_CLIP_WEIGHTS, {"dual_encoder": _for_open_clip}),
}


def _tokenizer_config(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # An attention mask would change the result: these towers read their padding.
        "model_input_names": ["input_ids"],
        "model_max_length": tokenizer.length,
        "padding_side": "right",
        "pad_token": tokenizer.definition.id_to_token(tokenizer.pad_id),
    }


def _write_folder(folder: Path, weights_name: str, tensors: Tensors, documents: dict[str, str]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all, and nothing has a name until all is on the disk.
    staging = Path(folder.parent, f".export-{uuid.uuid4().hex[:8]}")
    try:
        with contextlib.ExitStack() as stack:
            drafts = {
                name: stack.enter_context(files.draft(staging / name, folder=folder.parent))
                for name in (weights_name, *documents)
            }
            write_tensors(drafts[weights_name], tensors, {"format": "pt"})
            for name, document in documents.items():
                drafts[name].write(document.encode())
            for file in drafts.values():
                file.flush()
                os.fsync(file.fileno())
            staging.mkdir()
        staging.replace(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _format_for(architecture: Architecture) -> str:
    assert architecture.text
    obstacles = {}
    for kind in ("siglip2",) if architecture.image and architecture.image.max_patches else ("siglip", "clip"):
        needed = {"image": configs.IMAGE_DEFAULTS[kind], "text": configs.TEXT_DEFAULTS[kind]}
        obstacles[kind] = [
            f"model.{name}.{field}={getattr(needed[name], field)} (here {getattr(tower, field)})"
            for name, tower in architecture.towers.items()
            for field in _FIXED[name]
            if getattr(tower, field) != getattr(needed[name], field)
            and (kind, getattr(tower, field)) != ("clip", "highest_id")
        ]
    if "clip" in obstacles and architecture.has_bias:
        obstacles["clip"].append("no bias in the logits, as with loss.name=infonce")
    if "clip" in obstacles and (architecture.text.pooling, architecture.text.eos_id) == ("eos", configs.LEGACY_EOS):
        obstacles["clip"].append(f"an EOS id other than {configs.LEGACY_EOS}")
    kind = min(obstacles, key=lambda kind: len(obstacles[kind]))
    if obstacles[kind]:
        raise UserError(
            f"Hugging Face's formats cannot hold this model. The closest, {kind}, needs: {'; '.join(obstacles[kind])}."
        )
    return kind
