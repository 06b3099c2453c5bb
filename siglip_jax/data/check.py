"""`siglip data check`: reads a whole data set and reports what training would meet."""

import array
import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from siglip_jax import files
from siglip_jax.data.chat import CaptionTokenizer
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.images import BrokenExample, Preprocessing
from siglip_jax.data.records import Record, short_hash
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.data.training_set import Part, TrainingSet
from siglip_jax.progress import progress

_SHEET_EXAMPLES = 24


@dataclasses.dataclass
class Report:
    num_images: int = 0
    num_captions: int = 0
    num_classes: int = 0
    num_unreadable: int = 0
    # Empty ones, and images that have none.
    empty_captions: int = 0
    # Those that repeat an earlier one.
    duplicate_captions: int = 0
    duplicate_images: int = 0
    truncated_share: float = 0.0
    text_length: int = 0
    unreadable: list[str] = dataclasses.field(default_factory=list)
    sheet: str | None = None


def inspect(data: TrainingSet, tokenizer: Tokenizer | CaptionTokenizer, *, limit: int | None = None) -> Report:
    report, truncated, labels = Report(text_length=tokenizer.length), 0, set()
    # Eight bytes for each, so that the check of a large set stays small.
    caption_hashes, image_hashes = array.array("B"), array.array("B")
    total = min(data.size, limit or data.size)
    records: Iterator[tuple[Part, Record]] = ((part, record) for part in data.parts for record in part.source)
    with progress("Checking", total) as show, concurrent.futures.ThreadPoolExecutor() as pool:
        while chunk := list(itertools.islice(records, min(256, total - report.num_images))):
            for (part, record), outcome in zip(
                chunk, pool.map(_hash_if_readable, (record for _, record in chunk)), strict=True
            ):
                if isinstance(outcome, str):
                    report.unreadable.append(outcome)
                else:
                    image_hashes.frombytes(outcome)
                captions = part.captions(record)
                report.empty_captions += record.captions.count("") or (not captions and not record.problem)
                report.num_captions += len(captions)
                truncated += sum(map(tokenizer.is_truncated, captions))
                caption_hashes.frombytes(
                    b"".join(short_hash(" ".join(c.casefold().split()).encode(errors="ignore")) for c in captions)
                )
                labels.add(record.label)
            report.num_images += len(chunk)
            show(report.num_images)
    report.duplicate_captions, report.duplicate_images = (
        len(hashes) // 8 - len(np.unique(np.frombuffer(hashes, np.uint64))) for hashes in (caption_hashes, image_hashes)
    )
    report.num_unreadable, report.num_classes = len(report.unreadable), len(labels - {None})
    report.truncated_share = truncated / max(report.num_captions, 1)
    return report


def _hash_if_readable(record: Record) -> bytes | str:
    try:
        return short_hash(record.checked_content())
    except BrokenExample as error:
        return str(error)


def draw_examples(
    data: TrainingSet, preprocessing: Preprocessing, tokenizer: Tokenizer | CaptionTokenizer, path: files.PathLike
) -> None:
    """The first training examples, resized and augmented, with the text that their tokens spell."""
    from siglip_jax import plotting  # Matplotlib is slow to import.

    has_text = all(part.source.has_captions or part.prompts for part in data.parts)
    arrays = ExampleMaker(data, 0, preprocessing, tokenizer if has_text else None)(
        range(min(data.size, _SHEET_EXAMPLES))
    ).arrays
    notes = (
        [tokenizer.decode(ids.tolist()).strip() for ids in arrays["text"]] if has_text else [""] * len(arrays["image"])
    )
    title = f"As the model sees them: {preprocessing.resolution} px, at most {tokenizer.length} tokens"
    plotting.draw_sheet(path, title, list(arrays["image"]), notes)
