"""The commands that score a model, or rank labels and captions with it."""

import collections
import dataclasses
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

import siglip_jax
from siglip_jax.cli.arguments import DATA, Commands, add_cluster, add_dtype, add_templates, listed, positive
from siglip_jax.cli.commands.generating import add_generation, add_prompt, generation_options
from siglip_jax.cli.output import Output, table
from siglip_jax.terminal import printable


def add_commands(command: Commands) -> None:
    evaluate = command("eval", _eval, "Score a model; by default, on its run's own evaluation data.", model=True)
    evaluate.add_argument("--retrieval", metavar="DATA", help=f"images with captions: {DATA}")
    evaluate.add_argument("--zeroshot", metavar="DATA", help="images with labels")
    evaluate.add_argument("--class-names", metavar="FILE", help="names for the zero-shot labels")
    evaluate.add_argument(
        "--probe", nargs=2, metavar=("TRAIN", "TEST"), help="fit a linear probe to labelled DATA, and test it"
    )
    evaluate.add_argument("--captions", metavar="DATA", help="images with captions, for a vision-language model's loss")
    evaluate.add_argument("--per-class", action="store_true", help="add scores for each class")
    evaluate.add_argument("--confusion", metavar="PNG", help="draw which classes are taken for which")
    evaluate.add_argument("--mistakes", metavar="PNG", help="draw the images that it gets most wrong")
    add_reranking(evaluate, "each image's and each text's")
    add_templates(evaluate)
    add_dtype(evaluate)
    add_cluster(evaluate)

    classify = command("classify", _classify, "Classify images zero-shot.", model=True)
    classify.add_argument("images", nargs="+", metavar="IMAGE")
    labels = classify.add_mutually_exclusive_group(required=True)
    labels.add_argument("--labels", metavar="A,B,C")
    labels.add_argument("--label-file", metavar="FILE", help="one label on each line, or a JSON list")
    classify.add_argument("--top", type=positive, metavar="K", help="show only the best K labels")
    add_templates(classify)

    rescore = command("rescore", _rescore, "Rank candidate captions for an image.", model=True)
    rescore.add_argument("image", metavar="IMAGE")
    rescore.add_argument("captions", nargs="*", metavar="CAPTION")
    rescore.add_argument("--caption-file", metavar="FILE", help="one candidate on each line")
    rescore.add_argument("--generator", metavar="VLM", help="a vision-language model that writes candidates")
    add_reranking(rescore, "the")
    add_generation(rescore, samples=8, temperature=0.8, max_new_tokens=40)

    plot = command(
        "plot", _plot, "Draw a dual encoder's shared space, or what a vision-language model sees.", model=True
    )
    plot.add_argument("data", metavar="DATA", help=f"{DATA}; for a vision-language model, also an IMAGE")
    plot.add_argument("--image", action="append", default=[], metavar="IMAGE", help="a further image of the prompt")
    add_prompt(plot)
    plot.add_argument("--out", required=True, metavar="PNG")
    plot.add_argument("--pairs", type=positive, default=100, help="pairs on the map (100)")
    plot.add_argument("--matrix", type=positive, default=8, help="pairs in the matrix (8)")


def add_reranking(parser: ArgumentParser, whose: str) -> None:
    parser.add_argument("--rerank", metavar="MODEL", help=f"a fusion model that reorders {whose} best candidates")
    parser.add_argument("--rerank-top", type=positive, metavar="K", help="how many of them (16)")


def _eval(args: Namespace) -> Output:
    if args.class_names and not args.zeroshot:
        raise siglip_jax.UserError("--class-names goes with --zeroshot DATA.")
    scores = siglip_jax.evaluate(
        args.model,
        retrieval=args.retrieval,
        zeroshot=f"{args.zeroshot}#classes={args.class_names}" if args.class_names else args.zeroshot,
        probe=args.probe,
        captions=args.captions,
        templates=listed(args.template, args.template_file),
        **{
            name: getattr(args, name)
            for name in ("per_class", "confusion", "mistakes", "dtype", "rerank", "rerank_top")
        },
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


def _classify(args: Namespace) -> Output:
    labels = listed((args.labels or "").split(","), args.label_file)
    templates = listed(args.template, args.template_file)
    ranked = siglip_jax.classify(args.model, args.images, labels, templates=templates, top=args.top)
    results, texts = [], []
    for image, matches in zip(args.images, ranked, strict=True):
        rows, text = _matches(matches, "label")
        results.append({"image": image, "label": matches[0].text, "labels": rows})
        texts.append(printable(f"{image}: {matches[0].text}") + f"\n{text}")
    return Output({"results": results}, "\n".join(texts))


def _rescore(args: Namespace) -> Output:
    captions = listed(args.captions, args.caption_file)
    options = {name: getattr(args, name) for name in ("generator", "rerank", "rerank_top")}
    matches = siglip_jax.rescore(args.model, args.image, captions, **options, **generation_options(args))
    rows, text = _matches(matches, "caption")
    return Output(
        {"image": args.image, "best": matches[0].text, "captions": rows}, f"{printable(matches[0].text)}\n{text}"
    )


def _plot(args: Namespace) -> Output:
    options = {name: getattr(args, name) for name in ("pairs", "matrix", "prompt", "crops")}
    data = [args.data, *args.image] if args.image else args.data
    fields = dataclasses.asdict(siglip_jax.plot(args.model, data, args.out, **options))
    nearest = [(f"nearest to {word}", distance) for word, distance in fields.get("nearest", {}).items()]
    return Output(fields, table([*(item for item in fields.items() if item[0] != "nearest"), *nearest]))


def _matches(matches: Sequence[Any], kind: str) -> tuple[list[dict[str, Any]], str]:
    shown = ["probability"] * (matches[0].probability is not None) + ["sigmoid", "softmax"]
    rows = [{kind: m.text} | {name: getattr(m, name) for name in (*shown, "logit")} for m in matches]
    return rows, table([(*shown, kind), *([row[name] for name in (*shown, kind)] for row in rows)], "  ")
