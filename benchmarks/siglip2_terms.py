"""What each of SigLIP 2's terms adds to retrieval and to a probe on patch tokens, for equal examples and seconds.

python -m benchmarks.siglip2_terms OUT [--examples N] [--seeds 3]

The sigmoid loss alone is trained for several lengths, and its score at another run's seconds is interpolated between
those. Rows are kept in OUT/results.jsonl, from which a second call carries on.
"""

import argparse
import io
import itertools
import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

import siglip_jax
from benchmarks.measuring import print_table
from siglip_jax.allocator import reuse_freed_memory
from siglip_jax.data.sources import open_source, twemoji
from siglip_jax.evaluation.probe import probe_accuracy

TERMS = ("caption", "box", "consistency", "masked")
# The terms that are on, and the run's length as a multiple of --examples.
RUNS: dict[str, tuple[tuple[str, ...], int]] = {
    "sigmoid": ((), 1),
    "+ caption": (TERMS[:1], 1),
    "+ boxes": (TERMS[:2], 1),
    "+ consistency": (TERMS[:3], 1),
    "+ masked": (TERMS, 1),
    "sigmoid x2": ((), 2),
    "sigmoid x4": ((), 4),
}
PROBED_EMOJI, SCENES, GRID = 20, 400, 4


def segmentation() -> tuple[list[Image.Image], np.ndarray]:
    """Scenes of held-out emoji. A patch's class is the emoji whose box holds its centre, or the background."""
    records = itertools.islice(open_source("tfds:twemoji:test", quiet=True), PROBED_EMOJI)
    emoji, rng = [Image.open(io.BytesIO(record.content())) for record in records], np.random.default_rng(0)
    centres = (np.arange(GRID) + 0.5) * twemoji.SIDE / GRID
    pictures, classes = [], np.full((SCENES, GRID, GRID), PROBED_EMOJI)
    for own in classes:
        chosen = rng.choice(PROBED_EMOJI, 2, replace=False)
        picture, boxes = twemoji.scene([emoji[number] for number in chosen], rng)
        pictures.append(picture)
        for number, (left, top, right, bottom) in zip(chosen, boxes, strict=True):
            own[np.ix_((top <= centres) & (centres < bottom), (left <= centres) & (centres < right))] = number
    return pictures, classes.reshape(SCENES, -1)


def probe(run: Path, pictures: list[Image.Image], classes: np.ndarray) -> float:
    """Fitted to half of the scenes, and scored on the other half's patches that are not background."""
    model = siglip_jax.load(run)
    tokens = np.asarray(
        jax.jit(model.module.apply)({"params": model.params}, model.preprocess(pictures))[2]["image_tokens"]
    )
    (x, test_x), (y, test_y) = np.split(tokens.reshape(-1, tokens.shape[-1]), 2), np.split(classes.ravel(), 2)
    return probe_accuracy(x, y, test_x[test_y < PROBED_EMOJI], test_y[test_y < PROBED_EMOJI])


def train(run: Path, terms: tuple[str, ...], examples: int, seed: int) -> dict[str, float]:
    """The seconds are the processor's, from the first step to the last."""
    stamps: list[float] = []
    settings: dict[str, Any] = {f"siglip2.{term}_weight": 0 for term in TERMS if term not in terms}
    settings |= {
        "seed": seed,
        "total_examples": examples,
        "eval.every": None,
        "checkpoint_every": 10**6,
        "log_every": 1,
    }
    outcome = siglip_jax.train("siglip2_emoji", run, settings, callbacks=[lambda _: stamps.append(time.process_time())])
    recall = statistics.fmean(value for key, value in outcome.scores.items() if key.endswith("@1"))
    return {"recall": recall, "seconds": stamps[-2] - stamps[0]}  # The last row waits for the evaluation.


def report(rows: list[dict[str, Any]]) -> None:
    def column(name: str, key: str) -> list[float]:
        return [row[key] for row in rows if row["run"] == name]

    def spread(values: list[float]) -> str:
        return f"{statistics.fmean(values):.3f} ({min(values):.3f} to {max(values):.3f})"

    plain = {
        key: [np.mean(column(name, key)) for name in RUNS if "sigmoid" in name]
        for key in ("seconds", "recall", "probe")
    }
    table = []
    for name in RUNS:
        seconds = np.mean(column(name, "seconds"))
        rivals = (
            np.interp(np.log(seconds), np.log(plain["seconds"]), plain[key], right=np.nan)
            for key in ("recall", "probe")
        )
        table.append(
            (
                name,
                f"{seconds:.0f}",
                spread(column(name, "recall")),
                spread(column(name, "probe")),
                *(f"{x:.3f}" for x in rivals),
            )
        )
    print_table(("run", "seconds", "R@1", "probe", "sigmoid's R@1 in those seconds", "its probe"), table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--examples", type=int, default=25_600)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    reuse_freed_memory()
    args.out.mkdir(parents=True, exist_ok=True)
    (results := args.out / "results.jsonl").touch()
    rows, scenes = list(map(json.loads, results.read_text().splitlines())), segmentation()
    for seed, (number, (name, (terms, length))) in itertools.product(range(args.seeds), enumerate(RUNS.items())):
        if not any((row["run"], row["seed"]) == (name, seed) for row in rows):
            shutil.rmtree(run := args.out / f"{number}-{seed}", ignore_errors=True)
            rows.append({"run": name, "seed": seed} | train(run, terms, length * args.examples, seed))
            rows[-1]["probe"] = probe(run, *scenes)
            results.write_text("".join(json.dumps(row) + "\n" for row in rows))
    report(rows)


if __name__ == "__main__":
    main()
