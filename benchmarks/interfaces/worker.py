"""One Python session: `worker SIDE TASK FOLDER ...` does the task for each folder in turn, and prints a line each."""

import importlib
import json
import sys
import time
from pathlib import Path

from benchmarks.interfaces.inputs import Inputs
from benchmarks.measuring import resident_mib

if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    side, task, *folders = sys.argv[1:]
    work = getattr(importlib.import_module(f"benchmarks.interfaces.{side}"), task)()
    for folder in folders:
        start = time.time()
        values = list(map(float, work(Inputs(Path(folder)))))
        answer = {"start": start, "end": time.time(), "peak": resident_mib("VmHWM"), "values": values}
        print(json.dumps(answer), file=answers, flush=True)
