"""What every measurement shares. It imports neither JAX nor PyTorch."""

import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# When the present piece of work passed a point that is timed on its own.
laps: list[float] = []


def lap() -> None:
    laps.append(time.perf_counter())


def resident_mib(field: str = "VmRSS") -> float:
    """The process's resident size now, or with "VmHWM" its peak. Linux only."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak() -> float:
    """Starts the peak anew, and returns the resident size that it starts from."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_mib()


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print("", "| " + " | ".join(header) + " |", "|---" * len(header) + "|", sep="\n")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
