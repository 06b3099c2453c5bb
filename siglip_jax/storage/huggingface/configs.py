"""Architectures and preprocessing, to and from the JSON files of `transformers`."""

import dataclasses
import math
from typing import Any

from PIL import Image

from siglip_jax.config.fields import MAX_PATCHES
from siglip_jax.data.images import Preprocessing
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Architecture, ImageTower, TextTower, named_image_tower, named_text_tower
from siglip_jax.storage.huggingface.repository import Repository

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "quick_gelu": "quick_gelu"}
_ACTIVATION_ALIASES = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_FIELDS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "norm_epsilon": "layer_norm_eps",
    "resolution": "image_size",
    "patch_size": "patch_size",
    "vocab_size": "vocab_size",
    "length": "max_position_embeddings",
}
# What `transformers` assumes for the keys that a config.json leaves out, and what each format cannot vary.
IMAGE_DEFAULTS = {
    "siglip": named_image_tower("B"),
    "siglip2": dataclasses.replace(named_image_tower("B"), resolution=256, max_patches=256),
    "clip": dataclasses.replace(named_image_tower("B", "clip"), patch_size=32),
}
TEXT_DEFAULTS = {
    "siglip": named_text_tower("B"),
    "siglip2": named_text_tower("B"),
    "clip": dataclasses.replace(named_text_tower("M", "clip"), vocab_size=49_408, eos_id=49_407),
}
# With this as its eos_token_id, `transformers` pools CLIP's text at the highest id instead.
LEGACY_EOS = 2


def read_activation(name: str) -> Any:
    known = _ACTIVATIONS | _ACTIVATION_ALIASES
    if name not in known:
        raise UserError(f"This model's activation is {name}. Supported: {', '.join(known)}.")
    return known[name]


def read_tower(defaults: Any, config: dict[str, Any]) -> Any:
    fields = {ours: config[theirs] for ours, theirs in _FIELDS.items() if theirs in config and hasattr(defaults, ours)}
    if "hidden_act" in config:
        fields["activation"] = read_activation(config["hidden_act"])
    return dataclasses.replace(defaults, **fields)


def tower_config(tower: ImageTower | TextTower) -> dict[str, Any]:
    config = {theirs: getattr(tower, ours) for ours, theirs in _FIELDS.items() if hasattr(tower, ours)}
    if isinstance(tower, ImageTower) and tower.max_patches:
        config = {name: value for name, value in config.items() if name != "image_size"} | {
            "num_patches": tower.grid**2
        }
    return config | {"hidden_act": next(name for name, ours in _ACTIVATIONS.items() if ours == tower.activation)}


def checked_budget(budget: Any, where: object) -> int:
    if type(budget) is not int or not 0 < budget <= MAX_PATCHES:
        raise UserError(f"{where}: a budget of patches is a whole number from 1 to {MAX_PATCHES:,}, not {budget!r}.")
    return budget


def read_architecture(repository: Repository) -> Architecture:
    config, kind = repository.config, repository.config.get("model_type")
    if kind not in IMAGE_DEFAULTS:
        raise UserError(
            f"{repository.name} is a model of type {kind!r}. Supported: "
            "SigLIP, SigLIP 2 and CLIP; BLIP, ViLT and VisualBERT; and Gemma 3, PaliGemma, LLaVA and SmolVLM 1 and 2."
        )
    image_config, text_config = (
        (config.get(f"{name}_config") or {}) | (config.get(f"{name}_config_dict") or {}) for name in ("vision", "text")
    )
    image, text = read_tower(IMAGE_DEFAULTS[kind], image_config), read_tower(TEXT_DEFAULTS[kind], text_config)
    if kind == "siglip2":
        resolution = math.isqrt(image_config.get("num_patches", 256)) * image.patch_size
        budget = image_settings(repository).get("max_num_patches") or image.max_patches
        image = dataclasses.replace(image, resolution=resolution, max_patches=checked_budget(budget, repository.name))
    if kind != "clip":
        embed_dim = text_config.get("projection_size") or text.width
        return Architecture(image=image, text=text, embed_dim=embed_dim, has_bias=config.get("has_logit_bias", True))
    eos_id = text_config.get("eos_token_id", text.eos_id)
    text = dataclasses.replace(text, eos_id=eos_id, pooling="highest_id" if eos_id == LEGACY_EOS else "eos")
    return Architecture(image=image, text=text, embed_dim=config.get("projection_dim", 512), has_bias=False)


def image_settings(repository: Repository) -> dict[str, Any]:
    settings = repository.json("preprocessor_config.json") or repository.json("processor_config.json").get(
        "image_processor"
    )
    if not settings:
        raise UserError(f"{repository.name} has no preprocessor_config.json. Save the model's processor beside it.")
    return settings


def read_pixel_values(settings: dict[str, Any], defaults: Preprocessing) -> Preprocessing:
    """`defaults` with the filter and the normalisation of an image processor's settings."""

    def channels(name: str, default: Any, identity: float) -> Any:
        values = settings.get(name) or default if settings.get("do_normalize", True) else identity
        # Our pixels are always divided by 255 first.
        factor = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
        return tuple(
            round(value / factor, 12) for value in (values if isinstance(values, list | tuple) else [values] * 3)
        )

    return dataclasses.replace(
        defaults,
        filter=Image.Resampling(settings.get("resample", defaults.resampling)).name.lower(),  # type: ignore[arg-type]
        mean=channels("image_mean", defaults.mean, 0),
        std=channels("image_std", defaults.std, 1),
    )


def preprocessing_of(repository: Repository, tower: ImageTower) -> Preprocessing:
    if not tower.max_patches:
        return read_preprocessing(repository, tower.resolution)
    settings = image_settings(repository)
    if (side := settings.get("patch_size", 16)) != tower.patch_size:
        raise UserError(
            f"{repository.name}: its image processor cuts patches of {side} px, and not {tower.patch_size}."
        )
    return read_pixel_values(settings, Preprocessing(resolution=tower.resolution).with_budget(tower.max_patches, side))


def read_preprocessing(repository: Repository, resolution: int) -> Preprocessing:
    settings = image_settings(repository)
    processor = (
        settings.get("image_processor_type")
        or settings.get("feature_extractor_type")
        or repository.config["model_type"]
    )
    is_clip = processor.lower().startswith(("clip", "llava"))
    size = settings.get("size", 224)
    if isinstance(size, int):
        size = {"shortest_edge": size} if is_clip else {"height": size, "width": size}
    crops = settings.get("do_center_crop") or (is_clip and "do_center_crop" not in settings)
    final = settings.get("crop_size", 224) if crops else size
    sides = {final} if isinstance(final, int) else {final.get("height"), final.get("width")}
    if sides != {resolution} or not (
        size.get("shortest_edge") or size.get("height") == size.get("width") == resolution
    ):
        raise UserError(
            f"{repository.name}: its image processor resizes to {size}{f' and crops to {final}' if crops else ''}. "
            f"Supported: squashing to the model's {resolution} px, or resizing the shorter side and cropping to it."
        )
    defaults = Preprocessing.clip(resolution) if is_clip else Preprocessing(resolution=resolution, filter="bicubic")
    return dataclasses.replace(read_pixel_values(settings, defaults), shorter_side=size.get("shortest_edge"))


def preprocessor_config(preprocessing: Preprocessing) -> dict[str, Any]:
    square = {"height": preprocessing.resolution, "width": preprocessing.resolution}
    config = {
        "image_processor_type": "SiglipImageProcessor",
        "size": square,
        "resample": int(preprocessing.resampling),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
        "rescale_factor": 1 / 255,
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"), True),
    }
    if preprocessing.max_patches:
        del config["size"]
        config |= {"image_processor_type": "Siglip2ImageProcessor", "max_num_patches": preprocessing.max_patches}
        config |= {"patch_size": preprocessing.patch_size}
    if preprocessing.shorter_side:
        config |= {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": preprocessing.shorter_side}}
        config |= {"do_center_crop": True, "crop_size": square}
    return config
