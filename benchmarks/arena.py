"""Runs contestants in turns, each in its own process, after checking that they compute the same thing."""

import concurrent.futures
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measuring import print_table

Entry = tuple[str, dict[str, Any]]  # A function under contestants/, and its arguments.


class Result(NamedTuple):
    seconds: float
    first_lap: float
    growth: float
    peak: float
    values: list[float]


class Arena(NamedTuple):
    peer_python: str
    rounds: int
    tolerance: float
    # The part of a GPU that each JAX contestant may take.
    share: float = 0.95

    def run(
        self, entries: Mapping[str, Entry], *, same_values: bool = True, one_core: bool = False
    ) -> dict[str, Result | None]:
        """Medians over the rounds. None for a contestant that died, as one does when it runs out of memory."""
        with contextlib.ExitStack() as stack:
            processes = {name: stack.enter_context(self._start(*entry, one_core)) for name, entry in entries.items()}
            # The first call compiles, and gives the values. It is not timed, so all make it at once.
            with concurrent.futures.ThreadPoolExecutor(len(processes)) as pool:
                first = dict(zip(processes, pool.map(_call, processes.values()), strict=True))
            values = {name: answer["values"] for name, answer in first.items() if answer and answer["values"]}
            for name, own in values.items() if same_values else ():
                reference = next(iter(values.values()))
                np.testing.assert_allclose(own, reference, rtol=self.tolerance, atol=self.tolerance / 10, err_msg=name)
            rounds = [{name: _call(processes[name]) for name in entries if first[name]} for _ in range(self.rounds)]
        return {
            name: Result(
                *(statistics.median(answers[name][field] for answers in rounds) for field in Result._fields[:-1]),
                first[name]["values"],
            )
            if all(answers.get(name) for answers in rounds)
            else None
            for name in entries
        }

    def compare(
        self, title: str, entries: Mapping[str, Entry], items: int, *, memory: str = "peak", **options: bool
    ) -> None:
        results = self.run(entries, **options)
        ours = next(iter(results.values()))
        rows = [
            [
                name,
                f"{own.seconds:.3g}",
                f"{items / own.seconds:,.1f}",
                f"{own.seconds / ours.seconds:.2f}" if ours else "-",
                f"{getattr(own, memory):,.0f}",
            ]
            if own
            else [name, "failed", "-", "-", "-"]
            for name, own in results.items()
        ]
        print_table([title, "seconds", "per second", "time / ours", f"MiB ({memory})"], rows)

    def _start(self, function: str, arguments: dict[str, Any], one_core: bool) -> subprocess.Popen[str]:
        python = self.peer_python if function.startswith("in_torch") else sys.executable
        pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if one_core else []
        return subprocess.Popen(
            [*pinned, python, "-m", "benchmarks.contestants", function, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # They share one card.
            env=os.environ
            | {
                "XLA_PYTHON_CLIENT_PREALLOCATE": str(self.share < 0.5).lower(),
                "XLA_PYTHON_CLIENT_MEM_FRACTION": str(self.share),
            },
        )


def _call(process: subprocess.Popen[str]) -> Any:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        os.write(process.stdin.fileno(), b"\n")
    return json.loads(process.stdout.readline() or "null")
