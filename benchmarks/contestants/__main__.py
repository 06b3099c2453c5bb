"""Hosts one contestant in a process of its own, and does its work once for each line that it is sent."""

import importlib
import json
import os
import resource
import sys
import time

from benchmarks.measuring import laps, reset_peak, resident_mib

if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    (module, function), settings = sys.argv[1].split("."), json.loads(sys.argv[2])
    if settings.pop("reuse_memory", False):
        from siglip_jax.allocator import reuse_freed_memory

        reuse_freed_memory()
    if settings.pop("limit_memory", False):
        # An allocation then fails in this process, and the kernel does not go looking for one to kill.
        limit = int(0.85 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    contestants = importlib.import_module(f"benchmarks.contestants.{module}")
    work = getattr(contestants, function)(**settings)
    for _ in sys.stdin:
        laps.clear()
        base, start = reset_peak(), time.perf_counter()
        values = work()
        seconds, peak = time.perf_counter() - start, resident_mib("VmHWM")
        on_device = contestants.device_peak_mib()
        answer = {
            "seconds": seconds,
            "first_lap": laps[0] - start if laps else seconds,
            "growth": on_device or peak - base,
            "peak": on_device or peak,
            "values": list(map(float, values)),
        }
        print(json.dumps(answer), file=answers, flush=True)
