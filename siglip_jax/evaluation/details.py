"""What an evaluation can show besides its overall scores: where the model goes wrong."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from siglip_jax import cluster, files
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError

_MISTAKES, _CLASSES = 24, 30


class Choices(NamedTuple):
    """For each image, two of the candidate texts."""

    # The closest of all, and the closest of those that match it.
    chosen: np.ndarray
    right: np.ndarray
    # By how much cosine the first leads the second.
    margins: np.ndarray


def closest(images: np.ndarray, image_ids: np.ndarray, texts: np.ndarray, text_ids: np.ndarray) -> Choices:
    """An image and a text match when their ids are equal."""
    parts, rows = [], max(2**22 // len(texts), 1)
    for start in range(0, len(images), rows):
        cosines = images[start : start + rows] @ texts.T
        matching = np.where(image_ids[start : start + rows, None] == text_ids, cosines, -np.inf)
        parts.append((cosines.argmax(axis=1), matching.argmax(axis=1), cosines.max(axis=1) - matching.max(axis=1)))
    return Choices(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True)
class Details:
    per_class: bool = False
    # The paths of two figures.
    confusion: files.PathLike | None = None
    mistakes: files.PathLike | None = None

    def check(self, sources: Iterable[Source], *, has_labels: bool, has_pairs: bool) -> None:
        """Before the work, which may be long."""
        if (self.per_class or self.confusion) and not has_labels:
            raise UserError("--per-class and --confusion need images with labels. Give --zeroshot DATA.")
        if self.mistakes and not (has_labels or has_pairs):
            raise UserError("--mistakes goes with --zeroshot DATA or --retrieval DATA.")
        if self.confusion and self.mistakes and files.absolute(self.confusion) == files.absolute(self.mistakes):
            raise UserError(f"The two figures cannot both be written to {self.mistakes}.")
        sources = list(sources)
        for path in filter(None, (self.confusion, self.mistakes)):
            from siglip_jax import plotting  # Matplotlib is slow to import.

            plotting.check_target(path, itertools.chain.from_iterable(source.paths() for source in sources))

    def draw_mistakes(self, source: Source, names: Sequence[str], choices: Choices, texts: Sequence[str]) -> None:
        """The images at which a wrong text leads the right one by most."""
        if not (self.mistakes and cluster.is_leader()):
            return
        from siglip_jax import plotting
        from siglip_jax.inference.pictures import location_of
        from siglip_jax.inference.thumbnails import GAP, thumbnails

        wrong = np.flatnonzero(choices.margins > 0)
        worst = wrong[np.argsort(-choices.margins[wrong], kind="stable")[:_MISTAKES]]
        data = location_of(source.embedding_model or {}) if source.embedding_dim else source
        pictures = thumbnails(data, {names[row] for row in worst}) if data and len(worst) else {}
        notes = [
            f"{names[row][-28:]}\nRight: {plotting.wrapped(texts[choices.right[row]], 45, 1)}\n"
            f"Chosen: {plotting.wrapped(texts[choices.chosen[row]], 45, 1)}"
            for row in worst
        ]
        title = f"{len(wrong):,} of {len(names):,} images are wrong" + ". The worst come first." * bool(len(wrong))
        plotting.draw_sheet(self.mistakes, title, [pictures.get(names[row], GAP) for row in worst], notes)

    def draw_confusion(self, truth: np.ndarray, chosen: np.ndarray, names: Sequence[str]) -> None:
        if not (self.confusion and cluster.is_leader()):
            return
        from siglip_jax import plotting

        shown, counts = confusion_counts(truth, chosen, len(names))
        labels = [plotting.wrapped(names[number], 24, 1) for number in shown]
        columns, side = labels + ["any other"] * (counts.shape[1] > len(shown)), 3 + 0.28 * len(shown)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        with plotting.figure(self.confusion, side + 1.2, side) as figure:
            axes = figure.subplots()
            shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            figure.colorbar(shading, shrink=0.7, label="Share of the true class's images")
            for row, column in np.argwhere(counts):
                colour = "white" if shares[row, column] > 0.6 else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=7)
            axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(labels)), labels)
            which = f"\nThe {len(shown)} most confused of {len(names):,} classes" * (len(shown) < len(names))
            title = f"{np.sum(truth == chosen):,} of {len(truth):,} images are right{which}"
            axes.set(xlabel="Chosen class", ylabel="True class", title=title)


NO_DETAILS = Details()


def confusion_counts(truth: np.ndarray, chosen: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Some classes, and their images by (true, chosen) class.

    Of many classes, those of the most frequent confusions are taken, and a last column stands for all others.
    """
    pairs, frequencies = np.unique(np.stack([truth, chosen], axis=1)[truth != chosen], axis=0, return_counts=True)
    ranked = dict.fromkeys([*pairs[np.argsort(-frequencies, kind="stable")].ravel().tolist(), *range(classes)])
    shown = np.sort(list(ranked)[:_CLASSES])
    positions = np.full(classes, len(shown))
    positions[shown] = range(len(shown))
    counts = np.zeros((len(shown) + 1,) * 2, int)
    np.add.at(counts, (positions[truth], positions[chosen]), 1)
    return shown, counts[:-1, : len(shown) + (len(shown) < classes)]
