"""Where to cut a data set's pairs by cosine, judged against pairs that are known to be mismatched."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from siglip_jax import files

# Cosines are counted in steps of one over this, so that memory does not grow with the data.
_STEPS = 10_000
_MISMATCHED_KEPT = (0.1, 0.01, 0.001)


@dataclasses.dataclass(frozen=True)
class Bin:
    low: float
    high: float
    pairs: int
    mismatched: int


@dataclasses.dataclass(frozen=True)
class Threshold:
    cosine: float
    probability: float | None
    # The shares of the data's pairs, and of mismatched ones, that reach it.
    kept: float
    mismatched_kept: float


class CosineCounts:
    def __init__(self) -> None:
        self.pairs, self.mismatched = np.zeros((2, 2 * _STEPS + 1), np.int64)

    def add(self, pairs: np.ndarray, mismatched: np.ndarray) -> None:
        for counts, cosines in ((self.pairs, pairs), (self.mismatched, mismatched)):
            counts += np.bincount(_step_of(cosines), minlength=len(counts))

    def histogram(self, bins: int = 16) -> list[Bin]:
        """Over the range of the data's pairs."""
        return self._bins(np.flatnonzero(self.pairs), bins)

    def _bins(self, steps: np.ndarray, bins: int) -> list[Bin]:
        width = -(-int(steps[-1] + 1 - steps[0]) // bins)
        return [
            Bin(
                _cosine_of(low),
                _cosine_of(low + width),
                *(int(counts[low : low + width].sum()) for counts in (self.pairs, self.mismatched)),
            )
            for low in range(steps[0], steps[-1] + 1, width)
        ]

    def thresholds(self, probability: Callable[[Any], Any] | None = None) -> list[Threshold]:
        """The lowest cosines that keep 10%, 1% and 0.1% of mismatched pairs, as far as there are enough to tell."""
        found = []
        for share in _MISMATCHED_KEPT:
            if share * self.mismatched.sum() >= 5:
                step = int(np.argmax(_share_from(self.mismatched) <= share))
                kept = (float(_share_from(counts)[step]) for counts in (self.pairs, self.mismatched))
                found.append(Threshold(_cosine_of(step), probability and float(probability(_cosine_of(step))), *kept))
        return found

    def advice(self, thresholds: list[Threshold], even_odds: float | None) -> str:
        """`even_odds` is the cosine whose probability is 0.5, if the model has probabilities."""
        sentences = ["There are too few pairs to advise a threshold."]
        if thresholds:
            best = thresholds[:2][-1]
            sentences = [
                f"A cosine of at least {best.cosine:.4f} keeps {best.kept:.1%} of the pairs, and would keep "
                f"{best.mismatched_kept:.1%} of captions paired with another image."
            ]
        if even_odds is not None:
            sentences.append(
                f"A probability of at least 0.5 keeps {_share_from(self.pairs)[_step_of(even_odds)]:.1%}: it assumes "
                "that a match is as rare as in the model's training batches, so true pairs often fall short of it."
            )
        return " ".join(sentences)

    def draw(self, path: files.PathLike) -> None:
        from siglip_jax import plotting  # Matplotlib is slow to import.

        bins = self._bins(np.flatnonzero(self.pairs + self.mismatched), 60)
        edges = [bins[0].low, *(own.high for own in bins)]
        with plotting.figure(path, 7, 4) as figure:
            axes = figure.subplots()
            for counts, colour, label in (
                ([own.mismatched for own in bins], plotting.GREY, "Captions paired with another image"),
                ([own.pairs for own in bins], plotting.BLUE, f"The data's {self.pairs.sum():,} pairs"),
            ):
                axes.stairs(
                    np.divide(counts, max(sum(counts), 1)), edges, fill=True, alpha=0.5, color=colour, label=label
                )
            for threshold, style in zip(self.thresholds(), (":", "--", "-"), strict=False):
                kept, mismatched = threshold.kept, threshold.mismatched_kept
                label = f"{threshold.cosine:.3f} keeps {kept:.1%}, and {mismatched:.1%} of the mismatched"
                axes.axvline(threshold.cosine, color=plotting.ORANGE, linestyle=style, linewidth=1, label=label)
            axes.set(xlabel="Cosine of image and caption", ylabel="Share of pairs")
            figure.legend(loc="outside lower center", ncols=2, fontsize=8)


def _step_of(cosines: Any) -> np.ndarray:
    return np.floor((np.clip(np.asarray(cosines, np.float64), -1, 1) + 1) * _STEPS).astype(int)


def _cosine_of(step: int) -> float:
    return (int(step) - _STEPS) / _STEPS


def _share_from(counts: np.ndarray) -> np.ndarray:
    """For each step and one more, the share of the counts at it or above."""
    return np.append(np.cumsum(counts[::-1])[::-1], 0) / max(counts.sum(), 1)
