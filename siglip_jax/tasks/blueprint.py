"""From a config, and the model it starts from, to the architecture that is trained."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from siglip_jax import files
from siglip_jax.config.schema import TowerConfig, TrainConfig
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Architecture, named_image_tower, named_text_tower
from siglip_jax.models.fusion.bert import BertTower
from siglip_jax.storage.description import Description
from siglip_jax.storage.models import open_model
from siglip_jax.storage.stored_model import StoredModel

# These change no parameter's shape, or the position grid is resized to suit.
_ADAPTABLE = ("resolution", "activation", "causal", "dropout", "drop_path", "max_patches")


def inherited_towers(config: TrainConfig, start: StoredModel | None, wanted: Sequence[str]) -> dict[str, Any]:
    """Those of the `wanted` towers that `init_from` supplies."""
    if start is None:
        return {}
    towers = start.description.architecture.towers
    inherited = {name: towers[name] for name in wanted if name in towers and config.init_towers in ("both", name)}
    if not inherited:
        raise UserError(
            f"{start.reference} has no tower that init_towers={config.init_towers} and this task could take."
        )
    if isinstance(inherited.get("text"), BertTower):
        raise UserError(f"The text tower of {start.reference} is a BERT, which no task trains. Set init_towers=image.")
    return inherited


def given_tokenizer(config: TrainConfig, start: StoredModel | None) -> Tokenizer | None:
    """The tokenizer of the text tower that the run starts from, or the one that the config names."""
    if start and "text" in inherited_towers(config, start, ("image", "text")):
        if config.tokenizer:
            raise UserError(
                "A text tower from init_from needs its own tokenizer. Unset tokenizer, or set init_towers=image."
            )
        return start.tokenizer
    if not config.tokenizer:
        return None
    length, path = configured_tower("text", config, None).length, files.absolute(config.tokenizer)
    if path.suffix in (".json", ".model") or path.is_file():
        return Tokenizer.read(path, length=length)
    if (path / "tokenizer.json").exists() and not (path / "config.json").exists():
        return Tokenizer.read(path / "tokenizer.json", length=length)
    if not (tokenizer := open_model(config.tokenizer, "dual_encoder").tokenizer):
        raise UserError(f"tokenizer={config.tokenizer} is a model without a tokenizer.")
    return Tokenizer(tokenizer.definition, length=length, pad_id=tokenizer.pad_id)


def configured_tower(name: str, config: TrainConfig, inherited: Any) -> Any:
    settings: TowerConfig = getattr(config.model, name)
    changes = {
        field: value for field, value in dataclasses.asdict(settings).items() if value is not None and field != "size"
    }
    if inherited is None:
        named = named_image_tower if name == "image" else named_text_tower
        return dataclasses.replace(named(settings.size or config.model.size, config.model.style), **changes)
    for field, value in changes.items():
        if field not in _ADAPTABLE and value != getattr(inherited, field):
            raise UserError(
                f"model.{name}.{field}={value} does not fit init_from={config.init_from}, which has "
                f"{getattr(inherited, field)}. Unset it with --config.model.{name}.{field}=None."
            )
    return dataclasses.replace(inherited, **changes)


def describe(
    config: TrainConfig,
    start: StoredModel | None,
    wanted: Sequence[str],
    tokenizer: Tokenizer | None,
    embedding_dim: int | None = None,
) -> Description:
    """`tokenizer` is a given one; without it, the text tower is sized for one that is still to be trained."""
    inherited = inherited_towers(config, start, wanted)
    image = (
        None
        if embedding_dim and "image" not in inherited
        else configured_tower("image", config, inherited.get("image"))
    )
    text = configured_tower("text", config, inherited.get("text")) if "text" in wanted else None
    if text and tokenizer and "text" not in inherited:
        if text.pooling != "last" and tokenizer.eos_id is None:
            raise UserError(
                f"model.text.pooling={text.pooling} needs a tokenizer that ends every text with an EOS token."
            )
        vocab_size = max(tokenizer.vocab_size, config.model.text.vocab_size or 0)
        text = dataclasses.replace(text, vocab_size=vocab_size, eos_id=tokenizer.eos_id or 0)
    fixed_dim = start.description.architecture.embed_dim if start else embedding_dim
    if fixed_dim and config.model.embed_dim not in (None, fixed_dim):
        raise UserError(
            f"model.embed_dim={config.model.embed_dim} does not fit the {fixed_dim} of init_from or the data. Unset it."
        )
    towers = [tower for tower in (image, text) if tower]
    widths = [tower.width for tower in towers if tower.projector == "none"] or [towers[-1].width]
    architecture = Architecture(
        image=image,
        text=text,
        embed_dim=fixed_dim or config.model.embed_dim or widths[0],
        has_bias=config.loss.name == "sigmoid" and config.loss.initial_bias is not None,
    )
    for name in config.freeze.towers:
        if name in architecture.towers and name not in inherited:
            raise UserError(
                f"freeze.towers locks the {name} tower, but its weights would be random. Name a model with "
                "--config.init_from=MODEL, or train on embeddings from `siglip embed`."
            )
    if config.lora.rank and start and config.init_towers == "both" and (new := architecture.towers.keys() - inherited):
        raise UserError(
            f"{start.reference} has no {min(new)} tower for LoRA to adapt. Set --config.init_towers={min(inherited)}."
        )
    if image is None:
        return Description(family="dual_encoder", architecture=architecture, preprocessing=None)
    if start and "image" in inherited and start.description.preprocessing:
        preprocessing = start.description.preprocessing.at_resolution(image.resolution)
    elif config.model.style == "clip":
        preprocessing = Preprocessing.clip(image.resolution)
    else:
        preprocessing = Preprocessing(resolution=image.resolution)
    preprocessing = preprocessing.with_budget(image.max_patches, image.patch_size)
    return Description(family="dual_encoder", architecture=architecture, preprocessing=preprocessing)
