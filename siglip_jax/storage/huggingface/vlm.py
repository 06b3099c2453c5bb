"""Gemma 3, PaliGemma, LLaVA and SmolVLM checkpoints."""

import dataclasses
import functools
import math
import re
from typing import Any

from siglip_jax.data.chat import PALIGEMMA_TEMPLATE, Chat
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.views import Cropping
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import ImageTower, named_image_tower
from siglip_jax.models.language.architecture import Projector, VlmArchitecture
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import configs, decoders, names
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.weights import Table, Tensor, Weights
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

# What `transformers` assumes for the keys that a config.json leaves out.
_SIGLIP = configs.IMAGE_DEFAULTS["siglip"]
_TOWERS = {"siglip_vision_model": _SIGLIP, "clip_vision_model": configs.IMAGE_DEFAULTS["clip"]}
_IDEFICS3_TOWER = dataclasses.replace(_SIGLIP, width=1152, heads=16, patch_size=32)
_LLAVA_TOWER = dataclasses.replace(named_image_tower("L", "clip"), patch_size=14, resolution=336)
# Ours -> the end of theirs. What comes before it depends on the version of `transformers` that saved the model.
_PROJECTORS: dict[str, Table] = {
    "gemma3": {"projector/norm": "mm_soft_emb_norm", "projector/out/kernel": Tensor("mm_input_projection_weight")},
    "llava": {"projector/hidden": "linear_1", "projector/out": "linear_2"},
    "paligemma": {"projector/out": "linear"},
    "idefics3": {"projector/out": "modality_projection.proj"},
}
# SmolVLM2 reads pictures as the first SmolVLM does.
_ALIASES = {"smolvlm": "idefics3"}
KINDS = (*_PROJECTORS, *_ALIASES)
_DECODERS = {"gemma3": "gemma3_text", "paligemma": "gemma"}
# PaliGemma writes boxes and masks with these.
_PLACE_TOKENS = [f"<loc{number:04}>" for number in range(1024)] + [f"<seg{number:03}>" for number in range(128)]


def _kind(config: dict[str, Any]) -> str:
    return _ALIASES.get(config["model_type"], config["model_type"])


def read_architecture(config: dict[str, Any], name: str) -> VlmArchitecture:
    kind, vision, text = _kind(config), config.get("vision_config") or {}, config.get("text_config") or {}
    if kind == "paligemma":  # The flag stands for its prefix.
        text = text | {"use_bidirectional_attention": False}
    decoder, is_gemma = decoders.read_decoder(text, _DECODERS.get(kind, "llama"), name), kind in _DECODERS
    tied = config.get("tie_word_embeddings", is_gemma) or (kind == "llava" and decoder.tied)
    decoder = dataclasses.replace(decoder, tied=bool(tied))
    if kind == "idefics3":
        projector = Projector(kind="space_to_depth", merge=config.get("scale_factor", 2))
        return VlmArchitecture(image=configs.read_tower(_IDEFICS3_TOWER, vision), projector=projector, decoder=decoder)
    tower_kind = vision.get("model_type", "siglip_vision_model" if is_gemma else "clip_vision_model")
    if tower_kind not in _TOWERS:
        raise UserError(f"{name} has an image tower of type {tower_kind!r}. Supported: SigLIP's and CLIP's.")
    image: ImageTower = configs.read_tower(_TOWERS[tower_kind] if vision or is_gemma else _LLAVA_TOWER, vision)
    if kind == "paligemma":
        return VlmArchitecture(image=image, projector=Projector(kind="linear"), decoder=decoder, prefix_lm=True)
    if kind == "gemma3":
        projector = Projector(kind="gemma3", merge=image.grid // math.isqrt(config.get("mm_tokens_per_image", 256)))
        return VlmArchitecture(image=image, projector=projector, decoder=decoder, bidirectional=True)
    layer = config.get("vision_feature_layer", -2)
    if not isinstance(layer, int) or not layer % (image.depth + 1):
        raise UserError(f"{name} has vision_feature_layer={layer}. Supported: the output of one of the tower's layers.")
    projector = Projector(
        kind="mlp",
        activation=configs.read_activation(config.get("projector_hidden_act", "gelu")),
        use_bias=config.get("multimodal_projector_bias", True),
    )
    return VlmArchitecture(
        image=dataclasses.replace(image, depth=layer % (image.depth + 1)),
        projector=projector,
        decoder=decoder,
        final_norm=False,
        drop_first_token=config.get("vision_feature_select_strategy", "default") == "default",
    )


def _read_views(repository: Repository, resolution: int) -> tuple[Preprocessing, Cropping]:
    kind, settings = _kind(repository.config), configs.image_settings(repository)
    if kind in ("llava", "paligemma"):
        pads = settings.get("do_pad") and settings.get("image_processor_type", "").startswith("Llava")
        return configs.read_preprocessing(repository, resolution), Cropping(kind="padded" if pads else "none")
    if kind == "gemma3":
        theirs = {"min_crop": "min_crop_size", "max_crops": "max_num_crops", "min_ratio": "min_ratio_to_activate"}
        given = {ours: value for ours, name in theirs.items() if (value := settings.get(f"pan_and_scan_{name}"))}
        preprocessing = configs.read_pixel_values(settings, Preprocessing(resolution=resolution))
        return preprocessing, Cropping(kind="pan_and_scan", **given)
    if (side := settings.get("max_image_size", {}).get("longest_edge", 364)) != resolution:
        raise UserError(f"{repository.name}: its image processor cuts tiles of {side} px, for a tower of {resolution}.")
    edge = settings.get("size", {}).get("longest_edge", 4 * 364) if settings.get("do_resize", True) else None
    preprocessing = configs.read_pixel_values(settings, Preprocessing(resolution=resolution, filter="lanczos"))
    return preprocessing, Cropping(kind="tiles", longest_edge=edge, by_default=settings.get("do_image_splitting", True))


def _read_chat(repository: Repository) -> Chat:
    config = repository.config

    def token(name: str, default: int) -> int:
        return config.get(f"{name}_token_index", config.get(f"{name}_token_id", default))

    if _kind(config) == "paligemma":
        chat = decoders.read_chat(
            repository, style="paligemma", template=PALIGEMMA_TEMPLATE, default_prompt="caption en"
        )
        chat.definition.add_tokens([own for own in _PLACE_TOKENS if chat.definition.token_to_id(own) is not None])
        return chat
    if _kind(config) == "gemma3":
        ends = {"boi_token": token("boi", 255_999), "eoi_token": token("eoi", 256_000)}
        return decoders.read_chat(repository, ends["boi_token"], ends, style="gemma3")
    if _kind(config) == "idefics3":
        return decoders.read_chat(repository, token("image", 128_257), style="idefics3")
    return decoders.read_chat(repository, token("image", 32_000))


class HuggingFaceVlm(StoredModel):
    def __init__(self, repository: Repository) -> None:
        self._repository, self.reference = repository, repository.name
        architecture = read_architecture(repository.config, repository.name)
        preprocessing, cropping = _read_views(repository, architecture.image.resolution)
        self._chat = _read_chat(repository)
        self.description = Description(
            family="vlm",
            architecture=architecture,
            preprocessing=preprocessing,
            cropping=cropping,
            chat=self._chat.format,
        )

    @property
    def tokenizer(self) -> Chat:
        return self._chat

    def weight_files(self) -> list[str]:
        return [str(path) for path in self._repository.weight_files()]

    @functools.cached_property
    def _weights(self) -> Weights:
        repository, architecture = self._repository, self.description.architecture
        tower = repository.prefix_of("embeddings.patch_embedding.weight")
        table = {**names.image_tower(tower), **decoders.decoder_names(repository, architecture.decoder)}
        own = _PROJECTORS[_kind(repository.config)]
        prefix = repository.prefix_of(f"{next(iter(own.values()))}.weight")
        for ours, theirs in own.items():
            table[ours] = Tensor(f"{prefix}.{theirs.name}") if isinstance(theirs, Tensor) else f"{prefix}.{theirs}"
        # The tower's head is never used, nor are its layers above the one that LLaVA reads.
        unread = r"head\..*" if architecture.final_norm else r"(head|post_layernorm|encoder\.layers)\..*"
        return Weights(repository, table, self.shapes, ignored=rf"{re.escape(tower)}\.{unread}|{decoders.UNUSED}")

    def read(self, target: Tree) -> Tree:
        return self._weights.read(target)
