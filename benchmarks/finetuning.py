"""What full tuning, top layers, LoRA and averaging each gain and forget, and what they cost.

python -m benchmarks.finetuning OUT --fashion DIR --general CAPTIONS.csv

DIR is from `python -m benchmarks.fashion_mnist`. The table of general photos has the columns `image` and `caption`.
A line of JSON is printed for each model, and kept in OUT/results.jsonl, from which a second call carries on.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import siglip_jax
from siglip_jax.data.records import Record
from siglip_jax.data.sources import open_source

MODEL, EXAMPLES, BATCH = "google/siglip-base-patch16-224", 256, 16
RECIPES: dict[str, dict[str, Any]] = {
    "lora": {"lora.rank": 8, "optimizer.learning_rate": 5e-4},
    "full": {"lora.rank": None, "optimizer.learning_rate": 2e-5},
    "top": {"lora.rank": None, "freeze.image_layers": -2, "freeze.text_layers": -2, "optimizer.learning_rate": 1e-4},
}


def write(path: Path, records: Iterable[Record], count: int) -> Path:
    """The first `count` pictures, with at most two captions each."""
    chosen = list(itertools.islice(records, count))
    texts = (
        {"caption": [r.captions[:2] for r in chosen]} if chosen[0].captions else {"label": [r.label for r in chosen]}
    )
    pq.write_table(pa.table({"image": [record.content() for record in chosen], **texts}), path)
    return path


def score(model: Any, data: Path) -> float:
    """Accuracy, or the mean of both directions' recall at 1."""
    if open_source(data, quiet=True).has_labels:
        return siglip_jax.evaluate(model, zeroshot=data)["top1"]
    return sum(value for key, value in siglip_jax.evaluate(model, retrieval=data).items() if key.endswith("@1")) / 2


def tune(run: Path, data: Path, recipe: dict[str, Any]) -> dict[str, float]:
    settings = recipe | {"init_from": MODEL, "data.train": data, "data.holdout": 0, "batch_size": BATCH, "epochs": 1}
    flags = [f"--config.{field}={value}" for field, value in settings.items()]
    shutil.rmtree(run, ignore_errors=True)
    process = subprocess.Popen(
        [sys.executable, "-m", "siglip_jax", "train", "finetune", "--workdir", run, *flags], stdout=sys.stderr
    )
    _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{run} failed.")
    stored = sum(path.stat().st_size for path in (run / "checkpoints").rglob("*") if path.is_file())
    return {
        "cpu_seconds": used.ru_utime + used.ru_stime,
        "peak_gb": used.ru_maxrss / 1e6 * 1.024,
        "checkpoint_mb": stored / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fashion", type=Path, required=True)
    parser.add_argument("--general", required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    (results := args.out / "results.jsonl").touch()
    done = {(row["set"], row["recipe"]) for row in map(json.loads, results.read_text().splitlines())}
    general = write(args.out / "general.parquet", open_source(args.general), 100)

    def report(name: str, recipe: str, model: Any, test: Path, **costs: float) -> None:
        model = siglip_jax.load(model)
        row = {"set": name, "recipe": recipe, "own": score(model, test), "general": score(model, general)} | costs
        with results.open("a") as file:
            print(json.dumps(row), file=file)
        print(json.dumps(row), flush=True)

    sets = {"fashion": (f"{args.fashion}/{{}}.parquet", 200), "emoji": ("tfds:twemoji:{}", 150)}
    for name, (where, scored) in sets.items():
        train = write(args.out / f"{name}-train.parquet", open_source(where.format("train")), EXAMPLES)
        test = write(args.out / f"{name}-test.parquet", open_source(where.format("test")), scored)
        for recipe, settings in RECIPES.items():
            run = args.out / f"{name}-{recipe}"
            if (name, recipe) not in done:
                report(name, recipe, run, test, **tune(run, train, settings))
            if recipe != "top" and (name, f"{recipe} averaged") not in done:
                report(name, f"{recipe} averaged", siglip_jax.merge(MODEL, run), test)
        if (name, "none") not in done:
            report(name, "none", MODEL, test)


if __name__ == "__main__":
    main()
