"""Launches a real two-process run into a cloud of stand-ins that keeps failing, and compares it with an unbroken one.

python -m benchmarks.launch_soak [--faults 200] [--seed 0] [--keep FOLDER]

The seed decides the faults and their order. Where in the run each one lands depends on timing too.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.launch_faults import (
    FAILED_REQUESTS,
    PASSING,
    REPLACING,
    STOPPING,
    TARGETS,
    BucketFaults,
    Burst,
    CloudFaults,
)
from launch.checkout import ROOT
from tests import samples
from tests.bucket import Bucket
from tests.launch.world import World, install_stand_ins
from tests.processes import free_port

_INTERVAL = 4
# The run must outlast its faults, and it saves a few times between two that stop it.
_CHECKPOINTS_PER_ROUND = 3


@dataclasses.dataclass
class Round:
    """One fault that stops the run, and those that come while it starts again."""

    stop: str
    failed_requests: list[str] = dataclasses.field(default_factory=list)
    passing: list[str] = dataclasses.field(default_factory=list)
    bursts: list[Burst] = dataclasses.field(default_factory=list)


def schedule(faults: int, rng: random.Random) -> list[Round]:
    """Only one fault in ten stops the run, since a restart takes far longer than any other."""

    def evenly(kinds: Iterable[Any], count: int) -> list[Any]:
        chosen = list(itertools.islice(itertools.cycle(kinds), count))
        rng.shuffle(chosen)
        return chosen

    stops, requests, passing = faults // 10, faults // 7, faults // 4
    rounds = [Round(kind) for kind in evenly(STOPPING, stops)]
    for kind in evenly(FAILED_REQUESTS, requests):
        rng.choice([each for each in rounds if each.stop in REPLACING]).failed_requests.append(kind)
    for kind in evenly(PASSING, passing):
        rng.choice(rounds).passing.append(kind)
    for target, answer in evenly(itertools.product(TARGETS, (502, 503, "drop")), faults - stops - requests - passing):
        rng.choice(rounds).bursts.append(Burst(target, answer, spared=rng.randint(1, 6), length=rng.randint(1, 3)))
    return rounds


def make_world(folder: Path, bucket: Bucket) -> World:
    """A VM's siglip is the real one, on loopback: with --cluster tpu it would ask a metadata service for its peers."""
    (folder / "bin").mkdir(parents=True)
    programs = install_stand_ins(folder / "bin")
    cluster = f"--coordinator=127.0.0.1:{free_port()} --num-processes=2 --peer-timeout=30"
    (programs / "siglip").write_text(
        "#!/bin/bash\n"
        f'if [[ ${{*: -2}} == "--cluster tpu" ]]; then set -- "${{@:1:$#-2}}" {cluster} --process-id="$WORKER"; fi\n'
        f'exec {shlex.quote(sys.executable)} -m siglip_jax "$@"\n'
    )
    world = World(folder, programs, ROOT)
    world.environment |= bucket.environment | {"JAX_PLATFORMS": "cpu", "SIGLIP_PATIENCE_SECONDS": "10"}
    return world


def start(world: World, run: str, *, steps: int, lives: list[dict]) -> subprocess.Popen:
    settings = samples.TINY | {"data.train": "gs://bucket/data/{00001..00008}.tar"}
    settings |= {"data.eval": "gs://bucket/data/00000.tar", "eval.every": 10 * _INTERVAL}
    settings |= {"total_examples": 24 * steps, "checkpoint_every": _INTERVAL, "mesh.fsdp": 2}
    settings |= {"model.image.depth": 1, "model.text.depth": 1}
    world.put("script.json", json.dumps({"workers": 2, "lives": lives}))
    launch = "-m", "launch", "tpu", "--project=p", "--zone=z", "--topology=v4-16", "--spot", "--poll-seconds=0.4"
    # Every restart compiles again.
    launch += ("--env=XLA_FLAGS=--xla_backend_optimization_level=0",)
    train = "train", "emoji", f"--workdir=gs://bucket/{run}", *samples.flags(settings)
    with (world.folder / "launcher.log").open("w") as log:
        command = [sys.executable, *launch, "--", *train]
        world.processes.append(subprocess.Popen(command, cwd=ROOT, env=world.environment, stdout=log, stderr=log))
    return world.processes[-1]


def wait(world: World, condition: Callable[[], object], *, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if world.processes[-1].poll() is not None and not condition():
            fail(world, f"The launcher ended early, with status {world.processes[-1].returncode}.")
        if time.monotonic() > deadline:
            fail(world, "The launch hangs.")
        time.sleep(0.03)


def fail(world: World, message: str) -> None:
    raise SystemExit("\n".join([*(world.folder / "launcher.log").read_text().splitlines()[-40:], message]))


def finish(world: World) -> None:
    launcher = world.processes[-1]
    wait(world, lambda: launcher.poll() is not None, seconds=1200)
    if launcher.returncode or world.cloud()["resources"] or world.vms():
        fail(
            world, f"The launcher ended with status {launcher.returncode} and left {list(world.cloud()['resources'])}."
        )


def last_saved(bucket: Bucket) -> int:
    with bucket.lock:
        saves = [re.fullmatch(r"faulty/checkpoints/(\d+)/commit_success.txt", name) for name in bucket.objects]
    return max((int(save[1]) for save in saves if save), default=0)


def launch_with_faults(
    world: World, bucket: Bucket, rounds: list[Round], rng: random.Random, *, steps: int
) -> collections.Counter[str]:
    spot = {"then": "SUSPENDED"}
    lives, requests = [spot], [""]
    for each in rounds:
        if each.stop in REPLACING:
            lives += [*(rng.choice(FAILED_REQUESTS[kind]) for kind in each.failed_requests), spot]
            requests += [*each.failed_requests, ""]
    bucket.fault = bucket_faults = BucketFaults()
    until = functools.partial(wait, world)
    cloud_faults = CloudFaults(world, bucket_faults, rng, until)
    start(world, "faulty", steps=steps, lives=lives)
    saved, hurried = 0, False
    for number, each in enumerate(rounds, 1):
        bucket_faults.bursts += each.bursts
        for kind in each.passing:
            cloud_faults.disturb(kind)
        # Some come during start-up, but never two in a row: a launcher rightly gives up on a run that never saves.
        hurried = not hurried and rng.random() < 0.25
        if not hurried:
            until(lambda saved=saved: last_saved(bucket) > saved)
        time.sleep(rng.uniform(0, 1))
        cloud_faults.stop_the_run(each.stop)
        saved = last_saved(bucket)
        print(f"{number} of {len(rounds)}: {each.stop}; last checkpoint {saved} of {steps}", flush=True)
    finish(world)
    made = len(world.calls("create"))
    if made != len(lives):
        fail(world, f"The launcher made {made} requests where the faults call for {len(lives)}.")
    return cloud_faults.hits + bucket_faults.hits + collections.Counter(filter(None, requests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="at least 10")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the logs")
    args = parser.parse_args()
    bucket, rng = Bucket(), random.Random(args.seed)
    os.environ.update(bucket.environment, JAX_PLATFORMS="cpu")
    # Its clients read the environment when they are imported.
    from benchmarks.soak import assert_same

    rounds = schedule(args.faults, rng)
    steps = _INTERVAL * _CHECKPOINTS_PER_ROUND * (len(rounds) + 1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        bucket.upload(samples.write_numbered_shards(Path(scratch, "data"), [48, *[96] * 8]), "data")
        started = time.monotonic()
        with contextlib.closing(make_world(folder / "faulty", bucket)) as world:
            hits = launch_with_faults(world, bucket, rounds, rng, steps=steps)
            tpus, minutes = len(world.calls("create")), (time.monotonic() - started) / 60
        for kind, count in sorted(hits.items()):
            print(f"{count:4} {kind}", flush=True)
        # A bucket's caches are shared by its runs, and the unbroken one should owe nothing to the other.
        bucket.fault = lambda method, url: None
        for name in [name for name in bucket.objects if not name.startswith(("data/", "faulty/"))]:
            del bucket.objects[name]
        with contextlib.closing(make_world(folder / "unbroken", bucket)) as world:
            start(world, "unbroken", steps=steps, lives=[{}])
            finish(world)
        assert_same("gs://bucket/faulty", "gs://bucket/unbroken")
    print(
        f"{hits.total()} faults in {minutes:.0f} minutes: all {steps} steps and the final weights are the same, "
        f"bit for bit, and none of the {tpus} requests left a resource."
    )
    if hits.total() < args.faults:
        raise SystemExit(f"{args.faults - hits.total()} faults never hit.")


if __name__ == "__main__":
    main()
