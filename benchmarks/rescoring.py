"""Whether the caption that `siglip rescore` chooses is closer to people's captions than a random candidate.

python -m benchmarks.rescoring DATA [--images 50]

Closeness is measured on words alone, so the scoring model has no part in it.
"""

import argparse
import collections
import itertools
import math
import re
import statistics
from collections.abc import Sequence

import numpy as np
import scipy.stats

import siglip_jax
from benchmarks.measuring import print_table
from siglip_jax.data.sources import open_source

PROMPT = "Describe this image in one sentence."


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def rouge_l(candidate: str, references: Sequence[str]) -> float:
    """The F1 of the longest common subsequence, with the reference that gives the highest."""

    def f1(ours: list[str], theirs: list[str]) -> float:
        longest = np.zeros((len(ours) + 1, len(theirs) + 1))
        for (i, a), (j, b) in itertools.product(enumerate(ours), enumerate(theirs)):
            longest[i + 1, j + 1] = max(longest[i, j] + (a == b), longest[i, j + 1], longest[i + 1, j])
        return 2 * longest[-1, -1] / (len(ours) + len(theirs))

    return max(f1(words(candidate), words(reference)) for reference in references)


class Cider:
    """Vedantam, Zitnick and Parikh's (2015), without stemming: the cosine of TF-IDF n-grams, n up to 4, times 10."""

    def __init__(self, references_by_image: Sequence[Sequence[str]]) -> None:
        self._images = len(references_by_image)
        self._seen_in = collections.Counter(
            gram
            for references in references_by_image
            for gram in {gram for text in references for n in range(1, 5) for gram in self._grams(text, n)}
        )

    @staticmethod
    def _grams(text: str, n: int) -> collections.Counter[tuple[str, ...]]:
        return collections.Counter(zip(*(words(text)[start:] for start in range(n)), strict=False))

    def _vector(self, text: str, n: int) -> dict[tuple[str, ...], float]:
        weights = {
            gram: count * math.log(self._images / max(self._seen_in[gram], 1))
            for gram, count in self._grams(text, n).items()
        }
        length = math.hypot(*weights.values()) or 1
        return {gram: weight / length for gram, weight in weights.items()}

    def __call__(self, candidate: str, references: Sequence[str]) -> float:
        pairs = ((self._vector(candidate, n), self._vector(text, n)) for text in references for n in range(1, 5))
        return 10 * statistics.fmean(sum(ours[gram] * theirs.get(gram, 0) for gram in ours) for ours, theirs in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="images with several reference captions each")
    parser.add_argument("--images", type=int, default=50, help="how many, from the first")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--generator", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    args = parser.parse_args()
    records = list(open_source(args.data))
    model, generator = siglip_jax.load(args.model), siglip_jax.load(args.generator)
    measures = {"CIDEr": Cider([record.captions for record in records]), "ROUGE-L": rouge_l}
    scores = collections.defaultdict(list)
    for seed, record in enumerate(records[: args.images]):
        ranked = siglip_jax.rescore(model, record.content(), generator=generator, prompt=PROMPT, crops=False, seed=seed)
        print(f"{record.name}: {ranked[0].text!r}, of {len(ranked)}", flush=True)
        for name, measure in measures.items():
            own = [measure(match.text, record.captions) for match in ranked]
            scores[name].append((own[0], statistics.fmean(own)))
    rows = []
    for name, pairs in scores.items():
        chosen, random = np.array(pairs).T
        low, high = scipy.stats.ttest_rel(chosen, random).confidence_interval()
        gain = f"{np.mean(chosen - random):+.3f} ({low:+.3f} to {high:+.3f})"
        rows.append(
            [name, f"{chosen.mean():.3f}", f"{random.mean():.3f}", gain, f"{np.sum(chosen > random)} of {len(pairs)}"]
        )
    print_table(["", "chosen", "a random candidate", "difference (95%)", "better for"], rows)


if __name__ == "__main__":
    main()
