"""Whether a blip_emoji run's matching head improves on its own embeddings, and what that costs for each query.

    python -m benchmarks.reranking FOLDER [--seeds 3] [--top 16]

For each seed it also trains `emoji`, the same towers with the sigmoid loss alone, on the same examples. Finished runs
in FOLDER are not trained again. The scores are on the 400 test emoji.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import siglip_jax
from benchmarks.measuring import print_table

METRICS = [f"{way}_recall@{k}" for k in (1, 5) for way in ("image_to_text", "text_to_image")]
QUERIES = 40


def milliseconds_per_query(index: siglip_jax.Index) -> float:
    """The median, once the programs are compiled. With reranking, it includes reading and encoding the pictures."""
    (hits,), times = index.nearest(index.vectors[:1], top=QUERIES), []
    for hit in hits:
        start = time.perf_counter()
        index.search(hit.captions[0], top=1)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--top", type=int, default=16)
    args = parser.parse_args()
    config = siglip_jax.load_config("blip_emoji")
    results: dict[str, list[list[float]]] = {"emoji": [], "blip_emoji": [], "blip_emoji, reranked": []}
    for seed in range(args.seeds):
        for name in ("emoji", "blip_emoji"):
            run, vectors = args.folder / f"{name}-{seed}", args.folder / f"{name}-{seed}.parquet"
            siglip_jax.train(name, run, {"seed": seed, "total_examples": config.total_examples, "eval.every": None})
            model = siglip_jax.load(run)
            siglip_jax.embed(model, config.data.eval, vectors)
            reranking = {"rerank": model, "rerank_top": args.top} if name == "blip_emoji" else {}
            scores = siglip_jax.evaluate(model, **reranking)
            ways = [(name, "", {})] + [(f"{name}, reranked", "reranked_", reranking)] * bool(reranking)
            for row, prefix, options in ways:
                cost = milliseconds_per_query(siglip_jax.Index(vectors, model, **options))
                results[row].append([*(scores[prefix + metric] for metric in METRICS), cost])
                print(f"Seed {seed}, {row}:", np.round(results[row][-1], 4).tolist(), flush=True)
    arrays = {name: np.array(own) for name, own in results.items()}
    arrays["the gain from reranking"] = arrays["blip_emoji, reranked"] - arrays["blip_emoji"]
    rows = (
        [name, *(f"{own.mean():.3f} ± {own.std(ddof=args.seeds > 1):.3f}" for own in by_seed.T)]
        for name, by_seed in arrays.items()
    )
    print_table(["mean ± deviation over seeds", *METRICS, "ms for each query"], rows)


if __name__ == "__main__":
    main()
