"""The commands that train, and those that check or cost a run first."""

import collections
import dataclasses
import sys
from argparse import Namespace
from typing import Any

import siglip_jax
from siglip_jax.cli.arguments import DATA, Commands, add_cluster, positive
from siglip_jax.cli.output import Output, table
from siglip_jax.terminal import printable


def add_commands(command: Commands) -> None:
    train = command("train", _train, "Train and evaluate, or resume the run in the folder.", config=True)
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    add_cluster(train)

    resume = command("resume", _resume, "Carry a run on from its stored config.")
    resume.add_argument("workdir", metavar="DIR", help="the run's folder")
    resume.add_argument(
        "--trust-code", action="store_true", help="run code that the config names, even if it is new here"
    )
    resume.set_defaults(config=None)
    resume.epilog = (
        "A field that does not decide the result, such as microbatch_size, is set with --config.FIELD=VALUE."
    )
    add_cluster(resume)

    check_run = command("check", _check, "Try a run's data and folder, before any hardware is paid for.", config=True)
    check_run.add_argument("--workdir", required=True, metavar="DIR")

    sweep = command("sweep", _sweep, "Run a grid of training runs and write its report.", config=True)
    sweep.add_argument("--workdir", required=True, metavar="DIR")
    sweep.add_argument("--shard", default="0/1", metavar="I/N", help="run only the runs whose index is I mod N")
    sweep.add_argument("--dry-run", action="store_true", help="list the runs with their cost")
    sweep.add_argument(
        "--report-only", action="store_true", help="rebuild the report from what has finished, or from a results.csv"
    )
    add_cluster(sweep)

    plan = command("plan", _plan, "Say whether and how a run fits, without the hardware.", config=True)
    plan.add_argument("--topology", help="such as v4-64, v5e-256, v5p-128, v6e-16, h100-8 or 2xv5e-256")
    plan.add_argument("--utilisation", type=float, default=0.4, help="the share of peak FLOP/s to assume (0.4)")
    plan.add_argument("--price", type=float, metavar="P", help="of one chip for one hour, to show the cost")

    data = command.group("data", "Check a data set.")
    check = data("check", _check_data, "Count a data set, find what is broken, and draw some examples.")
    check.add_argument("data", metavar="DATA", help=DATA)
    check.add_argument("--model", metavar="MODEL", help="judge the data for this model's tokenizer and resolution")
    check.add_argument("--config", metavar="CONFIG", help="or for this config's, with its augmentation")
    check.add_argument("--out", default="data-check.png", metavar="PNG", help="the sheet of examples (data-check.png)")
    check.add_argument("--limit", type=positive, metavar="N", help="read only the first N images")


def _train(args: Namespace) -> Output:
    return _outcome(siglip_jax.train(args.config, args.workdir, args.overrides))


def _resume(args: Namespace) -> Output:
    return _outcome(siglip_jax.resume(args.workdir, args.overrides, trust_code=args.trust_code))


def _check(args: Namespace) -> Output:
    sources = siglip_jax.check(args.config, args.workdir, args.overrides)
    return Output({"sources": sources}, "\n".join([*sources, f"{args.workdir} can take this run."]))


def _sweep(args: Namespace) -> Output:
    result = siglip_jax.sweep(
        args.config, args.workdir, args.overrides, shard=args.shard, dry_run=args.dry_run, report_only=args.report_only
    )
    if args.dry_run:
        columns = ("index", "run", "status", "steps", "examples_seen", "flops", "chip_hours")
        rows = [
            [f"{run[c]:.3g}" if isinstance(run.get(c), float) else run.get(c) for c in columns] for run in result.runs
        ]
        left = [run for run in result.runs if run["status"] not in ("done", "diverged")]
        flops = sum(run["flops"] for run in left)
        text = f"{table([columns, *rows])}\n{len(left)} of {len(rows)} runs are left: {flops:.3g} FLOPs"
    else:
        text = f"{table(collections.Counter(run['status'] for run in result.runs).items())}\n{result.report}"
    failed = not (args.dry_run or args.report_only) and any(run["status"] == "failed" for run in result.runs)
    return Output(dataclasses.asdict(result), text, siglip_jax.UserError.exit_status if failed else 0)


def _plan(args: Namespace) -> Output:
    plan = siglip_jax.plan(args.config, args.topology, args.overrides, utilisation=args.utilisation, price=args.price)
    if "cells" in plan:
        columns = (
            "cell",
            "fits",
            "mesh_fsdp",
            "microbatch_size",
            "hours",
            "chip_hours",
            *["cost"] * (args.price is not None),
        )
        text = table([columns, *([cell.get(column) for column in columns] for cell in plan["cells"])])
    else:
        rows = [
            (f"{key}: {part}", value)
            for key, parts in plan.items()
            if isinstance(parts, dict)
            for part, value in parts.items()
        ]
        text = table(
            [
                *(
                    (key, f"{value:,.1f}" if isinstance(value, float) and value > 1 else value)
                    for key, value in plan.items()
                    if not isinstance(value, dict) and key != "advice"
                ),
                *((key.replace("_bytes", "").replace("bytes_", ""), f"{size / 2**30:.2f} GiB") for key, size in rows),
            ]
        )
    if not plan["fits"]:
        print(f"siglip: {plan['advice']}", file=sys.stderr)
    return Output(plan, text, 0 if plan["fits"] else siglip_jax.UserError.exit_status)


def _check_data(args: Namespace) -> Output:
    report = siglip_jax.check_data(
        args.data, model=args.model, config=args.config, overrides=args.overrides, sheet=args.out, limit=args.limit
    )
    fields = dataclasses.asdict(report)
    rows: list[tuple[str, Any]] = [("read_as", summary) for summary in report.read_as]
    for key, value in fields.items():
        if not isinstance(value, list | dict):
            # Every unreadable image is named, and a few examples of each other count.
            examples = report.unreadable if key == "num_unreadable" else report.examples.get(key, [])[:5]
            rows += [(key, value), *(("", example) for example in examples)]
    for warning in report.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    return Output(fields, table(rows))


def _outcome(outcome: Any) -> Output:
    rows: list[Any] = list(outcome.scores.items()) or [("loss", outcome.loss)]
    fields = {"workdir": outcome.workdir, "steps": outcome.steps, "loss": outcome.loss} | outcome.scores
    if outcome.before:
        rows = [("", "before", "after"), *((key, outcome.before.get(key), value) for key, value in rows)]
        fields["before"] = outcome.before
    if not (line := outcome.merging):
        return Output(fields, table(rows))
    merging = table((key, *(row[key] for row in line)) for key in line[0])
    return Output(fields | {"merging": line}, f"{table(rows)}\n\n{merging}")
