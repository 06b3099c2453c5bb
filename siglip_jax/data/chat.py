"""From a user's words and pictures to the sequence that a vision-language model reads."""

import dataclasses
import datetime
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers
from jaxtyping import Int32

from siglip_jax.data.tokenizer import usable_text
from siglip_jax.data.views import View
from siglip_jax.errors import UserError

IMAGE_MARK = "<image>"
# Characters of private use, which become tokens of their own: an image token, and text that looks like a control token.
_SLOT, _LITERAL = "\U000f0000", "\U000f0001"
# For a checkpoint that has none, and for training on captions.
BARE_TEMPLATE = "{{ messages[0].content }}"
CAPTION_TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ '\\n' }}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatFormat:
    template: str
    # What the template writes for an image. Without one, it takes a message as a string, and not as a list of parts.
    placeholder: str | None = None
    # The words and tokens that go around an image's tokens.
    style: Literal["plain", "gemma3", "idefics3"] = "plain"
    # Such as ("bos_token", "<s>").
    named_tokens: tuple[tuple[str, str], ...] = ()
    # The first is the one that ends an answer in training.
    stop_ids: tuple[int, ...]
    default_prompt: str = "Describe this image."


class Prompt(NamedTuple):
    # -1 where an image token goes.
    ids: Int32[np.ndarray, " tokens"]
    # The view that each token belongs to, or reads through a resampler. Otherwise -1.
    view: Int32[np.ndarray, " tokens"]
    # The views of each picture.
    images: Sequence[Sequence[View]]

    @property
    def views(self) -> list[View]:
        return [view for views in self.images for view in views]


def _complain(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A template comes with a checkpoint, so it gets no files, no Python objects and no short way to a huge value."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or any(isinstance(side, int) and side > 10_000 for side in (left, right)):
            _complain("it builds too large a value")
        return left * right


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    # A `generation` block only marks the assistant's words for trainers.
    source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", template)
    return sandbox.from_string(source, {"raise_exception": _complain, "strftime_now": datetime.datetime.now().strftime})


class Chat:
    def __init__(self, definition: tokenizers.Tokenizer, form: ChatFormat) -> None:
        self.definition, self.format = definition, form
        self._named = dict(form.named_tokens)

    @functools.cached_property
    def _marked(self) -> tokenizers.Tokenizer:
        marked = self._copy()
        marked.add_special_tokens([_SLOT, _LITERAL])
        return marked

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = self._copy()
        literal.encode_special_tokens = True
        return literal

    def __getstate__(self) -> dict[str, Any]:
        # A pickled tokenizer forgets `encode_special_tokens`, so a worker makes its own copies.
        return {name: value for name, value in vars(self).items() if name not in ("_marked", "_literal")}

    def _copy(self) -> tokenizers.Tokenizer:
        copy = tokenizers.Tokenizer.from_str(self.definition.to_str())
        copy.no_padding()
        copy.no_truncation()
        return copy

    def encode_text(self, text: str) -> list[int]:
        """As plain text, whatever control tokens it spells."""
        return self._literal.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.definition.decode([int(token) for token in ids if token >= 0])

    def _split(self, text: str, images: int) -> list[str]:
        """The texts before, between and after the pictures."""
        text = re.sub(f"[{_SLOT}{_LITERAL}]", "", text.encode(errors="ignore").decode())
        pieces = text.replace(self.format.placeholder or IMAGE_MARK, IMAGE_MARK).split(IMAGE_MARK)
        if len(pieces) not in (1, images + 1):
            raise UserError(
                f"The prompt has {len(pieces) - 1} {IMAGE_MARK} mark(s), for {images} image(s). "
                "Write one for each image, or none to put them all first."
            )
        return [""] * (images + 1 - len(pieces)) + pieces

    def _render(self, pieces: list[str]) -> str:
        content: Any = _SLOT.join(pieces)
        if self.format.placeholder:
            parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})]
            content = [part for part in parts[1:] if part.get("text") != ""] or [{"type": "text", "text": ""}]
        try:
            text = _compiled(self.format.template).render(
                messages=[{"role": "user", "content": content}], add_generation_prompt=True, **self._named
            )
        except Exception as error:  # A template can raise nearly anything.
            raise UserError(f"The model's chat template failed: {error}") from None
        text = text.replace(self.format.placeholder or _SLOT, _SLOT)
        if text.count(_SLOT) != len(pieces) - 1:
            raise UserError(f"The model's chat template placed {text.count(_SLOT)} of {len(pieces) - 1} images.")
        return text

    def _image_text(self, views: Sequence[View], tokens: str) -> str:
        if self.format.style == "gemma3":
            one = f"\n\n{self._named['boi_token']}{tokens}{self._named['eoi_token']}\n\n"
            # Gemma 3 was trained with these very words.
            lead = f"Here is the original image {one} and here are some crops to help you see better "
            return lead + " ".join([one] * (len(views) - 1)) if len(views) > 1 else one
        if self.format.style == "idefics3":
            around, tiles = "<fake_token_around_image>", [view.tile for view in views if view.tile]
            rows = [
                "".join(f"{around}<row_{row}_col_{column}>{tokens}" for row, column in own) + "\n"
                for _, own in itertools.groupby(tiles, lambda tile: tile[0])
            ]
            return "".join(rows) + "\n" * bool(rows) + f"{around}<global-img>{tokens}{around}"
        return tokens * len(views)

    def prompt(self, text: str, images: Sequence[Sequence[View]], tokens_per_view: int) -> Prompt:
        """With no `tokens_per_view`, a view takes no place, and the tokens after it read it."""
        controls = [token.content for token in self.definition.get_added_tokens_decoder().values() if token.special]
        control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        pieces = self._split(text, len(images))
        literals = (found for piece in pieces for found in control.findall(piece))
        first, *rest = self._render([control.sub(_LITERAL, piece) for piece in pieces]).split(_SLOT)
        slots = _SLOT * max(tokens_per_view, 1)
        whole = first + "".join(
            self._image_text(views, slots) + after for views, after in zip(images, rest, strict=True)
        )
        has_start = "bos_token" in self._named and whole.startswith(self._named["bos_token"])
        slot, literal = map(self._marked.token_to_id, (_SLOT, _LITERAL))
        ids = np.array(
            [
                own
                for token in self._marked.encode(whole, add_special_tokens=not has_start).ids
                for own in (
                    self.encode_text(next(literals, "")) if token == literal else [-1 if token == slot else token]
                )
            ],
            np.int32,
        )
        number = (np.cumsum(ids < 0, dtype=np.int32) - 1) // len(slots)
        if tokens_per_view:
            return Prompt(ids, np.where(ids < 0, number, -1), images)
        return Prompt(ids[ids >= 0], number[ids >= 0], images)

    @functools.cached_property
    def _answer_lead(self) -> str:
        """An answer is set off from a prompt that ends in a word, such as "Assistant:"."""
        return "" if self._render(["", "a"])[-1].isspace() else " "

    def answer_ids(self, answer: str) -> list[int]:
        """What the model is to say, with the token that ends it."""
        return [*self.encode_text(self._answer_lead + usable_text(answer)), self.format.stop_ids[0]]


@dataclasses.dataclass(frozen=True)
class CaptionTokenizer:
    """Pads with -1. A caption that is cut short loses its stop token, so the model does not learn to break off."""

    chat: Chat
    length: int

    def __call__(self, captions: Sequence[str]) -> Int32[np.ndarray, "captions length"]:
        rows = [(self.chat.answer_ids(caption) + [-1] * self.length)[: self.length] for caption in captions]
        return np.array(rows, np.int32).reshape(-1, self.length)

    def is_truncated(self, caption: str) -> bool:
        return len(self.chat.answer_ids(caption)) > self.length

    def decode(self, ids: Sequence[int]) -> str:
        return self.chat.decode(ids)
