"""Measures this project beside open_clip and transformers, on the GPU if there is one.

python -m benchmarks [--peer-python PYTHON] [PART ...]

The part `gpu` is all that only a GPU shows, in under ten minutes.
"""

import argparse
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.arena import Arena, Entry
from benchmarks.contestants import inputs
from benchmarks.measuring import print_table
from tests import samples

RELEASED, GENERATOR = "google/siglip-base-patch16-224", "HuggingFaceTB/SmolVLM-256M-Instruct"
_SPEED_KEYS = "examples_per_second", "data_wait", "mfu"
REUSE = {"reuse_memory": True}  # What the `siglip` command does to the C library's allocator.


class Benchmarks:
    def __init__(self, arena: Arena, folder: Path, *, on_gpu: bool, compiled: bool) -> None:
        self._arena, self._folder, self._on_gpu, self._compiled = arena, folder, on_gpu, compiled
        self._config = "siglip_b16" if on_gpu else "bench_tiny"

    def gpu(self) -> None:
        """The GPU's tests, the step beside compiled open_clip, the losses, and a real run."""
        if not self._on_gpu:
            sys.exit("JAX finds no GPU.")
        environment = os.environ | {"JAX_PLATFORMS": "cuda"}
        with subprocess.Popen(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"], env=environment
        ) as tests:
            self._weights()
            self._shards()
        self._step(self._peers("open_clip", label=", torch.compile", compiled=True))
        self.train()
        self.losses()
        if tests.returncode:
            sys.exit("The GPU's tests failed.")

    def losses(self) -> None:
        batch = 32_768 if self._on_gpu else 8192
        for name in ("sigmoid", "infonce"):
            work = {"name": name, "batch": batch}
            entries = {
                "ours": ("in_jax.loss", work),
                "dense in JAX": ("in_jax.loss", work | {"dense": True}),
                "open_clip": ("in_torch.loss", work),
            }
            # A GPU's peers compute in TF32, which is our "default".
            for precision in ("high", "default") * self._on_gpu:
                entries[f"ours, precision={precision}"] = "in_jax.loss", work | {"precision": precision}
            if name == "sigmoid":
                entries["open_clip, chunk_size=1024"] = "in_torch.loss", work | {"chunk_size": 1024}
                entries["three bare products"] = "in_jax.three_products", {"batch": batch}
            self._arena.compare(f"{name} loss and gradient, B = {batch:,}", entries, batch, memory="growth")

    def largest_batch(self) -> None:
        """Doubles the batch until open_clip runs out of memory. On a GPU, ours then goes on to 1,048,576."""
        arena, batch, peer_is_alive = self._arena._replace(rounds=1), 16_384, True
        while peer_is_alive or (self._on_gpu and batch <= 2**20):
            work = {"name": "sigmoid", "batch": batch, "limit_memory": not self._on_gpu}
            ours = arena.run({"ours": ("in_jax.loss", work)})["ours"]
            theirs = arena.run({"open_clip": ("in_torch.loss", work)})["open_clip"] if peer_is_alive else None
            said = (f"{own.seconds:.3g} s, {own.peak:,.0f} MiB" if own else "out of memory" for own in (ours, theirs))
            print("B = {:,}: ours {}; open_clip {}".format(batch, *said), flush=True)
            batch, peer_is_alive = 2 * batch, theirs is not None

    def _weights(self) -> str:
        """The same random weights for every contestant, in Hugging Face's format."""
        folder = self._folder / "weights"
        if not folder.exists():
            command = [sys.executable, "-m", "benchmarks.random_weights", self._config, str(folder)]
            subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        return str(folder)

    @property
    def _step_work(self) -> dict[str, Any]:
        # A GPU slows down as it gets hot, so it takes several steps in a row.
        return {"batch": 256, "weights": self._weights(), "steps": 10 if self._on_gpu else 1}

    def _peers(self, *libraries: str, label: str = "", **settings: bool) -> dict[str, Entry]:
        return {
            f"{name}{label}": ("in_torch.step", self._step_work | settings | {"library": name}) for name in libraries
        }

    def _step(self, peers: dict[str, Entry]) -> None:
        # This is what the default chooses, when it has the whole card.
        work = self._step_work | REUSE | {"config": self._config, "remat": "none", "microbatch": 256}
        title, entries = f"training step, {self._config}, batch 256", {"ours": ("in_jax.step", work)} | peers
        self._arena._replace(share=0.35).compare(title, entries, 256 * work["steps"])

    def step(self) -> None:
        both = "open_clip", "transformers"
        # As many at a time as fit in memory.
        groups = [self._peers(*both, label=", torch.compile", compiled=True)] * self._compiled
        if self._on_gpu:
            groups += map(self._peers, both)
        else:
            groups.append(self._peers(*both) | self._peers("open_clip", label=", with our allocator setting", **REUSE))
        for group in groups:
            self._step(group)

    def _shards(self) -> str:
        """JPEGs a little larger than the model reads, as img2dataset writes them. There are too many to be cached."""
        side, size = (256, 2048) if self._on_gpu else (80, 1024)
        if not (folder := self._folder / "shards").exists():
            folder.mkdir()
            pictures = [samples.encoded(photo, "JPEG", quality=90) for photo in inputs.photos(128, side)]
            for shard in range(16):
                rows = list(enumerate(inputs.captions(16 * size)))[shard::16]
                # Bytes after a JPEG's end make it another picture to the loader.
                members = [((f"{n}.jpg", pictures[n % 127] + str(n).encode()), (f"{n}.txt", text)) for n, text in rows]
                samples.write_tar(folder / f"{shard}.tar", [member for pair in members for member in pair])
        return f"{folder}/{{0..15}}.tar"

    def train(self) -> None:
        """What `siglip train` itself reports, reading JPEG shards. On a CPU it takes turns with a peer's bare step."""
        steps, every = (200, 10) if self._on_gpu else (10, 1)
        changes = {"data.train": self._shards(), "data.shuffle_buffer": 8192, "data.lanes": 16, "log_every": every}
        changes |= {
            "batch_size": 256,
            "total_examples": 256 * steps,
            "optimizer.name": "adamw",
            "optimizer.warmup": 0.1,
        }
        changes["data.tokenizer_examples"] = 1024
        rows = []
        for round_ in range(1 if self._on_gpu else self._arena.rounds):
            run, began = self._folder / f"train-{round_}", time.perf_counter()
            _siglip("train", self._config, f"--workdir={run}", *samples.flags(changes))
            seconds, logged = time.perf_counter() - began, samples.read_jsonl(run / "metrics.jsonl")[2:]
            speed, wait, mfu = (np.median([row.get(key, np.nan) for row in logged]) for key in _SPEED_KEYS)
            rows.append([f"{speed:,.1f}", f"{wait:.1%}", f"{mfu:.1%}" if self._on_gpu else "-", f"{seconds:.0f}", "-"])
            if not self._on_gpu and (peer := self._arena.run(self._peers("transformers"))["transformers"]):
                rows[-1][-1] = f"{speed * peer.seconds / 256:.2f}"
        title = f"siglip train {self._config}, pairs/s"
        print_table(
            [title, "data wait", "utilisation", f"seconds for {steps} steps", "/ transformers' bare step"], rows
        )

    def accumulation(self) -> None:
        fits = 256 if self._on_gpu else 32
        rows, work = [], {"weights": self._weights()}
        contestants = {
            "ours": ("in_jax.step", work | REUSE | {"config": self._config}),
            "open_clip": ("in_torch.step", work | {"library": "open_clip"}),
        }
        for name, (function, arguments) in contestants.items():
            sizes = {"one": {"batch": fits}, "many": {"batch": 16 * fits, "microbatch": fits}}
            one, many = self._arena.run(
                {size: (function, arguments | own) for size, own in sizes.items()}, same_values=False
            ).values()
            assert one and many
            speeds = f"{fits / one.seconds:,.1f}", f"{16 * fits / many.seconds:,.1f}"
            rows.append(
                [name, *speeds, f"{many.seconds / 16 / one.seconds:.2f}", f"{one.peak:,.0f}", f"{many.peak:,.0f}"]
            )
        print_table(
            ["", f"pairs/s at {fits}", f"at 16 x {fits}", "cost per pair", f"MiB at {fits}", f"at 16 x {fits}"], rows
        )

    def embedding(self) -> None:
        for tower, count in (("image", 256 if self._on_gpu else 9), ("text", 1024 if self._on_gpu else 30)):
            work = {"model": self._weights() if self._on_gpu else RELEASED, "tower": tower, "count": count}
            entries = {"ours": ("in_jax.embed", work), "transformers": ("in_torch.embed", work)}
            self._arena.compare(f"{count} {tower}s through SigLIP B/16", entries, count)

    def generation(self) -> None:
        rows = []
        for crops in (False, True):
            work = {"model": GENERATOR, "tokens": 64, "crops": crops}
            entries = {"ours": ("in_jax.generate", work), "transformers": ("in_torch.generate", work)}
            # In float32 both must give the very same tokens. In bfloat16 a near tie can go either way.
            for name, own in self._arena._replace(tolerance=0).run(entries, same_values=not self._on_gpu).items():
                assert own
                speed = (len(own.values) - 1) / (own.seconds - own.first_lap)
                rows.append(
                    [
                        name,
                        17 if crops else 1,
                        f"{own.first_lap:.2f}",
                        len(own.values),
                        f"{speed:.1f}",
                        f"{own.peak:,.0f}",
                    ]
                )
        print_table(
            ["SmolVLM-256M", "views", "seconds to the first token", "tokens", "tokens/s after it", "MiB (peak)"], rows
        )

    def loader(self) -> None:
        pictures = [samples.encoded(photo, "JPEG", quality=90) for photo in inputs.photos(32)]
        for shard in range(4):
            members = [
                ((f"{shard}_{n}.jpg", pictures[n % 32]), (f"{shard}_{n}.txt", text))
                for n, text in enumerate(inputs.captions(256))
            ]
            samples.write_tar(self._folder / f"{shard}.tar", [member for pair in members for member in pair])
        work = {"shards": f"{self._folder}/{{0..3}}.tar", "batch": 64, "batches": 16}
        entries = {"ours": ("in_jax.loader", work), "open_clip": ("in_torch.loader", work)}
        title = f"224 px batches from 512 px JPEGs of {np.mean(list(map(len, pictures))) / 1000:.0f} kB, one core"
        self._arena.compare(title, entries, 1024, one_core=True)

    def start(self) -> None:
        """From the command to its first step, with an empty compilation cache and then with a filled one."""
        # This builds the data.
        _siglip("data", "check", "tfds:twemoji:test", "--limit=1", f"--out={self._folder}/check.png")

        def seconds(round_: int, attempt: str) -> float:
            metrics, began = self._folder / f"{attempt}-{round_}" / "metrics.jsonl", time.perf_counter()
            command = [sys.executable, "-m", "siglip_jax", "train", "emoji", f"--workdir={metrics.parent}"]
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(self._folder / f"xla-{round_}")}
            with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
                while not (metrics.exists() and metrics.stat().st_size):
                    if process.poll() is not None:
                        raise subprocess.CalledProcessError(process.returncode, command)
                    time.sleep(0.02)
                process.terminate()
                return time.perf_counter() - began

        rounds = [[seconds(round_, attempt) for attempt in ("cold", "warm")] for round_ in range(self._arena.rounds)]
        cold, warm = np.median(rounds, axis=0)
        print_table(["start of the emoji run", "seconds"], [["cold", f"{cold:.1f}"], ["from the cache", f"{warm:.1f}"]])

    def growth(self) -> None:
        config, sizes = (self._config, (32_768,)) if self._on_gpu else ("emoji", (1024, 8192, 65_536))
        rows = []
        for batch in sizes:
            work = REUSE | {"config": config, "batch": batch, "microbatch": 256}
            result = self._arena._replace(rounds=1).run({"ours": ("in_jax.step", work)})["ours"]
            rows.append(
                [
                    f"{batch:,}",
                    *(
                        [f"{result.seconds:.1f}", f"{batch / result.seconds:,.0f}", f"{result.peak:,.0f}"]
                        if result
                        else ["failed"] * 3
                    ),
                ]
            )
        print_table([f"batch of {config}", "seconds", "pairs/s", "MiB (peak)"], rows)

    def search(self) -> None:
        import siglip_jax

        path, block = self._folder / "million.parquet", inputs.embeddings(10_000)[0]
        table = pa.table(
            {"image": inputs.captions(10_000), "embedding": pa.FixedSizeListArray.from_arrays(block.ravel(), 768)}
        )
        with pq.ParquetWriter(path, table.schema, compression="none", use_dictionary=False) as writer:
            for _ in range(100):
                writer.write_table(table)
        began = time.perf_counter()
        index = siglip_jax.Index(path, RELEASED)
        index.search("a first query, which loads and compiles the text tower")
        loaded = time.perf_counter()
        index.search("a dog in the snow")
        print_table(
            ["1,000,000 vectors of 768", "seconds"],
            [["loading", f"{loaded - began:.1f}"], ["a text query", f"{time.perf_counter() - loaded:.2f}"]],
        )


def _siglip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "siglip_jax", *arguments], check=True, stdout=subprocess.DEVNULL)


def _ask(python: str, code: str) -> str:
    return subprocess.run([python, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    parts = [name for name in vars(Benchmarks) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of: {', '.join(parts)}; by default all but gpu and largest_batch")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has open_clip_torch[training]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    device = _ask(sys.executable, "import jax; print(jax.devices()[0].device_kind)")
    versions = "import importlib.metadata as m; print({n: m.version(n) for n in PEERS})"
    peers = _ask(args.peer_python, versions.replace("PEERS", "('torch', 'open_clip_torch', 'transformers')"))
    print(f"{device}, {len(os.sched_getaffinity(0))} cores; jax {importlib.metadata.version('jax')}, {peers}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/shared-xla"
        arena = Arena(args.peer_python, args.rounds, tolerance=1e-3 if device == "cpu" else 5e-2)
        benchmarks = Benchmarks(arena, Path(folder), on_gpu=device != "cpu", compiled=not args.eager_only)
        for part in args.parts or [part for part in parts if part not in ("gpu", "largest_batch")]:
            getattr(benchmarks, part)()


if __name__ == "__main__":
    main()
