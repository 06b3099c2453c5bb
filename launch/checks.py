"""Asks `siglip` whether a run can work, before anything is paid for."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from launch import cost
from launch.console import CheckFailed, UsageError, require, say
from launch.job import FINISHED, MISTAKE, Job


def check_run(options: argparse.Namespace, jobs: list[Job], *, topology: str | None, chips: int) -> None:
    """Checks the config and its fit for `topology`, if that is known. For a real run, the data and folder too."""
    job = jobs[0]
    if options.max_hours:
        limit = cost.describe(options.max_hours * chips * len(jobs), options.price)
        say(f"--max-hours allows {limit}, and the time to save.")
    if options.skip_checks:
        say("Not checking the config, its fit or the data.")
        return
    _check_config(job, options, topology)
    if not options.dry_run:
        say("Checking the data and the run's folder.")
        result = _siglip(["check", job.config, "--workdir", job.workdir, *job.overrides], options.env)
        _require_success("siglip check", result)


def _check_config(job: Job, options: argparse.Namespace, topology: str | None) -> None:
    say(f"Checking the config{f' and its fit for {topology}' if topology else ''}.")
    # siglip plan needs some hardware, even where only the config is in question.
    result = _siglip(["plan", job.config, "--topology", topology or "h100-1", *job.overrides, "--json"], options.env)
    plan = _plan_in(result.stdout)
    if not topology and "fits" in plan:
        return
    _require_success("siglip plan", result)
    if plan.get("chip_hours") is None:
        say("It fits.")
    else:
        say(f"It fits, and from its first step takes about {cost.describe(plan['chip_hours'], options.price)}.")


def _plan_in(output: str) -> dict[str, Any]:
    try:
        # A config is a program, and may print lines of its own.
        return dict(json.loads(output.strip().rpartition("\n")[2]))
    except (ValueError, TypeError):
        return {}


def _siglip(arguments: list[str], variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    hint = "It checks the run before anything is paid for. Install this checkout, or give --skip-checks."
    # An environment that is used without being activated has no siglip on PATH.
    program = [sys.executable, "-m", "siglip_jax"] if importlib.util.find_spec("jax") else [require("siglip", hint)]
    # The run's XLA flags are meant for its chips, and XLA aborts on one that it does not know.
    variables = {name: value for name, value in variables.items() if name != "XLA_FLAGS"}
    # Somebody is waiting for the answer, so a bucket that is down gets a minute.
    environment = {"SIGLIP_PATIENCE_SECONDS": "60", **os.environ, **variables, "JAX_PLATFORMS": "cpu"}
    return subprocess.run([*program, *arguments], env=environment, capture_output=True, errors="replace")


def _require_success(name: str, result: subprocess.CompletedProcess[str]) -> None:
    if result.stderr.strip():
        say(result.stderr.rstrip())
    if result.returncode == MISTAKE:
        raise UsageError(f"{name} refused the run, so nothing was started.")
    if result.returncode != FINISHED:
        raise CheckFailed(f"{name} failed, so nothing was started. Try again, or give --skip-checks.")
