"""One handler for each command."""

import collections
import dataclasses
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import siglip_jax
from siglip_jax.terminal import printable


class Output(NamedTuple):
    fields: dict[str, Any]
    text: str
    exit_status: int = 0


def run(args: Namespace) -> Output | None:
    """None on a host that leaves the printing to another."""
    if "cluster" not in args:
        return _HANDLERS[args.command](args)
    from siglip_jax import cluster, heartbeat

    explicit = {name: getattr(args, name) for name in ("coordinator", "num_processes", "process_id")}
    with heartbeat.exiting_when_stalled(args.stall_minutes if args.cluster or args.coordinator else 0):
        cluster.connect(args.cluster, timeout=args.peer_timeout, **explicit)
        output = _HANDLERS[args.command](args)
    return output if cluster.is_leader() else None


def table(rows: Iterable[Sequence[Any]], indent: str = "") -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4f}"
        return f"{value:,}" if type(value) is int else printable(str("-" if value is None else value))

    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _texts(given: Sequence[str], path: str | None) -> list[str]:
    from siglip_jax.data.labels import read_list

    return [*given, *(read_list(path) if path else ())]


def _train(args: Namespace) -> Output:
    return _outcome(siglip_jax.train(args.config, args.workdir, args.overrides))


def _resume(args: Namespace) -> Output:
    return _outcome(siglip_jax.resume(args.workdir, args.overrides, trust_code=args.trust_code))


def _outcome(outcome: Any) -> Output:
    rows: list[Any] = list(outcome.scores.items()) or [("loss", outcome.loss)]
    fields = {"workdir": outcome.workdir, "steps": outcome.steps, "loss": outcome.loss} | outcome.scores
    if outcome.before:
        rows = [("", "before", "after"), *((key, outcome.before.get(key), value) for key, value in rows)]
        fields["before"] = outcome.before
    return Output(fields, table(rows))


def _check(args: Namespace) -> Output:
    sources = siglip_jax.check(args.config, args.workdir, args.overrides)
    return Output({"sources": sources}, "\n".join([*sources, f"{args.workdir} can take this run."]))


def _eval(args: Namespace) -> Output:
    if args.class_names and not args.zeroshot:
        raise siglip_jax.UserError("--class-names goes with --zeroshot DATA.")
    scores = siglip_jax.evaluate(
        args.model,
        retrieval=args.retrieval,
        zeroshot=f"{args.zeroshot}#classes={args.class_names}" if args.class_names else args.zeroshot,
        probe=args.probe,
        captions=args.captions,
        templates=_texts(args.template, args.template_file),
        **{name: getattr(args, name) for name in ("per_class", "confusion", "mistakes", "dtype")},
    )
    overall, classes = [], collections.defaultdict[str, dict[str, float]](dict)
    for key, value in scores.items():
        if match := args.per_class and re.fullmatch(r"(?:.*?/)??class/(.*)/(\w+)", key, re.DOTALL):
            classes[match[1]][match[2]] = value
        else:
            overall.append((key, value))
    text = table(overall)
    if classes:
        worst_first = sorted(classes.items(), key=lambda item: item[1]["top1"])
        rows = [("class", *worst_first[0][1]), *((name, *own.values()) for name, own in worst_first)]
        text += f"\n\n{table(rows)}"
    return Output(scores, text)


def _matches(matches: Sequence[Any], kind: str) -> tuple[list[dict[str, Any]], str]:
    rows = [{kind: m.text, "sigmoid": m.sigmoid, "softmax": m.softmax, "logit": m.logit} for m in matches]
    return rows, table([("sigmoid", "softmax", kind), *((m.sigmoid, m.softmax, m.text) for m in matches)], "  ")


def _classify(args: Namespace) -> Output:
    labels = _texts((args.labels or "").split(","), args.label_file)
    templates = _texts(args.template, args.template_file)
    ranked = siglip_jax.classify(args.model, args.images, labels, templates=templates, top=args.top)
    results, texts = [], []
    for image, matches in zip(args.images, ranked, strict=True):
        rows, text = _matches(matches, "label")
        results.append({"image": image, "label": matches[0].text, "labels": rows})
        texts.append(printable(f"{image}: {matches[0].text}") + f"\n{text}")
    return Output({"results": results}, "\n".join(texts))


def _generation_options(args: Namespace) -> dict[str, Any]:
    names = "prompt", "crops", "max_new_tokens", "samples", "temperature", "top_k", "top_p", "seed"
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _generate(args: Namespace) -> Output:
    if not args.image and args.prompt is None:
        raise siglip_jax.UserError("Give --image IMAGE, --prompt TEXT, or both.")
    answers = siglip_jax.generate(args.model, args.image, **_generation_options(args))
    if not all(answer.finished for answer in answers):
        print("The answer was cut off at --max-new-tokens, or at the end of the context.", file=sys.stderr)
    fields = {"text": answers[0].text, "answers": [dataclasses.asdict(answer) for answer in answers]}
    return Output(fields, "\n\n".join(answer.text for answer in answers))


def _rescore(args: Namespace) -> Output:
    captions = _texts(args.captions, args.caption_file)
    matches = siglip_jax.rescore(
        args.model, args.image, captions, generator=args.generator, **_generation_options(args)
    )
    rows, text = _matches(matches, "caption")
    return Output(
        {"image": args.image, "best": matches[0].text, "captions": rows}, f"{printable(matches[0].text)}\n{text}"
    )


def _embed(args: Namespace) -> Output:
    options = {name: getattr(args, name) for name in ("overwrite", "shard", "dtype", "captions")}
    fields = dataclasses.asdict(result := siglip_jax.embed(args.model, args.data, args.out, **options))
    counts = ", ".join(f"{fields[kind]:,} {kind}" for kind in ("added", "changed", "unchanged", "removed"))
    skipped = f"; {len(result.skipped):,} unreadable images were left out" if result.skipped else ""
    return Output(fields, f"{result.num_images:,} embeddings are in {result.path} ({counts}){skipped}")


def _search(args: Namespace) -> Output:
    from siglip_jax.data.images import SUFFIXES

    paths, text, image = args.paths, args.query, args.image
    # argparse gives PATH every word that it can.
    if text is None and len(paths) > 1 and not (image or paths[-1].endswith(".parquet")):
        *paths, text = paths
    if text and not image and len(text) < 255 and Path(text).suffix.lower()[1:] in SUFFIXES:
        text, image = None, text
    options = {name: getattr(args, name) for name in ("top", "name", "label", "model", "sheet")}
    hits = siglip_jax.search(paths, text, image=image, **options)
    rows = [(hit.score, hit.image, next(iter(hit.captions), "")) for hit in hits]
    return Output({"query": text or image, "hits": [dataclasses.asdict(hit) for hit in hits]}, table(rows))


def _duplicates(args: Namespace) -> Output:
    pairs = siglip_jax.duplicates(args.paths, threshold=args.threshold, name=args.name, label=args.label)
    text = table((pair.score, pair.first.image, pair.second.image) for pair in pairs)
    fields = {"duplicates": [dataclasses.asdict(pair) for pair in pairs]}
    return Output(fields, text or f"No two images have a cosine of {args.threshold} or more.")


def _score(args: Namespace) -> Output:
    result = siglip_jax.score(args.model, args.data, args.out, figure=args.figure, dtype=args.dtype)
    tallest = max(row.pairs for row in result.histogram)
    bars = [(f"{row.low:.3f}", row.pairs, "#" * -(-40 * row.pairs // tallest)) for row in result.histogram]
    thresholds = [
        (f"{row.mismatched_kept:.1%}", row.cosine, row.probability and f"{row.probability:.2g}", f"{row.kept:.1%}")
        for row in result.thresholds
    ]
    skipped = f"; {len(result.skipped):,} unreadable images have no score" if result.skipped else ""
    parts = (
        f"{result.num_pairs:,} pairs are in {result.path}{skipped}",
        table([("cosine", "pairs", ""), *bars]),
        thresholds and table([("mismatched pairs kept", "cosine", "probability", "pairs kept"), *thresholds]),
        result.advice,
    )
    return Output(dataclasses.asdict(result), "\n\n".join(str(part) for part in parts if part))


def _plot(args: Namespace) -> Output:
    options = {name: getattr(args, name) for name in ("pairs", "matrix", "prompt", "crops")}
    data = [args.data, *args.image] if args.image else args.data
    fields = dataclasses.asdict(siglip_jax.plot(args.model, data, args.out, **options))
    nearest = [(f"nearest to {word}", distance) for word, distance in fields.get("nearest", {}).items()]
    return Output(fields, table([*(item for item in fields.items() if item[0] != "nearest"), *nearest]))


def _export(args: Namespace) -> Output:
    path = str(siglip_jax.export(args.model, args.out, format=args.format, push=args.push, public=args.public))
    pushed = {"pushed_to": args.push} if args.push else {}
    return Output({"path": path} | pushed, f"{path}, pushed to {args.push}" if args.push else path)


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


_HANDLERS = {
    "plan": _plan,
    "sweep": _sweep,
    "train": _train,
    "resume": _resume,
    "check": _check,
    "eval": _eval,
    "classify": _classify,
    "rescore": _rescore,
    "generate": _generate,
    "embed": _embed,
    "search": _search,
    "duplicates": _duplicates,
    "score": _score,
    "plot": _plot,
    "export": _export,
    "data": _check_data,
}
