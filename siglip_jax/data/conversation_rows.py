"""Turns conversations into rows of arrays, all of one shape."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from siglip_jax.data.augment import Augmenter
from siglip_jax.data.chat import Chat
from siglip_jax.data.conversations import Turn, read_turns
from siglip_jax.data.examples import ExampleMaker, _Example
from siglip_jax.data.images import BrokenExample, Preprocessing, decode
from siglip_jax.data.order import Chance, Draw, generator
from siglip_jax.data.records import Record, short_hash
from siglip_jax.data.sampling import rounded_up
from siglip_jax.data.training_set import Part
from siglip_jax.data.views import WHOLE, Cropping, View, cut_views, most_views

Conversation = tuple[Turn, ...]
ONE_VIEW = (View(np.empty(0), WHOLE),)
# All rows are padded to the longest, so one very long conversation must not set their length.
_USUAL_TEXT_TOKENS = 2048


class Sizes(NamedTuple):
    """Of a row. `answers` counts the tokens that are predicted."""

    length: int
    answers: int
    views: int


@dataclasses.dataclass(frozen=True)
class ConversationEncoder:
    """It cuts pictures and spells turns as generation does."""

    chat: Chat
    preprocessing: Preprocessing
    cropping: Cropping
    tokens_per_view: int
    crops: bool

    def captioned(self, caption: str) -> Conversation:
        """A caption is the answer to the model's default prompt."""
        return *read_turns(self.chat.format.default_prompt, 1), Turn("assistant", (caption,))

    def conversations(self, part: Part, record: Record) -> list[Conversation]:
        return [record.turns] if record.turns else list(map(self.captioned, part.captions(record)))

    def views(self, picture: Any, name: str) -> list[View]:
        return decode(
            picture, name, then=lambda own: cut_views(own, self.preprocessing, self.cropping, crops=self.crops)
        )

    @functools.cached_property
    def most_views(self) -> Sequence[View]:
        """Without their pixels."""
        views = most_views(self.preprocessing, self.cropping) if self.crops else ONE_VIEW
        return [view._replace(pixels=np.empty(0)) for view in views]

    def measure(self, turns: Conversation) -> Sizes:
        """The most that it can need, whatever its pictures' shapes."""
        images = [self.most_views] * sum(len(turn.pieces) - 1 for turn in turns)
        prompt, targets = self.chat.sequence(turns, images, self.tokens_per_view)
        return Sizes(len(prompt.ids), int(np.sum(targets >= 0)), len(prompt.views))

    def usual_limit(self, views: int) -> int:
        """Of a row's length, where none is set."""
        return _USUAL_TEXT_TOKENS + views * self.tokens_per_view

    def row(
        self, name: str, turns: Conversation, images: Sequence[Sequence[View]], sizes: Sizes
    ) -> dict[str, np.ndarray]:
        """Padding is -1. An answer that is cut short loses its stop token, so the model does not learn to break off."""
        try:
            prompt, targets = self.chat.sequence(turns, images, self.tokens_per_view)
        except BrokenExample as error:
            raise BrokenExample(f"{name}: {error}") from None
        if len(prompt.views) > sizes.views:
            raise BrokenExample(f"{name}: has {len(images)} images, which is more than chat.images")
        positions = np.flatnonzero(targets[: sizes.length] >= 0)[: sizes.answers]
        if not len(positions):
            raise BrokenExample(f"{name}: has no answer within the {sizes.length:,} tokens of chat.length")

        def fitted(values: np.ndarray, size: int, padding: int = -1) -> np.ndarray:
            return np.r_[values[:size], [padding] * (size - len(values))].astype(np.int32)

        return {
            "text": fitted(prompt.ids, sizes.length),
            "text_views": fitted(prompt.view, sizes.length),
            "prefix": np.array(prompt.prefix, np.int32),
            # The position that predicts each answer token, and that token.
            "answer_positions": fitted(positions, sizes.answers, 0),
            "answers": fitted(targets[positions], sizes.answers),
        }


def largest(measured: Iterable[Sizes], max_length: int) -> Sizes:
    """A row that holds them all, as far as `max_length` allows. Accelerators prefer multiples of 8."""
    length, answers, views = np.max([Sizes(1, 1, 1), *measured], axis=0).tolist()
    length, answers = (min(rounded_up(own, 8), max_length) for own in (length, answers))
    return Sizes(length, answers, views)


def stacked_views(views: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    """Padded with zeros, which no token reads."""
    stack = np.zeros_like(like)
    for number, view in enumerate(views):
        stack[number] = view
    return stack


@dataclasses.dataclass(kw_only=True)
class ConversationMaker(ExampleMaker):
    """A row's "image" has an entry for each view: its pixels, or with `features` the frozen tower's tokens."""

    encoder: ConversationEncoder
    sizes: Sizes
    # One row's "image".
    like: np.ndarray
    # By the hash of each picture that can be decoded.
    features: Mapping[bytes, Float[np.ndarray, "tokens width"]] | None = None

    def _example(self, position: int, draw: Draw, record: Record) -> _Example:
        pictures, part = record.pictures(), self.data.parts[draw.part]
        turns = record.turns or self.encoder.captioned(self._caption(position, draw, record, part))
        images: list[Sequence[View]] = [
            [View(self.features[key], WHOLE)]
            if self.features and (key := short_hash(picture)) in self.features
            else self.encoder.views(picture, record.name)
            for picture in pictures
        ]
        row = self.encoder.row(record.name, turns, images, self.sizes)
        views = [view.pixels for own in images for view in own]
        if (augment := Augmenter(self.data.config.augment, self.encoder.preprocessing)).is_random:
            rng = generator(self.seed, Chance.AUGMENT, position)
            views = [augment(Image.fromarray(view), rng) for view in views]
        row |= self.fields(record) if self.fields else {}
        key = short_hash(pictures[0]) if pictures else record.picture_key()
        return _Example([stacked_views(views, self.like)], key, "", row)
