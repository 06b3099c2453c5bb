"""Whether a short tuning improves SmolVLM's answers about held-out pictures of Fashion-MNIST.

python -m benchmarks.fashion_mnist FASHION
python -m benchmarks.vlm_tuning FASHION OUT [--train 100] [--test 80] [--rank 8]

The released model does not know the ten names. So it is also asked with a list of them, and a usual synonym counts.
"""

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

import siglip_jax
from benchmarks.fashion_mnist import NAMES
from benchmarks.measuring import print_table
from siglip_jax.allocator import reuse_freed_memory
from siglip_jax.data.records import short_hash
from siglip_jax.data.sources import open_source

QUESTION = "What item is this?"
WITH_LIST = f"{QUESTION} Answer with one of: {', '.join(NAMES)}."
MEANINGS = {name: name for name in NAMES} | {"tshirt": "t-shirt", "t shirt": "t-shirt", "pants": "trouser"}
MEANINGS |= {"jeans": "trouser", "jacket": "coat", "purse": "bag", "boot": "ankle boot"}
MEANINGS |= dict.fromkeys(("sweater", "sweatshirt", "hoodie"), "pullover")


def write_questions(data: Path, out: Path, count: int) -> list[dict[str, Any]]:
    """The first pictures of each class, equally many of each, in LLaVA's form."""
    rows, records = [], list(itertools.islice(open_source(data), 50 * count))
    out.mkdir(parents=True, exist_ok=True)
    for name in NAMES:
        for record in [record for record in records if record.label == name][: count // len(NAMES)]:
            (path := out / f"{len(rows)}.png").write_bytes(record.content())
            turns = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": name}]
            rows.append({"image": str(path), "conversations": turns})
    out.with_suffix(".json").write_text(json.dumps(rows))
    return rows


def load(model: Any, seen: dict[bytes, np.ndarray]) -> Any:
    """The tower is frozen, and is most of the cost on a CPU. So all models share its tokens, which `seen` holds."""
    loaded = siglip_jax.load(model)
    run_tower = loaded.features

    def features(views: Any, to_pixels: Any) -> Any:
        keys = [short_hash(view.pixels.tobytes()) for view in views]
        new = {key: view for key, view in zip(keys, views, strict=True) if key not in seen}
        seen.update(zip(new, run_tower(new.values(), to_pixels), strict=True))
        return map(seen.get, keys)

    loaded.features = features
    return loaded


def are_right(model: Any, rows: list[dict[str, Any]], question: str) -> np.ndarray:
    """By the first item that each greedy answer names."""
    answers = model.generate_batch([row["image"] for row in rows], question, crops=False, max_new_tokens=24)
    print(f"{question!r}: {[own.text for (own,) in answers[:: len(rows) // len(NAMES)]]}", flush=True)
    named = [re.search("|".join(MEANINGS), own.text.lower()) for (own,) in answers]
    truths = [row["conversations"][1]["value"] for row in rows]
    return np.array([bool(found) and MEANINGS[found[0]] == truth for found, truth in zip(named, truths, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, default=100)
    parser.add_argument("--test", type=int, default=80)
    parser.add_argument("--rank", type=int, default=8, help="of LoRA; 0 tunes the whole decoder")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    reuse_freed_memory()
    out, seen = args.out.absolute(), {}
    write_questions(args.fashion / "train.parquet", out / "train", args.train)
    rows = write_questions(args.fashion / "test.parquet", out / "test", args.test)
    changes = {"data.train": str(out / "train.json"), "data.holdout": 0, "eval.at_start": False, "seed": args.seed}
    changes |= {"batch_size": 4, "epochs": 2} | (
        {"lora.rank": args.rank, "optimizer.learning_rate": 3e-4} if args.rank else {}
    )
    siglip_jax.train("finetune_vlm", out / "run", changes)
    released = load(siglip_jax.load_config("finetune_vlm").init_from, seen)
    results = {
        "released": are_right(released, rows, QUESTION),
        "released, with the list": are_right(released, rows, WITH_LIST),
    }
    tuned = are_right(load(out / "run", seen), rows, QUESTION)

    def compared(own: np.ndarray) -> str:
        gained, lost = int(np.sum(tuned & ~own)), int(np.sum(own & ~tuned))
        return f"{gained} gained, {lost} lost, p = {scipy.stats.binomtest(gained, max(gained + lost, 1)).pvalue:.2g}"

    table = [[name, f"{own.sum()} of {len(own)}", compared(own)] for name, own in results.items()]
    print_table(
        ["", "right", "the tuned model against it (sign test)"],
        [*table, ["tuned", f"{tuned.sum()} of {len(rows)}", ""]],
    )


if __name__ == "__main__":
    main()
