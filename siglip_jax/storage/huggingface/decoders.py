"""Language models of the Llama family and of Gemma: their configs, their tensors' names and their chat formats."""

import dataclasses
from typing import Any

from siglip_jax.data.chat import BARE_TEMPLATE, Chat, ChatFormat
from siglip_jax.data.tokenizer import read_definition
from siglip_jax.errors import UserError
from siglip_jax.models.language.architecture import Decoder, Rotary
from siglip_jax.storage.huggingface.configs import read_activation
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.weights import Table, Tensor, Weights
from siglip_jax.trees import Tree

# A tied output layer may be saved although it is a copy, and older versions saved the rotary frequencies.
UNUSED = r".*lm_head\.weight|.*inv_freq"
_FIELDS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "context_length": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
}
# What `transformers` assumes for the keys that a config.json leaves out.
_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
_GEMMA2 = {
    "vocab_size": 256_000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
    "rope_theta": 10_000.0,
}
_GEMMA_VERSIONS = {"gemma": 1, "gemma2": 2, "gemma3_text": 3}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    "qwen2": _LLAMA
    | {"vocab_size": 151_936, "intermediate_size": 22_016, "max_position_embeddings": 32_768}
    | {"sliding_window": 4096, "max_window_layers": 28},
    "gemma": _GEMMA2
    | {"hidden_size": 3072, "intermediate_size": 24_576, "num_hidden_layers": 28, "sliding_window": None}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "hidden_act": "gelu_pytorch_tanh"},
    "gemma2": _GEMMA2 | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA2
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
    | {"rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0},
}


def read_decoder(config: dict[str, Any], kind: str | None, name: str) -> Decoder:
    kind = config.get("model_type", kind)
    if kind not in _DEFAULTS or config.get("use_bidirectional_attention"):
        raise UserError(f"{name} has a language model of type {kind!r}. Supported: causal {', '.join(_DEFAULTS)}.")
    config, gemma = _DEFAULTS[kind] | config, _GEMMA_VERSIONS.get(kind, 0)
    heads = config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    activation = config["hidden_activation"] if gemma > 1 else config.get("hidden_act", "silu")
    if (gemma, activation) == (1, "gelu"):  # The released configs say so, and mean the approximation.
        activation = "gelu_pytorch_tanh"
    biases = ("query", "key", "value", "out") * bool(config.get("attention_bias")) + ("mlp",) * bool(
        config.get("mlp_bias")
    )
    rotary, local_rotary = _read_rotaries(config, name)
    return Decoder(
        **{ours: config[theirs] for ours, theirs in _FIELDS.items()},
        key_heads=config.get("num_key_value_heads") or heads,
        head_width=head_width,
        query_scale=(config["query_pre_attn_scalar"] if gemma > 1 else head_width) ** -0.5,
        activation=activation if activation == "silu" else read_activation(activation),
        biases=("query", "key", "value") if kind == "qwen2" else biases,
        tied=bool(config.get("tie_word_embeddings")),
        rotary=rotary,
        local_layers=_local_layers(config, kind),
        window=config.get("sliding_window"),
        local_rotary=local_rotary,
        gemma_norms=bool(gemma),
        gemma_version=gemma or Decoder.gemma_version,
        logit_cap=config.get("final_logit_softcapping"),
        attention_cap=config["attn_logit_softcapping"] if gemma == 2 else None,
    )


def llama_config(decoder: Decoder) -> dict[str, Any]:
    """What `read_decoder` reads, for a Llama with plain rotary positions."""
    return {theirs: getattr(decoder, ours) for ours, theirs in _FIELDS.items()} | {
        "model_type": "llama",
        "num_key_value_heads": decoder.key_heads,
        "head_dim": decoder.head_width,
        "rope_theta": decoder.rotary.base,
        "attention_bias": "query" in decoder.biases,
        "mlp_bias": "mlp" in decoder.biases,
        "tie_word_embeddings": decoder.tied,
    }


def _local_layers(config: dict[str, Any], kind: str) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    if config.get("layer_types"):
        return tuple(layer for layer in layers if config["layer_types"][layer] == "sliding_attention")
    if kind in ("gemma2", "gemma3_text"):
        return tuple(layer for layer in layers if (layer + 1) % config["sliding_window_pattern"])
    if kind == "qwen2" and config.get("use_sliding_window"):
        return tuple(layers[config["max_window_layers"] :])
    return tuple(layers) if kind == "mistral" and config["sliding_window"] else ()


def _read_rotaries(config: dict[str, Any], name: str) -> tuple[Rotary, Rotary]:
    """For the global layers and the local ones, from the keys of `transformers` 4 or of 5."""

    def read(settings: dict[str, Any], base: float) -> Rotary:
        kind, rotary = (
            settings.get("rope_type") or settings.get("type") or "default",
            Rotary(base=settings.get("rope_theta", base)),
        )
        if kind not in ("default", "linear", "llama3"):
            raise UserError(f"{name} scales its rotary positions by {kind!r}. Supported: none, linear and llama3.")
        if kind == "llama3":
            length = settings["original_max_position_embeddings"]
            ends = length / settings["high_freq_factor"], length / settings["low_freq_factor"]
            rotary = dataclasses.replace(rotary, wavelengths=ends)
        return rotary if kind == "default" else dataclasses.replace(rotary, factor=settings["factor"])

    given = config.get("rope_parameters") or {}
    rotary = read((given.get("full_attention") or given) | (config.get("rope_scaling") or {}), config["rope_theta"])
    if "rope_local_base_freq" not in config:
        return rotary, rotary
    return rotary, read(given.get("sliding_attention") or {}, config["rope_local_base_freq"])


def decoder_names(repository: Repository, decoder: Decoder) -> Table:
    theirs = repository.prefix_of("embed_tokens.weight")
    output = next((name for name in repository.tensor_shapes() if name.endswith("lm_head.weight")), "lm_head.weight")
    return names_under(theirs, output, decoder)


def names_under(theirs: str, output: str, decoder: Decoder) -> Table:
    # In Llama, "post_attention" is the norm before the MLP. From Gemma 2 on, it is on the attention's result.
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if decoder.norms_after_branches:
        norms |= {"after_attention_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
        norms |= {"after_mlp_norm": "post_feedforward_layernorm"}
        norms |= {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"}
    layer = norms | {f"attention/{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")}
    layer |= {f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    return {
        "decoder/tokens": Tensor(f"{theirs}.embed_tokens.weight"),
        "decoder/final_norm": f"{theirs}.norm",
        "decoder/output": Tensor(output),
        **{
            f"decoder/layers/{number}/{ours}": f"{theirs}.layers.{number}.{name}"
            for number in range(decoder.depth)
            for ours, name in layer.items()
        },
    }


def read_chat(
    repository: Repository, image_token_id: int | None = None, named_ids: dict[str, int] | None = None, **fields: Any
) -> Chat:
    """`image_token_id` is the token that the template writes for an image, if it knows of images."""
    if not (path := repository.file("tokenizer.json")):
        raise UserError(f"{repository.name} has no tokenizer.json. Save the model's processor beside it.")
    definition, config = read_definition(path), repository.config
    settings = repository.json("special_tokens_map.json") | repository.json("tokenizer_config.json")
    named: dict[str, Any] = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    } | {name: definition.id_to_token(number) for name, number in (named_ids or {}).items()}
    if missing := [name for name, token in named.items() if token is None]:
        raise UserError(f"{repository.name}: its tokenizer lacks the {missing[0]} that its config.json names.")
    template = fields.pop("template", None) or _read_template(repository, settings)
    sources = repository.json("generation_config.json"), config, config.get("text_config") or {}
    stops = next((own["eos_token_id"] for own in sources if own.get("eos_token_id") is not None), None)
    stops = definition.token_to_id(named.get("eos_token", "")) if stops is None else stops
    if stops is None:
        raise UserError(f"{repository.name} names no eos_token_id, so its answers would never end.")
    # The one that the template writes is the one that ends a turn.
    stop_ids = sorted(
        stops if isinstance(stops, list) else [stops],
        key=lambda stop: str(definition.id_to_token(stop)) not in (template or ""),
    )
    form = ChatFormat(
        template=template or BARE_TEMPLATE,
        placeholder=definition.id_to_token(image_token_id) if template and image_token_id is not None else None,
        named_tokens=tuple(named.items()),
        stop_ids=tuple(stop_ids),
        **fields,
    )
    return Chat(definition, form)


def _read_template(repository: Repository, tokenizer_settings: dict[str, Any]) -> str | None:
    if path := repository.file("chat_template.jinja"):
        return path.read_text()
    sources = repository.json("chat_template.json"), repository.json("processor_config.json"), tokenizer_settings
    template = next(filter(None, (source.get("chat_template") for source in sources)), None)
    return (
        {entry["name"]: entry["template"] for entry in template}.get("default")
        if isinstance(template, list)
        else template
    )


class LanguageModel:
    """A checkpoint of a decoder alone."""

    def __init__(self, model: str) -> None:
        self._repository = Repository(model)
        self.decoder = read_decoder(self._repository.config, None, self._repository.name)
        self.chat = read_chat(self._repository)

    def read(self, target: Tree) -> Tree:
        """`target` is the whole of {"decoder": ...}."""
        return Weights(self._repository, decoder_names(self._repository, self.decoder), target, ignored=UNUSED).read(
            target
        )
