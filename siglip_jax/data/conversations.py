"""The turns of a conversation, from LLaVA's form or from the `role` and `content` of chat templates."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from siglip_jax.data.images import BrokenExample

IMAGE_MARK = "<image>"
# One user turn, or a list of messages.
Messages = str | Sequence[Mapping[str, Any]]
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    # LLaVA's text-only rows come from ShareGPT, which names the assistant in several ways.
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
_LEADING_MARKS, _TRAILING_MARKS = (
    re.compile(rf"\A(\s*{IMAGE_MARK} *\r?\n)+"),
    re.compile(rf"(\n *{IMAGE_MARK} *\r?)+\Z"),
)


class Turn(NamedTuple):
    # "system", "user" or "assistant".
    role: str
    # The texts before, between and after its pictures.
    pieces: tuple[str, ...]


def read_turns(messages: Any, images: int) -> tuple[Turn, ...]:
    """Pictures go where the user's turns mark them. With no marks, all go before the first question."""
    if isinstance(messages, str):
        turns = [Turn("user", tuple(messages.split(IMAGE_MARK)))]
    elif isinstance(messages, list | tuple) and messages:
        turns = [_read_turn(message, number, images) for number, message in enumerate(messages, 1)]
    else:
        raise BrokenExample(f"A prompt must be a string or a list of messages, not {reprlib.repr(messages)}")
    first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None:
        raise BrokenExample("The conversation has no turn of the user's")
    if (marks := sum(len(turn.pieces) - 1 for turn in turns)) not in (0, images):
        raise BrokenExample(
            f"The prompt has {marks} {IMAGE_MARK} mark(s), for {images} image(s). "
            "Write one for each image, or none to put them all first"
        )
    turns[first] = Turn("user", ("",) * (images - marks) + turns[first].pieces)
    return tuple(turns)


def read_example(messages: Any, images: int) -> tuple[Turn, ...]:
    """The turns to learn from: no answer comes before the first question, and no question after the last answer."""
    turns = read_turns(messages, images)
    first = [turn.role for turn in turns].index("user")
    kept = [turn for number, turn in enumerate(turns) if number > first or turn.role != "assistant"]
    while kept and not (kept[-1].role == "assistant" and kept[-1].pieces[0]):
        kept.pop()
    if not kept:
        raise BrokenExample("The conversation has no answer")
    if sum(len(turn.pieces) - 1 for turn in kept) < images:
        raise BrokenExample("The conversation has no answer after its last image")
    return tuple(kept)


def _read_turn(message: Any, number: int, images: int) -> Turn:
    fields = {str(key).strip().lower(): own for key, own in message.items()} if isinstance(message, Mapping) else {}
    speaker, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value"))
    if speaker is None or not isinstance(content, str | int | float | list):
        raise BrokenExample(
            f"Turn {number} needs `from` and `value`, or `role` and `content`, and is {reprlib.repr(message)}"
        )
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise BrokenExample(f"Turn {number} is from {speaker!r}, and not from human, user, gpt, assistant or system")
    if isinstance(content, list):
        pieces = _read_parts(content, number)
    else:
        pieces = _read_marks(str(content).strip(), images) if role == "user" else [str(content)]
    if role == "user":
        return Turn(role, tuple(pieces))
    if len(pieces) > 1:
        raise BrokenExample(f"Turn {number} has an image, which only the user's turns can")
    return Turn(role, (pieces[0].strip(),))


def _read_marks(text: str, images: int) -> list[str]:
    """LLaVA's files give a mark a line of its own, before the question or after it. Either means that it goes first."""
    pattern = _LEADING_MARKS if _LEADING_MARKS.search(text) else _TRAILING_MARKS
    rest = pattern.sub("", text)
    if rest != text and IMAGE_MARK not in rest:
        return [""] * text.count(IMAGE_MARK) + [rest.strip()]
    # A conversation without pictures may well be about the SVG tag.
    return text.split(IMAGE_MARK) if images else [text]


def _read_parts(parts: list[Any], number: int) -> list[str]:
    pieces = [""]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "image":
            pieces.append("")
        elif kind == "text" and isinstance(part.get("text"), str):
            pieces[-1] += part["text"]
        else:
            raise BrokenExample(f"Turn {number} has a part that is neither text nor an image: {reprlib.repr(part)}")
    return pieces
