"""`siglip data check`: reads a whole data set and reports what training would meet."""

import collections
import contextlib
import dataclasses
import itertools
import sqlite3
from collections.abc import Iterator

from siglip_jax import files
from siglip_jax.data.chat import CaptionTokenizer
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.groups import check_groups
from siglip_jax.data.images import BrokenExample, Preprocessing
from siglip_jax.data.records import Record, short_hash
from siglip_jax.data.sampling import map_in_threads
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.data.training_set import Part, TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.progress import progress

_SHEET_EXAMPLES = 24
_NAMED = 100
_CLEANED_AWAY = " is empty after the tokenizer's cleaning"
# COCO and Flickr have five, and the most richly described sets about ten.
_PLAUSIBLE_CAPTIONS = 15


@dataclasses.dataclass
class Report:
    # What each source was recognised as, and what was passed over.
    read_as: list[str] = dataclasses.field(default_factory=list)
    tokenizer: str = ""
    num_images: int = 0
    num_captions: int = 0
    num_classes: int = 0
    num_unreadable: int = 0
    # Those of which the tokenizer leaves nothing, and images that have none.
    empty_captions: int = 0
    # Those that repeat an earlier one.
    duplicate_captions: int = 0
    duplicate_images: int = 0
    images_with_many_captions: int = 0
    truncated_share: float = 0.0
    text_length: int = 0
    unreadable: list[str] = dataclasses.field(default_factory=list)
    # The first examples behind each of the other counts, under its name.
    examples: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    sheet: str | None = None


class _Findings:
    def __init__(self) -> None:
        self.counts, self.examples = collections.Counter[str](), dict[str, list[str]]()

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _NAMED:
            self.examples.setdefault(kind, []).append(example)


class _Repeats:
    """Finds repeats on disk, so that the check of a large set stays small in memory."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")
        self.database.execute("CREATE TABLE seen (hash BLOB PRIMARY KEY, name TEXT) WITHOUT ROWID")

    def earlier(self, key: bytes, name: str) -> str | None:
        if self.database.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, name)).rowcount:
            return None
        return self.database.execute("SELECT name FROM seen WHERE hash = ?", (key,)).fetchone()[0]


def inspect(data: TrainingSet, tokenizer: Tokenizer | CaptionTokenizer, *, limit: int | None = None) -> Report:
    report = Report(read_as=[source.summary for source in data.sources], text_length=tokenizer.length)
    findings, repeats, labels, total = _Findings(), _Repeats(), set(), min(data.size, limit or data.size)
    records: Iterator[tuple[Part, Record]] = ((part, record) for part in data.parts for record in part.source)
    blank = tokenizer([""])[0]
    with progress("Checking", total) as show, contextlib.closing(repeats.database):
        for part, record, outcome in map_in_threads(_with_outcome, itertools.islice(records, total)):
            name, captions = record.name, part.captions(record)
            if isinstance(outcome, str):
                report.unreadable.append(outcome)
            elif earlier := repeats.earlier(b"i" + outcome, name):
                findings.add("duplicate_images", f"{name} repeats {earlier}")
            for _ in range(record.captions.count("") or (not captions and not record.problem)):
                findings.add("empty_captions", name)
            if len(record.captions) > _PLAUSIBLE_CAPTIONS:
                findings.add("images_with_many_captions", f"{name} has {len(record.captions):,}")
            for caption, ids in zip(captions, tokenizer(captions), strict=True):
                quoted = f"{name}: {caption[:80]!r}"
                if is_cut := ids[-1] != blank[-1] and tokenizer.is_truncated(caption):
                    findings.add("truncated_share", quoted)
                if (ids == blank).all():
                    findings.add("empty_captions", quoted + _CLEANED_AWAY)
                elif earlier := repeats.earlier(short_hash(caption.encode() if is_cut else ids), name):
                    findings.add("duplicate_captions", f"{quoted} repeats {earlier}")
            labels.add(record.label)
            report.num_images, report.num_captions = report.num_images + 1, report.num_captions + len(captions)
            show(report.num_images)
    report.num_unreadable, report.num_classes = len(report.unreadable), len(labels - {None})
    for kind, count in findings.counts.items():
        setattr(report, kind, count / report.num_captions if kind == "truncated_share" else count)
    report.examples = findings.examples
    report.warnings = list(_warnings(report, data))
    return report


def _with_outcome(item: tuple[Part, Record]) -> tuple[Part, Record, bytes | str]:
    """The picture's key, or why it cannot be read."""
    try:
        record = item[1].loaded()
        record.checked_content()
        return *item, record.picture_key()
    except BrokenExample as error:
        return *item, str(error)


def _warnings(report: Report, data: TrainingSet) -> Iterator[str]:
    if report.images_with_many_captions:
        yield (
            f"Images with more than {_PLAUSIBLE_CAPTIONS} captions: {report.images_with_many_captions:,}. Each line of "
            "a .txt file counts as one. If the later lines are translations or notes, end DATA with #lines=first."
        )
    if cleaned := [example for example in report.examples.get("empty_captions", ()) if example.endswith(_CLEANED_AWAY)]:
        yield f"Some captions hold no words, and all of those become one empty text. {cleaned[0]}."
    for source in data.sources:
        try:
            check_groups(source)
        except UserError as error:
            yield str(error)


def draw_examples(
    data: TrainingSet, preprocessing: Preprocessing, tokenizer: Tokenizer | CaptionTokenizer, path: files.PathLike
) -> None:
    """The first training examples, resized and augmented, with the text that their tokens spell."""
    from siglip_jax import plotting  # Matplotlib is slow to import.

    has_text = all(part.source.has_captions or part.prompts for part in data.parts)
    arrays = ExampleMaker(data, 0, preprocessing, tokenizer if has_text else None, views=1 if has_text else 2)(
        range(min(data.size, _SHEET_EXAMPLES))
    ).arrays
    notes = (
        [tokenizer.decode(ids.tolist()).strip() for ids in arrays["text"]] if has_text else [""] * len(arrays["image"])
    )
    size = (
        f"at most {preprocessing.max_patches} patches"
        if preprocessing.max_patches
        else f"{preprocessing.resolution} px"
    )
    title = f"As the model sees them: {size}, at most {tokenizer.length} tokens"
    plotting.draw_sheet(path, title, list(map(preprocessing.as_picture, arrays["image"])), notes)
