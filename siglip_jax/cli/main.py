"""Runs a command: results on standard output, logs on standard error, and no traceback for a user's mistake."""

import gc
import importlib
import io
import json
import logging
import math
import os
import signal
import sys
from argparse import Namespace
from typing import Any

from siglip_jax.allocator import reuse_freed_memory
from siglip_jax.cli.output import Output
from siglip_jax.cli.parser import parse
from siglip_jax.errors import Stopped, TransportError, UserError
from siglip_jax.terminal import printable


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps it to keep lines above the bar.
        print(printable(self.format(record), keep="\n"), file=sys.stderr, flush=True)


def _set_up(lasting_workdir: str) -> None:
    log = logging.getLogger("siglip_jax")
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax and TFDS log routine events as warnings and errors.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A caption must not crash an ASCII terminal.
    reuse_freed_memory()
    from siglip_jax.files import lasting_cache

    # Compiled programs are kept between invocations. JAX reads these when it is imported.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(lasting_cache("xla", lasting_workdir)))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def _import_for_good(module: str) -> None:
    """Hides what the import makes from the garbage collector, whose passes over it take a tenth of a short command."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _run(args: Namespace) -> Output | None:
    """None on a host that leaves the printing to another."""
    if "cluster" not in args:
        return args.handler(args)
    from siglip_jax import cluster, heartbeat

    explicit = {name: getattr(args, name) for name in ("coordinator", "num_processes", "process_id")}
    with heartbeat.exiting_when_stalled(args.stall_minutes if args.cluster or args.coordinator else 0):
        cluster.connect(args.cluster, timeout=args.peer_timeout, **explicit)
        output = args.handler(args)
    return output if cluster.is_leader() else None


def main(arguments: list[str] | None = None) -> int:
    in_cluster = False
    try:
        parsed = parse(sys.argv[1:] if arguments is None else arguments)
        in_cluster = bool(getattr(parsed, "cluster", None) or getattr(parsed, "coordinator", None))
        _set_up(getattr(parsed, "workdir", "") if in_cluster else "")
        if "config" not in parsed:  # A config is checked before JAX is imported.
            _import_for_good("siglip_jax.inference.loading")
        if output := _run(parsed):
            print(
                json.dumps(_finite(output.fields)) if parsed.json else printable(output.text, keep="\n\t"), flush=True
            )
            return output.exit_status
        return 0
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return stopped.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except (UserError, TransportError, OSError) as error:
        print(printable(f"siglip: {error}", keep="\n"), file=sys.stderr, flush=True)
        status = getattr(error, "exit_status", 1)
    except Exception:
        if not in_cluster:
            raise
        logging.getLogger("siglip_jax").exception("This process failed, or lost one of the others:")
        status = 1
    if in_cluster and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)  # A normal exit would wait for the other hosts, which are waiting for this one.
    return status
