"""Small data sets that tests make for themselves."""

import io
import itertools
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw
from tensorboardX.record_writer import masked_crc32c

COLOURS = {"red": (220, 30, 30), "green": (30, 160, 60), "blue": (40, 60, 220), "yellow": (240, 220, 40)}
PLACES = {"left": (0, 8, 15, 23), "right": (16, 8, 31, 23), "top": (8, 0, 23, 15)}
TINY = {
    **{
        f"model.{tower}.{field}": size
        for tower in ("image", "text")
        for field, size in (("width", 32), ("mlp_width", 128))
    },
    "model.image.resolution": 16,
    "model.text.length": 8,
    "model.text.vocab_size": 320,
    "batch_size": 24,
    "total_examples": 24 * 4,
    "log_every": 1,
    # The plain recipe, which compiles sooner than the default run's.
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "cosine",
    "optimizer.cooldown": 0.2,
    "loss.initial_bias": -10.0,
    "loss.bias_lr_multiplier": 1.0,
    "loss.scale_lr_multiplier": 1.0,
}


def flags(overrides):
    return [f"--config.{field}={value}" for field, value in overrides.items()]


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def numbered_image(number):
    """A picture from whose colour `number_of` reads the number back."""
    return encoded(Image.new("RGB", (8, 8), (number % 256, number // 256, 7)))


def number_of(pixels):
    return int(pixels[0, 0, 0]) + 256 * int(pixels[0, 0, 1])


def caption_numbers(texts):
    return np.array([[int(text.split()[-1])] for text in texts], np.int32)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def write_shapes(folder):
    rng = np.random.default_rng(0)
    (folder / "images").mkdir()
    for split, copies in (("train", 4), ("test", 1)):
        rows = []
        for copy, colour, place in itertools.product(range(copies), COLOURS, PLACES):
            image = Image.fromarray(rng.integers(225, 256, (32, 32, 3), np.uint8))
            ImageDraw.Draw(image).ellipse(PLACES[place], fill=COLOURS[colour])
            image.save(folder / (name := f"images/{split}-{colour}-{place}-{copy}.png"))
            rows += [{"image": name, "caption": text} for text in (f"{colour} {place}", f"a {colour} dot, {place}")]
        write_jsonl(folder / f"{split}.jsonl", rows)
    write_jsonl(
        folder / "labels.jsonl", [{"image": row["image"], "label": row["caption"].split()[0]} for row in rows[::2]]
    )
    return folder


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member, data = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def write_numbered_shards(folder, sizes, *, side_files=False):
    """Example n has the picture `numbered_image(n)` and the caption "item n"."""
    folder.mkdir(exist_ok=True)
    for shard, (start, stop) in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
        members = [
            pair for n in range(start, stop) for pair in ((f"{n}.png", numbered_image(n)), (f"{n}.txt", f"item {n}"))
        ]
        write_tar(folder / f"{shard:05d}.tar", members)
        if side_files:
            (folder / f"{shard:05d}_stats.json").write_text(json.dumps({"count": 10_000, "successes": stop - start}))
    return folder


def write_pictures(folder, names, start=0):
    """`numbered_image`s under these names, which may have folders in them."""
    for number, name in enumerate(names, start):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(numbered_image(number))
    return folder


def write_table(path, **columns):
    """Parquet, or JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
        return path
    return write_jsonl(path, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


def write_tfrecord(path, payloads):
    with path.open("wb") as file:
        for payload in payloads:
            for part in (struct.pack("<Q", len(payload)), payload):
                file.write(part + struct.pack("<I", masked_crc32c(part)))
