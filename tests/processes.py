"""Starts training runs as real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import time


def free_port():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        return spare.getsockname()[1]


@contextlib.contextmanager
def running(command, folder, *, hosts=1, devices=1, log=None):
    cluster = [f"--coordinator=127.0.0.1:{free_port()}", f"--num-processes={hosts}", "--peer-timeout=10"]
    processes = [
        subprocess.Popen(
            [*command, f"--workdir={folder}", *([*cluster, f"--process-id={host}"] if hosts > 1 else [])],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=log,
            stderr=log,
        )
        for host in range(hosts)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_until(processes, condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "The run hangs."
        assert all(process.poll() is None for process in processes), "The run has ended by itself."
        time.sleep(0.005)


def statuses(processes):
    return [process.wait(600) for process in processes]
