"""What each way of training gives for equal seconds, from pixels, with the `mini` towers and 64 patches.

python -m benchmarks.methods OUT --train DATA --test DATA --teacher-embeddings FILE [--patch-size N] [METHOD ...]

First it times each method on one core and writes OUT/budgets.json, unless that is there. Then it trains with those
budgets on whatever devices it has, which changes no result, and prints a table of all the methods in OUT.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import siglip_jax
from benchmarks.measuring import print_table
from siglip_jax.allocator import reuse_freed_memory

BATCH, SEEDS, EARLY = 128, (0, 1, 2), 0.8
# The other methods take the rate that Muon chose.
RATES = {"adamw_bias_-10": [0.001, 0.003, 0.009], "adamw": [0.001, 0.003, 0.009], "muon": [0.003, 0.009, 0.027]}
Settings = dict[str, Any]


def methods(resolution: int, embeddings: str) -> dict[str, Settings]:
    """Each is a change to the `emoji` config."""
    plain = {"optimizer.schedule": "cosine", "loss.bias_lr_multiplier": 1, "loss.scale_lr_multiplier": 1}
    taught = {"distill.embeddings": embeddings}
    return {
        "adamw_bias_-10": plain | {"optimizer.name": "adamw", "loss.initial_bias": -10},
        "adamw": plain | {"optimizer.name": "adamw"},
        "muon": plain,
        "default": {},
        "ema": {"optimizer.ema_decay": 0.98},
        "layer_decay": {"optimizer.layer_decay": 0.75},
        "crop_and_flip": {"data.augment.min_crop_area": 0.6, "data.augment.flip": True},
        "drop_patches": {"stages": [{"until": EARLY, "drop_patches": 0.5}]},
        "small_first": {"stages": [{"until": EARLY, "resolution": resolution // 2, "text_length": 12}]},
        "distill": taught,
        "distill_features": taught | {"distill.feature_weight": 10, "model.image.projector": "linear"},
    }


def _train(settings: Settings, **hooks: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return siglip_jax.train("emoji", folder, settings | {"eval.every": None}, **hooks).scores


def seconds_per_example(settings: Settings, epoch: int) -> float:
    """CPU time of the whole process, once the data has been through every cache."""

    def measure(stages: list[Settings]) -> float:
        ticks: list[float] = []
        short = {"total_examples": epoch + 13 * BATCH, "log_every": 1, "data.eval": None, "stages": stages}
        _train(settings | short, callbacks=[lambda _: ticks.append(time.process_time())])
        print(f"{(seconds := (ticks[-4] - ticks[-12]) / (8 * BATCH)) * 1000:.2f} ms for an example", file=sys.stderr)
        return seconds

    if stages := settings.get("stages"):
        return EARLY * measure([stages[0] | {"until": 1}]) + (1 - EARLY) * measure([])
    return measure([])


def tuned(settings: Settings, rates: list[float], metric: str) -> dict[str, Any]:
    """Of several rates, the first seed chooses on a tenth of the training data. A best one at the edge adds another."""
    settings = settings | {"data.holdout": 0.1, "sweep.validation": "holdout", "checkpoint_every": 10**6}
    tried: dict[float, dict[str, float]] = {}
    while rates:
        tried |= {rate: _train(settings | {"optimizer.learning_rate": rate}) for rate in rates}
        best = max(tried, key=lambda rate: tried[rate][f"holdout/{metric}"])
        rates = [best / 3] * (best == min(tried)) + [best * 3] * (best == max(tried)) if 1 < len(tried) < 5 else []
    others = [_train(settings | {"optimizer.learning_rate": best, "seed": seed}) for seed in SEEDS[1:]]
    return {"rate": best, "scores": [own[metric] for own in (tried[best], *others)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("methods", nargs="*")
    for name in ("--train", "--test", "--teacher-embeddings"):
        parser.add_argument(name, required=True)
    parser.add_argument("--patch-size", type=int, default=8)
    parser.add_argument("--metric", default="text_to_image_recall@10")
    parser.add_argument("--seconds", type=float, default=120, help="of one core")
    parser.add_argument("--budgets-only", action="store_true")
    args = parser.parse_intermixed_args()
    reuse_freed_memory()
    from siglip_jax.data.sources import open_source

    size = {"model.image.resolution": 8 * args.patch_size, "model.image.patch_size": args.patch_size}
    common = size | {"data.train": args.train, "data.eval": args.test, "compute.dtype": "float32", "data.workers": 0}
    every = {name: common | own for name, own in methods(8 * args.patch_size, args.teacher_embeddings).items()}
    if "distill_features" in (args.methods or every):
        every["distill_features"]["model.embed_dim"] = open_source(args.teacher_embeddings).embedding_dim
    args.out.mkdir(parents=True, exist_ok=True)
    if not (file := args.out / "budgets.json").exists():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        epoch = open_source(args.train).size
        costs = {name: seconds_per_example(own, epoch) for name, own in every.items()}
        file.write_text(json.dumps({name: int(args.seconds / cost) // BATCH * BATCH for name, cost in costs.items()}))
    budgets = json.loads(file.read_text())
    for name in () if args.budgets_only else args.methods or every:
        if not (path := args.out / f"{name}.json").exists():
            rates = RATES.get(name) or [json.loads((args.out / "muon.json").read_text())["rate"]]
            path.write_text(json.dumps(tuned(every[name] | {"total_examples": budgets[name]}, rates, args.metric)))
    found = {name: json.loads(path.read_text()) for name in every if (path := args.out / f"{name}.json").exists()}
    rows = [
        [name, f"{budgets[name]:,}", f"{own['rate']:.2g}", *(f"{of(own['scores']):.3f}" for of in (fmean, stdev))]
        for name, own in found.items()
    ]
    print_table(["method", "examples", "rate", args.metric, "standard deviation"], rows)


if __name__ == "__main__":
    main()
