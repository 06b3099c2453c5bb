"""Turns positions of the stream into rows of arrays."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from siglip_jax import patches
from siglip_jax.config.stages import Form, Stages
from siglip_jax.data.images import BrokenExample, Preprocessing
from siglip_jax.data.order import Chance, Draw, generator
from siglip_jax.data.pictures import Pictures
from siglip_jax.data.records import Record, short_hash
from siglip_jax.data.teacher import TeacherInputs
from siglip_jax.data.training_set import Part, TrainingSet
from siglip_jax.data.vector_table import VectorTable
from siglip_jax.errors import UserError

_MAX_STAND_INS = 200


class Rows(NamedTuple):
    # "image" (pixels or features), "image_keys" and "key"; perhaps "view", "text", "text_keys" and fields.
    arrays: dict[str, np.ndarray]
    # What was wrong with each example that had to be replaced.
    broken: list[str]


class _Example(NamedTuple):
    views: list[np.ndarray]
    image_key: bytes
    caption: str
    fields: Mapping[str, np.ndarray]
    problem: str | None = None


@dataclasses.dataclass(frozen=True)
class Fields:
    """Further arrays for each row of a batch, which `read` makes of its record."""

    read: Callable[[Record], Mapping[str, Any]]
    # Each as it is in one example.
    like: Mapping[str, np.ndarray]

    @classmethod
    def found_in(cls, records: Sequence[Record], read: Callable[[Record], Mapping[str, Any]]) -> "Fields":
        """Those that have one shape in all `records`, and fit in the 32 bits that JAX gives them."""
        rows, like = [read(record) for record in records if not record.problem], {}
        for name in {name for row in rows for name in row} - {
            "image",
            "view",
            "text",
            "key",
            "image_keys",
            "text_keys",
        }:
            values = [np.asarray(row[name]) for row in rows if name in row]
            dtype = {"b": bool, "f": np.float32}.get(np.result_type(*values).kind, np.int32)
            if all(_holds(np.zeros(values[0].shape, dtype), value) for value in values):
                like[name] = np.zeros(values[0].shape, dtype)
        return cls(read, dict(sorted(like.items())))

    def __call__(self, record: Record) -> dict[str, np.ndarray]:
        found = self.read(record)
        for name, like in self.like.items():
            if name not in found or not _holds(like, np.asarray(found[name])):
                raise BrokenExample(
                    f"{record.name}: its {name} is not {like.dtype} of shape {like.shape}, as the others' is"
                )
        return {name: np.asarray(found[name]).astype(like.dtype) for name, like in self.like.items()}


def _holds(like: np.ndarray, value: np.ndarray) -> bool:
    return value.shape == like.shape and (like.dtype.kind == "f" or np.array_equal(value.astype(like.dtype), value))


@dataclasses.dataclass
class ExampleMaker:
    """Without a `tokenize`, a row has no text. Without a `preprocessing`, it has only the key of its picture."""

    data: TrainingSet
    seed: int
    preprocessing: Preprocessing | None
    tokenize: Callable[[Sequence[str]], np.ndarray] | None
    vocab_size: int = 0
    # With 2, a row also has a second augmented "view" of its picture.
    views: int = 1
    fields: Fields | None = None
    teacher: TeacherInputs | None = None
    # With (kept, all), each view has the numbers of that many of its patches, as "image_patches" or "view_patches".
    patches: tuple[int, int] | None = None
    # For "image" or "text": what the frozen layers make of each such input, which a row has as "NAME_frozen".
    frozen: Mapping[str, tuple[VectorTable, tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    # Each makes further arrays of an example, from its position, draw and record.
    extras: Sequence[Callable[[int, Draw, Record], Mapping[str, np.ndarray]]] = ()
    # With these, a batch is made by the maker of its form.
    stages: Stages | None = None
    forms: Mapping[Form, "ExampleMaker"] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._order = self.data.order(self.seed)
        self._pictures = Pictures(self.data, self.seed, self.preprocessing, self.views)
        self.caches_pixels = self._pictures.are_cached

    @property
    def streams(self) -> int | None:
        return self._order.streams

    def twin(self) -> "ExampleMaker":
        """Makes the same rows, with its own position in the shards."""
        twin = copy.copy(self)
        twin._order = self.data.order(self.seed)
        return twin

    def __call__(self, positions: Sequence[int]) -> Rows:
        """The positions lie in one batch, and so in one stage."""
        maker = self.forms[self.stages.at(positions[0])] if self.stages else self
        return maker._rows(positions, self._order.locate(positions))

    def _rows(self, positions: Sequence[int], draws: list[Draw]) -> Rows:
        if any(part.source.is_remote for part in self.data.parts):
            with concurrent.futures.ThreadPoolExecutor(16) as pool:  # An image may be a request of its own.
                examples = list(pool.map(self._usable_example, positions, draws))
        else:
            examples = list(map(self._usable_example, positions, draws))
        arrays = {
            name: np.stack(view)
            for name, view in zip(("image", "view"), zip(*(e.views for e in examples), strict=True), strict=False)
        }
        if self.patches:
            kept = _kept_patches(self.seed, positions, self.views, *self.patches)
            arrays |= {f"{name}_patches": kept[:, view] for view, name in enumerate(arrays)}
        arrays["image_keys"] = _key_words([example.image_key for example in examples])
        arrays["key"] = _random_words(self.seed, Chance.KEY, np.array(positions)).view(np.uint32).reshape(-1, 2)
        arrays |= {name: np.stack([example.fields[name] for example in examples]) for name in examples[0].fields}
        if self.tokenize:
            arrays["text"] = self.tokenize([example.caption for example in examples])
        self._corrupt(positions, arrays)
        if self.tokenize:
            arrays["text_keys"] = _key_words([short_hash(ids) for ids in arrays["text"]])
        for side, (table, shape) in self.frozen.items():
            found = [table.get(short_hash(row.tobytes())) for row in arrays[side]]
            if any(row is None for row in found):
                raise UserError("The training data has changed while the run was reading it.")
            arrays[f"{side}_frozen"] = np.reshape(found, (-1, *shape))  # type: ignore[arg-type]
        return Rows(arrays, [example.problem for example in examples if example.problem])

    def every_input(self, side: str) -> Iterator[np.ndarray]:
        """Each "image" or "text" that a row can have, for listed data without augmentation. Some may repeat."""
        for number, part in enumerate(self.data.parts):
            for place, record in enumerate(part.source):
                with contextlib.suppress(BrokenExample):  # It is met and counted in its turn.
                    if side == "image":
                        yield self._pictures(0, Draw(part.source, place, number), record)[0][0]
                    elif self.tokenize:
                        yield from self.tokenize(part.captions(record))

    def _usable_example(self, position: int, draw: Draw) -> _Example:
        """The example at `position`. One that is broken or held out gives way to a seeded choice from its pool."""
        part, problem = self.data.parts[draw.part], None

        def stand_ins() -> Iterator[int]:
            yield from (
                generator(self.seed, Chance.STAND_IN, position).integers(len(draw.pool), size=_MAX_STAND_INS).tolist()
            )

        for place in itertools.chain([draw.place], stand_ins()):
            record = draw.pool[place]
            try:
                if not part.is_held_out(record := record.loaded() if part.excludes else record):
                    return self._example(position, draw._replace(place=place), record)._replace(problem=problem)
            except BrokenExample as error:
                problem = problem or str(error)
        raise UserError(f"Nearly all examples of {part.source.location.where} are unusable. One of them: {problem}.")

    def _example(self, position: int, draw: Draw, record: Record) -> _Example:
        part = self.data.parts[draw.part]
        views, image_key = self._pictures(position, draw, record)
        # Pictures of one class are no more each other's negatives than pictures of one product.
        if group := record.group or (self.tokenize and part.prompts and record.label):
            image_key = short_hash(f"group {group}".encode())
        caption = self._caption(position, draw, record, part) if self.tokenize else ""
        fields = self.fields(record) if self.fields else {}
        fields |= self.teacher(position, draw, record, caption) if self.teacher else {}
        for extra in self.extras:
            fields |= extra(position, draw, record)
        return _Example(views, image_key, caption, fields)

    def _caption(self, position: int, draw: Draw, record: Record, part: Part) -> str:
        captions = part.captions(record)
        if not captions:
            raise BrokenExample(f"{record.name}: has no {'label' if part.prompts else 'caption'}")
        mispaired = self.data.config.corrupt.pairing
        if len(captions) == 1 and not mispaired:
            return captions[0]
        rng = generator(self.seed, Chance.CAPTION, position)
        choice = rng.random()
        if rng.random() < mispaired and not part.is_held_out(other := draw.pool[int(rng.integers(len(draw.pool)))]):
            captions = part.captions(other) or captions
        return captions[int(choice * len(captions))]

    def _corrupt(self, positions: Sequence[int], arrays: dict[str, np.ndarray]) -> None:
        """The paper's robustness study: uniform noise for an image, random tokens for a text."""
        chances = self.data.config.corrupt
        for row, position in enumerate(positions if chances.image or chances.text else ()):
            rng = generator(self.seed, Chance.CORRUPT, position)
            image_draw, text_draw = rng.random(2)
            if image_draw < chances.image and "image" in arrays:
                image = arrays["image"][row]
                image = (
                    image[:, : -patches.GRID_BYTES] if self.preprocessing and self.preprocessing.max_patches else image
                )
                image[...] = (
                    rng.integers(256, size=image.shape) if image.dtype == np.uint8 else rng.normal(size=image.shape)
                )
                arrays["image_keys"][row] = rng.integers(2**32, size=2)
            if text_draw < chances.text and self.tokenize:
                arrays["text"][row] = rng.integers(self.vocab_size, size=arrays["text"].shape[1])


def _random_words(seed: int, stream: int, counters: np.ndarray) -> np.ndarray:
    """64 bits for each counter, by SplitMix64, which gives no two counters the same."""
    start = generator(seed, stream).integers(2**64, dtype=np.uint64)
    words = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> 31


def _kept_patches(seed: int, positions: Sequence[int], views: int, kept: int, patches: int) -> np.ndarray:
    counters = np.array(positions)[:, None, None] * views * patches + np.arange(views * patches).reshape(views, -1)
    return np.sort(_random_words(seed, Chance.PATCHES, counters).argsort()[..., :kept]).astype(np.int32)


def _key_words(keys: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), np.uint32).reshape(-1, 2).copy()
