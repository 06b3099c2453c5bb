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

from siglip_jax.data.conversations import IMAGE_MARK, Messages, Turn, read_turns
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.tokenizer import usable_text
from siglip_jax.data.views import View
from siglip_jax.errors import UserError

# Characters of private use, for an image token, for text that looks like a control token, and for an answer.
_SLOT, _LITERAL, _ANSWER = "\U000f0000", "\U000f0001", "\U000f0002"
# For a checkpoint that has none.
BARE_TEMPLATE = "{{ messages[0].content }}"
_EACH_TURN = "{{ message.content }}{{ stop_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
CAPTION_TEMPLATE = "{{ bos_token }}{% for message in messages %}" + _EACH_TURN
# Earlier caption runs stored this one, which is the same for a single turn.
_ONE_TURN_CAPTION_TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ '\\n' }}"
# BOS follows the images.
PALIGEMMA_TEMPLATE = (
    "{{ raise_exception('PaliGemma starts with a turn of the user') if messages[0].role != 'user' }}"
    "{% set before, image, after = messages[0].content.rpartition('" + _SLOT + "') %}"
    "{{ before }}{{ image }}{{ bos_token }}{{ after }}{{ '\\n' }}{% for message in messages[1:] %}" + _EACH_TURN
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatFormat:
    template: str
    # What the template writes for an image. Without one, it takes a message as a string, and not as a list of parts.
    placeholder: str | None = None
    # The words and tokens that go around an image's tokens.
    style: Literal["plain", "gemma3", "idefics3", "paligemma"] = "plain"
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
    # The number of tokens before the first answer.
    prefix: int = 0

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

    @functools.cached_property
    def _control(self) -> re.Pattern[str]:
        controls = [token.content for token in self.definition.get_added_tokens_decoder().values() if token.special]
        return re.compile("|".join(map(re.escape, filter(None, [*controls, self.format.placeholder]))) or "(?!)")

    def _content(self, turn: Turn) -> Any:
        pieces = (_ANSWER,) if turn.role == "assistant" else turn.pieces
        if not self.format.placeholder:
            return _SLOT.join(pieces)
        parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})]
        return [part for part in parts[1:] if part.get("text") != ""] or [{"type": "text", "text": ""}]

    def _render(self, turns: Sequence[Turn]) -> str:
        """Up to the start of the next answer, with a mark for each picture and for each earlier answer."""
        template = CAPTION_TEMPLATE if self.format.template == _ONE_TURN_CAPTION_TEMPLATE else self.format.template
        messages = [{"role": turn.role, "content": self._content(turn)} for turn in turns]
        named = {"stop_token": self.definition.id_to_token(self.format.stop_ids[0])} | self._named
        try:
            text = _compiled(template).render(messages=messages, add_generation_prompt=True, **named)
        except Exception as error:  # A template can raise nearly anything.
            raise BrokenExample(f"The model's chat template failed: {error}") from None
        text, images = text.replace(self.format.placeholder or _SLOT, _SLOT), sum(len(t.pieces) - 1 for t in turns)
        said = [piece.strip() for turn in turns if turn.role != "assistant" for piece in turn.pieces]
        answers = sum(turn.role == "assistant" for turn in turns)
        if len(turns) > 1 and (text.count(_ANSWER) != answers or not all(piece in text for piece in said)):
            raise BrokenExample("The model's chat template leaves some turns out, so it takes only one question")
        if text.count(_SLOT) != images:
            raise BrokenExample(f"The model's chat template placed {text.count(_SLOT)} of {images} images")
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

    def prompt(self, text: Messages, images: Sequence[Sequence[View]], tokens_per_view: int) -> Prompt:
        """With no `tokens_per_view`, a view takes no place, and the tokens after it read it."""
        if isinstance(text, str):
            text = text.replace(self.format.placeholder or IMAGE_MARK, IMAGE_MARK)
        try:
            turns = read_turns(text, len(images))
            if turns[-1].role != "user":
                raise BrokenExample("The conversation must end with a turn of the user's, for the model to answer")
            return self.sequence(turns, images, tokens_per_view)[0]
        except BrokenExample as error:
            raise UserError(f"{error}.") from None

    def sequence(
        self, turns: Sequence[Turn], images: Sequence[Sequence[View]], tokens_per_view: int
    ) -> tuple[Prompt, Int32[np.ndarray, " tokens"]]:
        """The turns' tokens, and the token to predict after each: that of an answer, its stop token, or -1 for none."""
        private = re.compile(f"[{_SLOT}{_LITERAL}{_ANSWER}]")
        texts = [[private.sub("", piece.encode(errors="ignore").decode()) for piece in turn.pieces] for turn in turns]
        literals = (found for pieces in texts for piece in pieces for found in self._control.findall(piece))
        turns = [
            Turn(turn.role, tuple(self._control.sub(_LITERAL, piece) for piece in pieces))
            for turn, pieces in zip(turns, texts, strict=True)
        ]
        slots = _SLOT * max(tokens_per_view, 1)
        whole, spans = self._spell(turns, [self._image_text(views, slots) for views in images])
        has_start = self.format.style == "paligemma" or whole.startswith(self._named.get("bos_token", _ANSWER))
        encoding = self._marked.encode(whole, add_special_tokens=not has_start)
        slot, literal = map(self._marked.token_to_id, (_SLOT, _LITERAL))
        tokens = [
            (own, *offsets)
            for token, offsets in zip(encoding.ids, encoding.offsets, strict=True)
            for own in (self.encode_text(next(literals, "")) if token == literal else [-1 if token == slot else token])
        ]
        ids, starts, ends = np.array(tokens, np.int32).reshape(-1, 3).T
        view = (np.cumsum(ids < 0, dtype=np.int32) - 1) // len(slots)
        if tokens_per_view:
            view = np.where(ids < 0, view, -1)
        else:
            ids, starts, ends, view = (own[ids >= 0] for own in (ids, starts, ends, view))
        targets, prefix = np.full_like(ids, -1), len(ids)
        for start, end in spans:
            answer = np.flatnonzero((ends > start) & (starts < end))
            if len(answer) and answer[0]:
                # The stop token is taught even where the template writes none after an answer, as LLaVA's does not.
                targets[answer[0] - 1 : answer[-1] + 1] = [*ids[answer[0] : answer[-1] + 1], self.format.stop_ids[0]]
                prefix = min(prefix, int(answer[0]))
        return Prompt(ids, view, images, prefix), targets

    def _spell(self, turns: Sequence[Turn], pictures: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
        """The whole text, and where each answer starts and ends in it."""
        lead, is_answered = self._answer_lead, turns[-1].role == "assistant"
        # The last answer follows the very text that it would be generated from.
        first, *rest = (self._render(turns[:-1]) + lead + _ANSWER if is_answered else self._render(turns)).split(_SLOT)
        marked = first + "".join(picture + after for picture, after in zip(pictures, rest, strict=True))
        (whole, *rest), spans = marked.split(_ANSWER), []
        for answer, after in zip((turn.pieces[0] for turn in turns if turn.role == "assistant"), rest, strict=True):
            if answer:  # The model writes the space before an answer too.
                spans.append((len(whole.removesuffix(lead)), len(whole) + len(answer)))
            whole += answer + after
        return whole, spans

    @functools.cached_property
    def _answer_lead(self) -> str:
        """An answer is set off from a prompt that ends in a word, such as "Assistant:"."""
        return "" if self._render([Turn("user", ("a",))])[-1:].isspace() else " "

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
