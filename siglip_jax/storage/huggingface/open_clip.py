"""open_clip's checkpoints, in and out: SigLIP's towers as timm builds them, and open_clip's own ViT."""

import dataclasses
import functools
import re
from typing import Any

from tokenizers import Regex, normalizers

from siglip_jax.data.images import Preprocessing
from siglip_jax.data.tokenizer import Tokenizer, without_punctuation
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import SIZES, Architecture, ImageTower, TextTower, Tower
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.tokenizers import read_tokenizer
from siglip_jax.storage.huggingface.weights import Table, Tensor, Weights, packed
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

Config = dict[str, Any]
_TIMM_NAME = re.compile(r"vit_(base|large|so400m|giantopt)_patch(\d+)_siglip_(\d+)")
_TIMM_SIZES = {"base": "B", "large": "L", "so400m": "So400m", "giantopt": "g-opt"}
# Google trained all of them with the tanh form of GELU, but timm builds these with the exact one.
_EXACT_GELU = (
    *(f"vit_base_patch16_siglip_{side}" for side in (224, 256, 384, 512)),
    *(f"vit_large_patch16_siglip_{side}" for side in (256, 384)),
    *(f"vit_so400m_patch14_siglip_{side}" for side in (224, 378, 384)),
)
_TANH_GELU = (
    *("vit_base_patch32_siglip_256", "vit_large_patch16_siglip_512"),
    *(f"vit_so400m_patch16_siglip_{side}" for side in (256, 384, 512)),
    *(f"vit_giantopt_patch16_siglip_{side}" for side in (256, 384)),
)
_TIMM_FIELDS = {
    "width": "embed_dim",
    "depth": "depth",
    "heads": "num_heads",
    "patch_size": "patch_size",
    "resolution": "img_size",
    "activation": "act_layer",
}
# Settings that are read here, or that change nothing in a trained model's embeddings. Any other must be off.
_KNOWN = {
    "model_cfg": "embed_dim vision_cfg text_cfg quick_gelu custom_text init_logit_bias init_logit_scale",
    "vision_cfg": "layers width head_width mlp_ratio patch_size image_size no_ln_pre pool_type act_kwargs norm_kwargs "
    "timm_model_name timm_pool timm_proj timm_proj_bias timm_model_kwargs timm_model_pretrained timm_drop "
    "timm_drop_path patch_dropout pos_embed_type final_ln_after_pool output_tokens "
    "attn_pooler_queries attn_pooler_heads",
    "text_cfg": "context_length vocab_size width heads layers mlp_ratio no_causal_mask pool_type eos_id proj_bias "
    "proj_type act_kwargs norm_kwargs hf_tokenizer_name tokenizer_kwargs pad_id bos_id "
    "final_ln_after_pool output_tokens",
    "timm_model_kwargs": " ".join([*_TIMM_FIELDS.values(), "mlp_ratio"]),
    "tokenizer_kwargs": "clean",
}
_TEXT_POOLING = {"argmax": "highest_id", "last": "last", "eos": "eos"}


class OpenClipModel(StoredModel):
    def __init__(self, repository: Repository) -> None:
        self._repository, self.reference, self._config = repository, repository.name, repository.config["model_cfg"]
        try:
            self.description = read_config(repository.config)
        except _Unsupported as error:
            raise UserError(
                f"{repository.name} is an open_clip model with {error}. Supported: timm's SigLIP towers and "
                "open_clip's own ViT, with its own text transformer."
            ) from None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        text, length = self._config["text_cfg"], self.description.architecture.text.length
        tokenizer = read_tokenizer(self._repository, length=length)
        definition, is_named = tokenizer.definition, bool(text.get("hf_tokenizer_name"))
        cleaning = _cleaning((text.get("tokenizer_kwargs") or {}).get("clean", "whitespace" if is_named else "lower"))
        definition.normalizer = normalizers.Sequence([*cleaning, *filter(None, [definition.normalizer])])
        # Without a named tokenizer, open_clip uses its own copy of CLIP's, which pads with 0.
        return Tokenizer(definition, length=length, pad_id=tokenizer.pad_id if is_named else 0)

    @functools.cached_property
    def _weights(self) -> Weights:
        return Weights(self._repository, tensor_names(self._config), self.shapes)

    def weight_files(self) -> list[str]:
        return [str(path) for path in self._repository.weight_files()]

    def read(self, target: Tree) -> Tree:
        return self._weights.read(target)


class _Unsupported(Exception):
    pass


def _cleaning(name: str) -> list[normalizers.Normalizer]:
    squeeze = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    underscores, lower = normalizers.Replace("_", " "), normalizers.Lowercase()
    known = {
        "canonicalize": [underscores, *without_punctuation(), lower],
        "lower": [*squeeze, lower],
        "whitespace": squeeze,
        "whitespace_underscore": [underscores, *squeeze],
    }
    if name not in known:
        raise UserError(f"This model's tokenizer cleans texts by {name!r}. Supported: {', '.join(known)}.")
    return known[name]


def _checked(config: Config, section: str) -> Config:
    own = config.get(section) or {}
    if others := [key for key, value in own.items() if value and key not in _KNOWN[section].split()]:
        raise _Unsupported(f"{section}.{others[0]}={own[others[0]]!r}")
    return own


def _choice(config: Config, key: str, default: Any, choices: Any) -> Any:
    if (value := config.get(key, default)) not in tuple(choices):
        raise _Unsupported(f"{key}={value!r}")
    return value


def read_config(config: Config) -> Description:
    model, settings = _checked(config, "model_cfg"), config.get("preprocess_cfg") or {}
    vision, text = _checked(model, "vision_cfg"), _checked(model, "text_cfg")
    _checked(text, "tokenizer_kwargs")
    image = _read_timm(vision) if vision.get("timm_model_name") else _read_vit(vision, model)
    text_tower = TextTower(
        **_read_blocks(text, model, width=512),
        heads=text.get("heads", 8),
        vocab_size=text.get("vocab_size", 49_408),
        length=text.get("context_length", 77),
        causal=not text.get("no_causal_mask"),
        pooling=_TEXT_POOLING[_choice(text, "pool_type", "argmax", _TEXT_POOLING)],  # type: ignore[arg-type]
        eos_id=1 if text.get("eos_id") is None else text["eos_id"],
        projector=_choice(text, "proj_type", "linear", ("linear", "none")),
        projector_bias=bool(text.get("proj_bias")),
    )
    has_bias, clip = model.get("init_logit_bias") is not None, Preprocessing.clip(image.resolution)
    crops = _choice(settings, "resize_mode", "shortest", ("shortest", "squash")) == "shortest"
    preprocessing = dataclasses.replace(
        clip,
        shorter_side=image.resolution if crops else None,
        filter="bilinear" if settings.get("interpolation") == "bilinear" else "bicubic",
        mean=_channels(settings.get("mean") or clip.mean),
        std=_channels(settings.get("std") or clip.std),
    )
    architecture = Architecture(image=image, text=text_tower, embed_dim=model["embed_dim"], has_bias=has_bias)
    return Description(family="dual_encoder", architecture=architecture, preprocessing=preprocessing)


def _channels(values: Any) -> tuple[float, float, float]:
    red, green, blue = map(float, values)
    return red, green, blue


def _read_blocks(tower: Config, model: Config, *, width: int) -> Config:
    if not isinstance(depth := tower.get("layers", 12), int):
        raise _Unsupported("a ResNet")
    width, is_tanh = tower.get("width", width), (tower.get("act_kwargs") or {}).get("approximate") == "tanh"
    return {
        "width": width,
        "depth": depth,
        "mlp_width": int(width * tower.get("mlp_ratio", 4)),
        "activation": "quick_gelu" if model.get("quick_gelu") else "gelu_tanh" if is_tanh else "gelu",
        "norm_epsilon": (tower.get("norm_kwargs") or {}).get("eps", 1e-5),
    }


def _read_vit(vision: Config, model: Config) -> ImageTower:
    blocks = _read_blocks(vision, model, width=768)
    _choice(vision, "pool_type", "tok", ["tok"])
    return ImageTower(
        **blocks,
        heads=blocks["width"] // vision.get("head_width", 64),
        resolution=int(vision.get("image_size", 224)),
        patch_size=vision.get("patch_size", 16),
        pooling="class_token",
        patch_bias=False,
        input_norm=not vision.get("no_ln_pre"),
        projector="linear",
        projector_bias=False,
    )


def _timm_tower(name: str) -> ImageTower:
    match = _TIMM_NAME.fullmatch(name)
    assert match
    width, depth, mlp_width, heads = SIZES[_TIMM_SIZES[match[1]]]
    return ImageTower(
        width=width,
        depth=depth,
        mlp_width=mlp_width,
        heads=heads,
        patch_size=int(match[2]),
        resolution=int(match[3]),
        activation="gelu" if name in _EXACT_GELU else "gelu_tanh",
    )


def _read_timm(vision: Config) -> ImageTower:
    named = _timm_tower(_choice(vision, "timm_model_name", None, _EXACT_GELU + _TANH_GELU))
    options = _checked(vision, "timm_model_kwargs")
    _choice(vision, "timm_pool", "avg", ["map"])
    fields = {ours: options[theirs] for ours, theirs in _TIMM_FIELDS.items() if theirs in options}
    fields["mlp_width"] = int(fields.get("width", named.width) * options.get("mlp_ratio", _mlp_ratio(named)))
    if _choice(vision, "timm_proj", "linear", ("linear", "none")) == "linear":
        fields |= {"projector": "linear", "projector_bias": bool(vision.get("timm_proj_bias"))}
    fields["resolution"] = int(vision.get("image_size", 224))
    return dataclasses.replace(named, **fields)


def _mlp_ratio(tower: Tower) -> float:
    """It is multiplied by the width and rounded down, so an inexact one is given a margin."""
    return (tower.mlp_width + 0.5 * bool(tower.mlp_width % tower.width)) / tower.width


def write_config(description: Description, *, tokenizer_name: str) -> Config:
    """Refuses a model that open_clip would build otherwise than it is."""
    architecture, preprocessing = description.architecture, description.preprocessing
    image, text = architecture.image, architecture.text
    assert preprocessing
    text_config = _write_blocks(text) | {
        "heads": text.heads,
        "vocab_size": text.vocab_size,
        "context_length": text.length,
        "no_causal_mask": not text.causal,
        "pool_type": next(theirs for theirs, ours in _TEXT_POOLING.items() if ours == text.pooling),
        **({"eos_id": text.eos_id} if text.pooling == "eos" else {}),
        "proj_type": "none" if text.projector == "none" else "linear",
        "proj_bias": text.projector_bias,
        "hf_tokenizer_name": tokenizer_name,
    }
    config = {
        "model_cfg": {
            "embed_dim": architecture.embed_dim,
            "custom_text": True,
            "quick_gelu": text.activation == "quick_gelu",
            **({"init_logit_bias": -10} if architecture.has_bias else {}),
            "vision_cfg": _write_vit(image) if image.pooling == "class_token" else _write_timm(image),
            "text_cfg": text_config,
        },
        "preprocess_cfg": {
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "interpolation": preprocessing.filter,
            "resize_mode": "shortest" if preprocessing.shorter_side else "squash",
        },
    }
    if obstacles := _differences(description, read_config(config)):
        raise UserError(f"open_clip's format cannot hold this model. It needs: {'; '.join(obstacles)}.")
    return config


def _differences(ours: Description, theirs: Description) -> list[str]:
    parts = {f"model.{name}": (own, theirs.architecture.towers[name]) for name, own in ours.architecture.towers.items()}
    found = []
    for name, (own, other) in (parts | {"preprocessing": (ours.preprocessing, theirs.preprocessing)}).items():
        idle = {"dropout", "drop_path"}
        idle |= {"projector_bias"} if getattr(own, "projector", None) == "none" else set()
        idle |= {"eos_id"} if getattr(own, "pooling", None) != "eos" else set()
        for field, value in vars(own).items():
            if field not in idle and value != getattr(other, field):
                found.append(f"{name}.{field}={getattr(other, field)} (here {value})")
    return found


def _write_blocks(tower: Tower) -> Config:
    config = {"width": tower.width, "layers": tower.depth, "mlp_ratio": _mlp_ratio(tower)}
    tanh = {"act_kwargs": {"approximate": "tanh"}} if tower.activation == "gelu_tanh" else {}
    return config | tanh | {"norm_kwargs": {"eps": tower.norm_epsilon}}


def _write_vit(tower: ImageTower) -> Config:
    sizes = {"head_width": tower.width // tower.heads, "image_size": tower.resolution, "patch_size": tower.patch_size}
    return _write_blocks(tower) | sizes | {"no_ln_pre": not tower.input_norm}


def _write_timm(tower: ImageTower) -> Config:
    def options(name: str) -> Config:
        named = _timm_tower(name)
        own = {
            key: getattr(tower, field)
            for field, key in _TIMM_FIELDS.items()
            if getattr(tower, field) != getattr(named, field)
        }
        return own | ({} if _mlp_ratio(tower) == _mlp_ratio(named) else {"mlp_ratio": _mlp_ratio(tower)})

    name = min(
        _EXACT_GELU + _TANH_GELU, key=lambda name: (len(options(name).keys() - {"act_layer"}), len(options(name)))
    )
    return {
        "image_size": tower.resolution,
        "timm_model_name": name,
        **({"timm_model_kwargs": options(name)} if options(name) else {}),
        "timm_pool": "map",
        "timm_proj": "none" if tower.projector == "none" else "linear",
        "timm_proj_bias": tower.projector != "none" and tower.projector_bias,
    }


def _own_blocks(ours: str, theirs: str) -> Table:
    block = f"{theirs}transformer.resblocks.{{}}"
    parts = {
        "attention_norm": "ln_1",
        "attention/out": "attn.out_proj",
        "mlp_norm": "ln_2",
        "mlp/up": "mlp.c_fc",
        "mlp/down": "mlp.c_proj",
    }
    table = {f"{ours}/blocks/{part}": f"{block}.{name}" for part, name in parts.items()}
    return {**table, **packed(f"{ours}/blocks/attention", f"{block}.attn.in_proj_")}


_VIT: Table = {
    "image/patches": "visual.conv1",
    "image/class_token": Tensor("visual.class_embedding"),
    "image/positions": Tensor("visual.positional_embedding"),
    "image/input_norm": "visual.ln_pre",
    **_own_blocks("image", "visual."),
    "image/final_norm": "visual.ln_post",
    "image/projector/kernel": Tensor("visual.proj"),
}
_TIMM: Table = {
    "image/patches": "visual.trunk.patch_embed.proj",
    "image/positions": Tensor("visual.trunk.pos_embed", leading_ones=1),
    "image/blocks/attention_norm": "visual.trunk.blocks.{}.norm1",
    **packed("image/blocks/attention", "visual.trunk.blocks.{}.attn.qkv."),
    "image/blocks/attention/out": "visual.trunk.blocks.{}.attn.proj",
    "image/blocks/mlp_norm": "visual.trunk.blocks.{}.norm2",
    "image/blocks/mlp/up": "visual.trunk.blocks.{}.mlp.fc1",
    "image/blocks/mlp/down": "visual.trunk.blocks.{}.mlp.fc2",
    "image/final_norm": "visual.trunk.norm",
    "image/pool/probe": Tensor("visual.trunk.attn_pool.latent", leading_ones=1),
    "image/pool/attention/query": "visual.trunk.attn_pool.q",
    **packed("image/pool/attention", "visual.trunk.attn_pool.kv.", ("key", "value")),
    "image/pool/attention/out": "visual.trunk.attn_pool.proj",
    "image/pool/mlp_norm": "visual.trunk.attn_pool.norm",
    "image/pool/mlp/up": "visual.trunk.attn_pool.mlp.fc1",
    "image/pool/mlp/down": "visual.trunk.attn_pool.mlp.fc2",
    "image/projector": "visual.head.proj",
}


def tensor_names(model: Config) -> Table:
    text = "text." if model.get("custom_text") else ""
    # Without a bias it is a bare matrix, which is stored as ours is.
    projector: Table = (
        {"text/projector": f"{text}text_projection"}
        if model["text_cfg"].get("proj_bias")
        else {"text/projector/kernel": Tensor(f"{text}text_projection")}
    )
    return {
        **(_TIMM if model["vision_cfg"].get("timm_model_name") else _VIT),
        "text/tokens": Tensor(f"{text}token_embedding.weight"),
        "text/positions": Tensor(f"{text}positional_embedding"),
        **_own_blocks("text", text),
        "text/final_norm": f"{text}ln_final",
        **projector,
        "log_scale": Tensor("logit_scale"),
        "bias": Tensor("logit_bias"),
    }
