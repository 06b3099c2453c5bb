"""Text to token ids of a fixed length."""

import copy
import re
import string
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers
from etils import epath
from jaxtyping import Int32
from tokenizers import normalizers

from siglip_jax.errors import UserError
from siglip_jax.text import parse_json

# No model reads this far, and the rest would be tokenised only to be cut off.
_MAX_CHARACTERS = 20_000
# Every byte has a token, so that no text is unknown; then come padding and EOS.
_SMALLEST_VOCABULARY = 258


class Tokenizer:
    """Cuts a long text short, keeping its EOS, and pads a short one on the right."""

    def __init__(self, definition: tokenizers.Tokenizer, *, length: int, pad_id: int) -> None:
        definition.enable_truncation(length)
        definition.enable_padding(length=length, pad_id=pad_id, pad_token=definition.id_to_token(pad_id))
        self.definition, self.length, self.pad_id = definition, length, pad_id

    @classmethod
    def train(cls, texts: Iterable[str], *, vocab_size: int, length: int) -> "Tokenizer":
        """A byte-level BPE vocabulary. Like SigLIP's, it ignores letter case and ASCII punctuation."""
        if vocab_size < _SMALLEST_VOCABULARY:
            raise UserError(f"model.text.vocab_size must be at least {_SMALLEST_VOCABULARY}, not {vocab_size}.")
        definition = tokenizers.Tokenizer(tokenizers.models.BPE())
        definition.normalizer = normalizers.Sequence(
            [
                normalizers.NFKC(),
                normalizers.Lowercase(),
                normalizers.Replace("_", " "),
                *without_punctuation(),
            ]
        )
        definition.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
        definition.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=["<pad>", "</s>"],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        definition.train_from_iterator(map(usable_text, texts), trainer)
        definition.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
        return cls(definition, length=length, pad_id=0)

    @classmethod
    def read(cls, path: epath.Path, *, length: int) -> "Tokenizer":
        """Reads a `tokenizer.json`, with the letter case and padding of a `tokenizer_config.json` beside it."""
        settings_file = path.parent / "tokenizer_config.json"
        settings = parse_json(settings_file.read_bytes(), settings_file) if settings_file.exists() else {}
        if not isinstance(settings, dict):
            raise UserError(f"{settings_file} is not a JSON object.")
        return cls.with_settings(read_definition(path), settings, length=length)

    @classmethod
    def with_settings(cls, definition: tokenizers.Tokenizer, settings: dict[str, Any], *, length: int) -> "Tokenizer":
        normalizer = definition.normalizer
        if settings.get("do_lower_case") and not (normalizer and "a" in normalizer.normalize_str("A")):
            definition.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [normalizer])])
        named = settings.get("pad_token")
        candidates = [
            named["content"] if isinstance(named, dict) else named,
            definition.padding and definition.padding["pad_token"],
            *("<pad>", "[PAD]", "</s>", "<eos>", "<|endoftext|>"),
        ]
        pad_ids = [definition.token_to_id(token) for token in candidates if token]
        pad_id = next((pad_id for pad_id in pad_ids if pad_id is not None), None)
        if pad_id is None:
            raise UserError(
                "The tokenizer has no padding token. Name one as pad_token in a tokenizer_config.json beside it."
            )
        return cls(definition, length=length, pad_id=pad_id)

    @property
    def vocab_size(self) -> int:
        return max(self.definition.get_vocab().values()) + 1

    @property
    def eos_id(self) -> int | None:
        """The token that ends every text, if there is one."""
        encoding = self.definition.encode("a")
        end = sum(encoding.attention_mask) - 1
        return encoding.ids[end] if encoding.special_tokens_mask[end] else None

    def __call__(self, texts: Sequence[str]) -> Int32[np.ndarray, "texts length"]:
        encodings = self.definition.encode_batch_fast([usable_text(text) for text in texts])
        return np.array([encoding.ids for encoding in encodings], np.int32).reshape(len(texts), self.length)

    def shortened(self, length: int) -> "Tokenizer":
        return Tokenizer(copy.deepcopy(self.definition), length=length, pad_id=self.pad_id)

    def decode(self, ids: Sequence[int]) -> str:
        return self.definition.decode(list(ids))

    def are_blank(self, texts: Sequence[str]) -> np.ndarray:
        """Whether the model reads each text as it reads an empty one."""
        return (self(texts) == self([""])).all(axis=1)

    def is_truncated(self, text: str) -> bool:
        return bool(self.definition.encode(usable_text(text)).overflowing)


def check_captions_survive(tokenizer: Tokenizer, captions: Sequence[str], where: str) -> None:
    blank = [caption for caption, is_blank in zip(captions, tokenizer.are_blank(captions), strict=True) if is_blank]
    if 2 * len(blank) > len(captions):
        raise UserError(
            f"Nothing is left of {len(blank):,} of the {len(captions):,} captions read from {where}, such as "
            f"{blank[0]!r}, after the tokenizer's cleaning. They would all be one empty text. Check the caption field."
        )


def without_punctuation() -> list[normalizers.Normalizer]:
    return [
        normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), ""),
        normalizers.Replace(tokenizers.Regex(r"\s+"), " "),
        normalizers.Strip(),
    ]


def read_definition(path: epath.Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise UserError(f"There is no tokenizer at {path}.")
    try:
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a tokenizer.json of the `tokenizers` library ({error}).") from None


def usable_text(text: str) -> str:
    # Scraped JSON can hold half of a surrogate pair, which `tokenizers` rejects.
    return text[:_MAX_CHARACTERS].encode(errors="ignore").decode()
