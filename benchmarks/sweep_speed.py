"""Times one `siglip` command from cold in this checkout and in another.

    python -m benchmarks.sweep_speed OTHER_CHECKOUT [sweep CONFIG --config.FIELD=VALUE ...]

Each gets a new process, a new --workdir and an empty cache of compiled programs.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_DEFAULT = [
    *("sweep", "batch_size_emoji", "--config.batch_size=16", "--config.total_examples=8192"),
    "--config.sweep.axes.optimizer.learning_rate=1e-3,3e-3",
]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(checkout: Path, command: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and seconds of all cores."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": f"{scratch}/xla"}
        started, used = time.perf_counter(), _cpu_seconds()
        arguments = [sys.executable, "-P", "-m", "siglip_jax", *command, "--workdir", f"{scratch}/work"]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started, _cpu_seconds() - used
        if done.returncode:
            sys.exit(done.stderr)
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments, times = parser.parse_args(), []
    for name, checkout in (("other", arguments.other.resolve()), ("this", Path(__file__).parents[1])):
        clock, cores = measure(checkout, arguments.command or _DEFAULT)
        print(f"{name}: {clock:.1f} s, {cores:.1f} s of CPU", flush=True)
        times.append(clock)
    print(f"{times[0] / times[1]:.2f} times as fast")


if __name__ == "__main__":
    main()
