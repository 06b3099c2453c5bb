"""Times every command that uses a model, and its Python function, beside `transformers`.

python -m benchmarks.interfaces [--data DATA] [--peer-python PYTHON] [PART ...]
"""

import argparse
import importlib.metadata
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.interfaces import preparing
from benchmarks.interfaces.inputs import GENERATOR, LABELS, MODEL, QUESTION, Inputs
from benchmarks.measuring import print_table

WITH_PEER = ("classify", "rescore", "embed", "search", "eval", "score", "generate", "export")
TASKS = (*WITH_PEER, "duplicates", "plot", "data")


def _arguments(task: str, given: Inputs, out: Path) -> list[Any]:
    photo = given.photos[0]
    limits = "--no-crops", f"--max-new-tokens={given.tokens}"
    return {
        "classify": [MODEL, *given.photos, f"--labels={','.join(LABELS)}"],
        "rescore": [MODEL, photo, *given.captions],
        "embed": [MODEL, given.folder, f"--out={out}.parquet"],
        "search": [given.beside(".parquet"), given.captions[0], f"--model={MODEL}"],
        "duplicates": [given.beside("-few.parquet")],
        "eval": [MODEL, f"--retrieval={given.folder}"],
        "score": [MODEL, given.folder, f"--out={out}.parquet"],
        "plot": [MODEL, given.beside("-pairs"), f"--out={out}.png"],
        "generate": [GENERATOR, f"--image={photo}", f"--prompt={QUESTION}", *limits],
        "export": [MODEL, f"--out={out}"],
        "data": ["check", given.folder, f"--model={MODEL}", f"--out={out}.png"],
    }[task]


def _run(command: list[Any], cache: Path) -> tuple[float, float, str]:
    """Seconds until it has exited, its peak MiB, and its output. `cache` stands for the user's."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(cache), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.time()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.time() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{errors.read()}")
        return seconds, usage.ru_maxrss / 1024, output.read()


def _siglip(cache: Path, *arguments: Any) -> tuple[float, float, str]:
    return _run([sys.executable, "-m", "siglip_jax", *arguments], cache)


def _session(python: str, side: str, task: str, folders: list[Path], cache: Path) -> list[dict[str, Any]]:
    """An answer for each folder. The first is timed from the start of the process."""
    start = time.time()
    output = _run([python, "-m", "benchmarks.interfaces.worker", side, task, *folders], cache)[2]
    answers = list(map(json.loads, output.splitlines()))
    answers[0]["start"] = start
    return [answer | {"seconds": answer["end"] - answer["start"]} for answer in answers]


def _other_load() -> Callable[[], str]:
    """Starts a clock. It tells how many cores other programs have kept busy since, on average. Linux only."""

    def seconds_of_others() -> float:
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])

    start, before = time.time(), seconds_of_others()
    return lambda: f"{max(seconds_of_others() - before, 0) / (time.time() - start):.1f}"


def measure(task: str, folder: Path, peer_python: str) -> list[str]:
    one, many, cache = folder / "one", folder / "many", folder / f"cache-{task}"
    if task == "search":  # An idle file may have left the system's cache.
        for suffix in (".parquet", ".npy"):
            subprocess.run(["cat", Inputs(many).beside(suffix)], stdout=subprocess.DEVNULL, check=True)
    has_sizes, outs = task != "export", (folder / "out" / f"{task}-{number}" for number in itertools.count())

    load = _other_load()

    def command(inputs: Path) -> tuple[float, float, str]:
        return _siglip(cache, task, *_arguments(task, Inputs(inputs), next(outs)))

    def cells(answers: list[dict[str, Any]]) -> list[str]:
        again = statistics.median(answer["seconds"] for answer in answers[1:4])
        return [f"{answers[0]['seconds']:.1f}", f"{again:.2f}", f"{answers[-1]['seconds']:.2f}" if has_sizes else ""]

    # The first call on many compiles or opens what they need, so the second is timed.
    folders = [one] * 4 + [many] * 2 if has_sizes else [one] * 2
    cold, (seconds, peak, _) = command(one)[0], command(one)
    # The peer compiles nothing, so its first call on many will do, unless that opens the vectors.
    for_peer = folders[: None if task in ("search", "export") else -1]
    theirs = _session(peer_python, "peer", task, for_peer, cache) if task in WITH_PEER else []
    row = [task, f"{cold:.1f}", f"{seconds:.1f}", f"{peak:,.0f}", f"{command(many)[0]:.1f}" if has_sizes else ""]
    ours = _session(sys.executable, "ours", task, folders, cache)
    for own, other in zip(ours, theirs, strict=False):
        np.testing.assert_allclose(own["values"], other["values"], atol=5e-3, err_msg=task)
    for scratch in (*folder.glob("tmp*"), folder / "out"):
        shutil.rmtree(scratch, ignore_errors=True)
    peer = [*cells(theirs), f"{theirs[0]['peak']:,.0f}"] if theirs else [""] * 4
    return [*row, *cells(ours), *peer, load()]


def large_files(folder: Path) -> Iterator[list[str]]:
    cache, photos, out = folder / "cache-large", folder / "collection", folder / "collection.parquet"

    def in_python(name: str, before: str, timed: str) -> list[str]:
        load, code = (
            _other_load(),
            f"import time, siglip_jax; {before}; t = time.time(); {timed}; print(time.time() - t)",
        )
        _, peak, output = _run([sys.executable, "-c", code], cache)
        return [name, f"{float(output):.2f}", f"{peak:,.0f}", load()]

    def update(name: str, **expected: int) -> list[str]:
        load = _other_load()
        seconds, peak, output = _siglip(cache, "embed", MODEL, photos, "--out", out, "--json")
        assert expected.items() <= json.loads(output).items()
        return [name, f"{seconds:.1f}", f"{peak:,.0f}", load()]

    opening = f"index = siglip_jax.Index({Inputs(folder / 'many').beside('.parquet')!r}, {MODEL!r})"
    query = "index.search(vector=[1] * 768)"
    yield in_python("`Index` opens 1,000,000 vectors, with the import of JAX", "pass", opening)
    yield in_python("The same, once JAX is imported", "siglip_jax.Index", opening)
    yield in_python("A search by vector, with the file in the system's cache", f"{opening}; {query}", query)
    yield in_python("`index.vectors` loads them", f"{opening}; {query}", "index.vectors")
    yield in_python("A search by vector after that", f"{opening}; index.vectors", query)
    photos.mkdir()
    shutil.copy(Inputs(folder / "one").photos[0], photos)
    update("", embedded=1)
    preparing.grow_collection(photos, out, 100_000)
    yield update("`embed` reads 100,000 small pictures, and finds them unchanged", embedded=0)
    for photo in Inputs(folder / "many").photos[1:6]:
        shutil.copy(photo, photos)
    yield update("`embed` adds 5 photos to them, and reads only those", embedded=5, unchanged=100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of: {', '.join(TASKS)}, large_files; by default all")
    parser.add_argument("--data", help="photos with captions, of which the first are used; by default, made-up ones")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has transformers and torch")
    args = parser.parse_args()
    parts = args.parts or [*TASKS, "large_files"]
    if unknown := set(parts) - {*TASKS, "large_files"}:
        parser.error(f"there is no part {min(unknown)}")
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    print(f"{len(os.sched_getaffinity(0))} cores, jax {importlib.metadata.version('jax')}; times are in seconds")
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, because a child's peak memory starts from its parent's.
        needs_vectors = bool({"search", "large_files"} & set(parts))
        code = f"from {preparing.__name__} import prepare; prepare({name!r}, {args.data!r}, {needs_vectors})"
        subprocess.run([sys.executable, "-c", code], check=True)
        header = ["", "command: cold", "warm", "MiB", "many", "Python: first", "one", "many"]
        rows = (measure(task, Path(name), args.peer_python) for task in parts if task in TASKS)
        print_table([*header, "peer: first", "one", "many", "MiB", "other load"], rows)
        if "large_files" in parts:
            print_table(["", "seconds", "MiB", "other load"], large_files(Path(name)))


if __name__ == "__main__":
    main()
