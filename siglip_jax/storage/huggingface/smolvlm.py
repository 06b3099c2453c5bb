"""A SmolVLM, of either version, as the files of `transformers`' Idefics3."""

from typing import Any

import numpy as np

from siglip_jax.data.chat import Chat
from siglip_jax.errors import UserError
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import configs, decoders, names, vlm
from siglip_jax.storage.huggingface.weights import to_tensors
from siglip_jax.storage.stored_model import StoredModel

_PROCESSOR = {"processor_class": "Idefics3Processor"}


def convert(stored: StoredModel) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors, and the settings by the name of their file."""
    description, chat = stored.description, stored.tokenizer
    architecture = description.architecture
    config = _config(description, chat) if chat.format.style == "idefics3" and chat.format.placeholder else None
    # Reading it back shows whether the config says all that there is to say of this model.
    if not config or vlm.read_architecture(config, stored.reference) != architecture:
        raise UserError(
            "Of the vision-language models, only SmolVLM and those tuned from it can be exported. "
            "`siglip_jax.load(MODEL).save(DIR)` writes any model as one file."
        )
    table = {
        **names.image_tower("model.vision_model"),
        **decoders.names_under("model.text_model", "lm_head.weight", architecture.decoder),
        "projector/out": "model.connector.modality_projection.proj",
    }
    named = dict(chat.format.named_tokens)
    tokens = {name: named[name] for name in ("bos_token", "eos_token", "pad_token", "unk_token") if name in named}
    return to_tensors(table, stored.read_to_host(stored.shapes)), {
        "config.json": config,
        "generation_config.json": {name: config["text_config"][name] for name in ("eos_token_id", "pad_token_id")},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left"}
        | {"model_max_length": architecture.decoder.context_length}
        | tokens
        | _PROCESSOR,
        "preprocessor_config.json": _image_processor(description) | _PROCESSOR,
        "processor_config.json": {"image_seq_len": architecture.tokens_per_view} | _PROCESSOR,
        "chat_template.json": {"chat_template": chat.format.template},
    }


def _config(description: Description, chat: Chat) -> dict[str, Any]:
    architecture, form = description.architecture, chat.format
    padding = chat.definition.token_to_id(dict(form.named_tokens).get("pad_token", ""))
    ids = {"eos_token_id": list(form.stop_ids), "pad_token_id": form.stop_ids[0] if padding is None else padding}
    return {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "dtype": "float32",
        "image_token_id": chat.definition.token_to_id(str(form.placeholder)),
        "pad_token_id": ids["pad_token_id"],
        "scale_factor": architecture.projector.merge,
        "tie_word_embeddings": architecture.decoder.tied,
        "vision_config": configs.tower_config(architecture.image),
        "text_config": decoders.llama_config(architecture.decoder) | ids,
    }


def _image_processor(description: Description) -> dict[str, Any]:
    preprocessing, cropping = description.preprocessing, description.cropping
    assert preprocessing
    return configs.preprocessor_config(preprocessing) | {
        "image_processor_type": "Idefics3ImageProcessor",
        "do_resize": cropping.longest_edge is not None,
        "size": {"longest_edge": cropping.longest_edge or preprocessing.resolution},
        "max_image_size": {"longest_edge": preprocessing.resolution},
        "do_image_splitting": cropping.by_default,
        "do_pad": True,
    }
