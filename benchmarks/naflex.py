"""NaFlex against squashing, with the same model and number of tokens, on rendered lines of text.

python -m benchmarks.naflex OUT [--examples N] [--side 32] [--names 1] [--seeds 3] [--init-from MODEL]

A line is one or more emoji's names, drawn in Pillow's own font. The held-out lines are of the held-out emoji.
The model is that of the `emoji` config. With --init-from, it is a released one whose image tower gets LoRA's adapters.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw, ImageFont

import siglip_jax
from benchmarks.measuring import print_table
from siglip_jax.allocator import reuse_freed_memory
from siglip_jax.data.sources import open_source
from tests.samples import encoded


def write_lines(split: str, path: Path, count: int, repeats: int = 1) -> list[float]:
    """Lines of `count` names, of which each name begins `repeats`. Returns each picture's aspect ratio."""
    font, names = ImageFont.load_default(20), [record.captions[0] for record in open_source(f"tfds:twemoji:{split}")]
    rng, first = np.random.default_rng(0), names * repeats
    names = list(map(", ".join, zip(first, *(rng.permutation(first) for _ in range(count - 1)), strict=True)))
    pictures = [Image.new("L", (round(font.getlength(name)) + 4, 24), "white") for name in names]
    for picture, name in zip(pictures, names, strict=True):
        ImageDraw.Draw(picture).text((2, 0), name, font=font)
    pq.write_table(pa.table({"image": list(map(encoded, pictures)), "caption": names}), path)
    return [picture.width / picture.height for picture in pictures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--examples", type=int, default=102_400)
    parser.add_argument("--side", type=int, default=32, help="of the square, in pixels")
    parser.add_argument("--names", type=int, default=1, help="in a line")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--init-from", help="a fixed-resolution model with patches of 16 px")
    args = parser.parse_args()
    reuse_freed_memory()
    args.out.mkdir(parents=True)
    data = {"data.train": args.out / "train.parquet", "data.eval": args.out / "test.parquet"}
    write_lines("train", data["data.train"], args.names, repeats=args.names)
    ratios = write_lines("test", data["data.eval"], args.names)
    print("Aspect ratios: least, median, most", np.percentile(ratios, (0, 50, 100)))
    common = {field: str(path) for field, path in data.items()} | {"total_examples": args.examples, "eval.every": None}
    common |= {"model.image.resolution": args.side}
    if args.init_from:
        common |= {"init_from": args.init_from, "freeze.towers": ("text",), "batch_size": 16, "eval.at_start": False}
    else:
        common |= {"model.text.length": max(16, 8 * args.names)}
    config, patch = ("finetune", 16) if args.init_from else ("emoji", 8)
    table, patches = [], (args.side // patch) ** 2
    runs = {f"squashed to {args.side} px": {}, f"NaFlex, {patches} patches": {"model.image.max_patches": patches}}
    for number, (name, settings) in enumerate(runs.items()):
        recalls, seconds = [], []
        for seed in range(args.seeds):
            stamps: list[float] = []
            stamp = [lambda _, stamps=stamps: stamps.append(time.process_time())]
            scores = siglip_jax.train(
                config,
                args.out / f"{number}-{seed}",
                common | settings | {"seed": seed, "log_every": 1},
                callbacks=stamp,
            ).scores
            recalls.append(statistics.fmean(value for key, value in scores.items() if key.endswith("@1")))
            seconds.append(stamps[-2] - stamps[0])
        table.append(
            (name, f"{np.mean(recalls):.3f}", " ".join(f"{own:.3f}" for own in recalls), f"{np.mean(seconds):.1f}")
        )
    print_table(("pictures", "R@1", "by seed", "processor seconds in the steps"), table)


if __name__ == "__main__":
    main()
