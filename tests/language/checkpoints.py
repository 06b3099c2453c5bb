"""Small checkpoints in Hugging Face's format, written without `transformers`."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.samples import COLOURS, PLACES

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def word_tokenizer(*controls):
    """Bytes, and the words of the sample captions."""
    definition = tokenizers.Tokenizer(tokenizers.models.BPE())
    definition.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    definition.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *controls],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"{colour} {colour} dot, {place}" for colour in COLOURS for place in PLACES]
    definition.train_from_iterator([*texts, "Describe this image."], trainer)
    definition.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return definition


def said(*texts):
    """A conversation in LLaVA's form, from a question, its answer, and so on."""
    return [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]


def write_conversations(pairs, folder):
    """About the coloured shapes: one turn, two turns, two pictures, and none."""
    for split in ("train", "test"):
        rows, photos = [], sorted(pairs.glob(f"images/{split}-*.png"))
        for number, photo in enumerate(photos):
            (_, colour, place, _), other = photo.name.split("-"), photos[number - 5]
            rows += [
                {"image": str(photo), "conversations": said("<image>\nhue", colour)},
                {"image": str(photo), "conversations": said("at\n<image>", place, "hue", f"a {colour} dot")},
                {"image": [str(other), str(photo)], "conversations": said("<image> or <image>", colour)},
                {"conversations": said(f"say {place}", place)},
            ]
        (folder / f"{split}.json").write_text(json.dumps(rows))
    return folder


def write_llama(folder, width=32, depth=2):
    definition, rng = word_tokenizer(), np.random.default_rng(0)
    shapes = {"embed_tokens": (definition.get_vocab_size(), width), "norm": (width,)}
    for layer in range(depth):
        own = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        own |= {f"self_attn.{name}_proj": (width // 2 if name in "kv" else width, width) for name in "qkvo"}
        own |= {f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {
        f"model.{name}.weight": np.float32(rng.normal(len(shape) == 1, width**-0.5, shape))
        for name, shape in shapes.items()
    }
    tensors["lm_head.weight"] = np.float32(rng.normal(0, 0.3, shapes["embed_tokens"]))
    save_file(tensors, folder / "model.safetensors")
    definition.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": width, "num_hidden_layers": depth}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    (folder / "config.json").write_text(
        json.dumps(config | {"vocab_size": definition.get_vocab_size(), "eos_token_id": 2})
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": CHAT_TEMPLATE}))
    return folder
