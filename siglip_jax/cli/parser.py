"""The command line's arguments. This imports nothing heavy, so that `--help` is quick."""

import argparse
from typing import Any

from siglip_jax.errors import UserError

_MODEL = "a run's folder (RUN, RUN@STEP, RUN@best), a saved model, a Hub id (ID@REVISION) or folder, or a .npz"
_DATA = "a path, a glob, a gs:// URL or tfds:NAME:SPLIT"
_CONFIG = "a config file, or the name of a built-in one, such as emoji or finetune"
_EMBEDDINGS = "files from `siglip embed`, or a glob"
_OVERRIDES = "Any config field is overridden with --config.FIELD=VALUE."


def parse(arguments: list[str]) -> argparse.Namespace:
    overrides, rest, remaining = {}, [], iter(arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            rest.append(argument)
            continue
        field, equals, value = argument.removeprefix("--config.").partition("=")
        overrides[field] = value if equals else next(remaining, "--")
        if not equals and overrides[field].startswith("--"):
            raise UserError(f"{argument} needs a value: write {argument}=VALUE.")
    parsed = _parser().parse_args(rest)
    if overrides and "config" not in parsed:
        raise UserError(
            f"`siglip {parsed.command}` takes no config, so --config.{next(iter(overrides))} does not apply."
        )
    parsed.overrides = overrides
    return parsed


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _minutes(text: str) -> float:
    if not 0 <= float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a number of minutes, not {text!r}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="siglip", description="Train, evaluate and use SigLIP and CLIP models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, under: Any = commands, model: bool = False, config: bool = False) -> Any:
        sub = under.add_parser(name, help=summary, description=summary, epilog=_OVERRIDES if config else None)
        if model:
            sub.add_argument("model", metavar="MODEL", help=_MODEL)
        if config:
            sub.add_argument("config", metavar="CONFIG", help=_CONFIG)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    train = command("train", "Train and evaluate, or resume the run in the folder.", config=True)
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    _add_cluster(train)

    resume = command("resume", "Carry a run on from its stored config.")
    resume.add_argument("workdir", metavar="DIR", help="the run's folder")
    resume.add_argument(
        "--trust-code", action="store_true", help="run code that the config names, even if it is new here"
    )
    resume.set_defaults(config=None)
    resume.epilog = (
        "A field that does not decide the result, such as microbatch_size, is set with --config.FIELD=VALUE."
    )
    _add_cluster(resume)

    check_run = command("check", "Try a run's data and folder, before any hardware is paid for.", config=True)
    check_run.add_argument("--workdir", required=True, metavar="DIR")

    evaluate = command("eval", "Score a model; by default, on its run's own evaluation data.", model=True)
    evaluate.add_argument("--retrieval", metavar="DATA", help=f"images with captions: {_DATA}")
    evaluate.add_argument("--zeroshot", metavar="DATA", help="images with labels")
    evaluate.add_argument("--class-names", metavar="FILE", help="names for the zero-shot labels")
    evaluate.add_argument(
        "--probe", nargs=2, metavar=("TRAIN", "TEST"), help="fit a linear probe to labelled DATA, and test it"
    )
    evaluate.add_argument("--captions", metavar="DATA", help="images with captions, for a vision-language model's loss")
    evaluate.add_argument("--per-class", action="store_true", help="add scores for each class")
    evaluate.add_argument("--confusion", metavar="PNG", help="draw which classes are taken for which")
    evaluate.add_argument("--mistakes", metavar="PNG", help="draw the images that it gets most wrong")
    _add_templates(evaluate)
    _add_dtype(evaluate)
    _add_cluster(evaluate)

    sweep = command("sweep", "Run a grid of training runs and write its report.", config=True)
    sweep.add_argument("--workdir", required=True, metavar="DIR")
    sweep.add_argument("--shard", default="0/1", metavar="I/N", help="run only the runs whose index is I mod N")
    sweep.add_argument("--dry-run", action="store_true", help="list the runs with their cost")
    sweep.add_argument(
        "--report-only", action="store_true", help="rebuild the report from what has finished, or from a results.csv"
    )
    _add_cluster(sweep)

    plan = command("plan", "Say whether and how a run fits, without the hardware.", config=True)
    plan.add_argument("--topology", help="such as v4-64, v5e-256, v5p-128, v6e-16, h100-8 or 2xv5e-256")
    plan.add_argument("--utilisation", type=float, default=0.4, help="the share of peak FLOP/s to assume (0.4)")
    plan.add_argument("--price", type=float, metavar="P", help="of one chip for one hour, to show the cost")

    classify = command("classify", "Classify images zero-shot.", model=True)
    classify.add_argument("images", nargs="+", metavar="IMAGE")
    labels = classify.add_mutually_exclusive_group(required=True)
    labels.add_argument("--labels", metavar="A,B,C")
    labels.add_argument("--label-file", metavar="FILE", help="one label on each line, or a JSON list")
    classify.add_argument("--top", type=_positive, metavar="K", help="show only the best K labels")
    _add_templates(classify)

    embed = command("embed", "Write the image embeddings of a data set.", model=True)
    embed.add_argument("data", metavar="DATA", help=_DATA)
    embed.add_argument("--out", required=True, metavar="FILE.parquet")
    embed.add_argument("--overwrite", action="store_true", help="replace embeddings from another model or other data")
    embed.add_argument("--shard", default="0/1", metavar="I/N", help="embed one of N shares, into FILE-I-of-N.parquet")
    embed.add_argument("--captions", action="store_true", help="embed the captions too, for distillation")
    _add_dtype(embed)

    search = command("search", "Search embeddings by text or by image.")
    search.add_argument("paths", nargs="+", metavar="PATH", help=_EMBEDDINGS)
    search.add_argument("query", nargs="?", metavar="QUERY", help="a text, or the path of an image file")
    search.add_argument("--image", metavar="IMAGE", help="search by this image")
    search.add_argument("--top", type=_positive, default=10, metavar="K")
    search.add_argument("--model", metavar="MODEL", help="where the file's model is, if it has moved")
    search.add_argument("--sheet", metavar="PNG", help="draw the hits")
    _add_filters(search)

    duplicates = command("duplicates", "List the pairs of images whose embeddings are nearly alike.")
    duplicates.add_argument("paths", nargs="+", metavar="PATH", help=_EMBEDDINGS)
    duplicates.add_argument("--threshold", type=float, default=0.95, metavar="COSINE", help="the lowest to list (0.95)")
    _add_filters(duplicates)

    score = command("score", "Score how well each caption of a data set fits its image.", model=True)
    score.add_argument("data", metavar="DATA", help=_DATA)
    score.add_argument("--out", required=True, metavar="FILE.parquet")
    score.add_argument("--figure", metavar="PNG", help="draw the histogram")
    _add_dtype(score)

    rescore = command("rescore", "Rank candidate captions for an image.", model=True)
    rescore.add_argument("image", metavar="IMAGE")
    rescore.add_argument("captions", nargs="*", metavar="CAPTION")
    rescore.add_argument("--caption-file", metavar="FILE", help="one candidate on each line")
    rescore.add_argument("--generator", metavar="VLM", help="a vision-language model that writes candidates")
    _add_generation(rescore, samples=8, temperature=0.8, max_new_tokens=40)

    generate = command("generate", "Print a vision-language model's answer.", model=True)
    generate.add_argument("--image", action="append", default=[], metavar="IMAGE", help="repeat it for several")
    _add_generation(generate, samples=1, temperature=0, max_new_tokens=128)

    plot = command("plot", "Draw a dual encoder's shared space, or what a vision-language model sees.", model=True)
    plot.add_argument("data", metavar="DATA", help=f"{_DATA}; for a vision-language model, also an IMAGE")
    plot.add_argument("--image", action="append", default=[], metavar="IMAGE", help="a further image of the prompt")
    _add_prompt(plot)
    plot.add_argument("--out", required=True, metavar="PNG")
    plot.add_argument("--pairs", type=_positive, default=100, help="pairs on the map (100)")
    plot.add_argument("--matrix", type=_positive, default=8, help="pairs in the matrix (8)")

    export = command("export", "Write a model for transformers or open_clip, with a model card.", model=True)
    export.add_argument("--out", required=True, metavar="DIR")
    export.add_argument(
        "--format", choices=["transformers", "open_clip"], default="transformers", help="(transformers)"
    )
    export.add_argument("--push", metavar="OWNER/NAME", help="upload the folder to this repository on the Hub")
    export.add_argument("--public", action="store_true", help="make a new repository public")

    data = commands.add_parser("data", help="Check a data set.").add_subparsers(dest="action", required=True)
    check = command("check", "Count a data set, find what is broken, and draw some examples.", under=data)
    check.add_argument("data", metavar="DATA", help=_DATA)
    check.add_argument("--model", metavar="MODEL", help="judge the data for this model's tokenizer and resolution")
    check.add_argument("--config", metavar="CONFIG", help="or for this config's, with its augmentation")
    check.add_argument("--out", default="data-check.png", metavar="PNG", help="the sheet of examples (data-check.png)")
    check.add_argument("--limit", type=_positive, metavar="N", help="read only the first N images")
    return parser


def _add_templates(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--template",
        action="append",
        default=[],
        help='a prompt, "a photo of a {}." by default; repeat it for an ensemble',
    )
    parser.add_argument("--template-file", metavar="FILE", help="one prompt on each line, or a JSON list")


def _add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        default="auto",
        help="to compute in; auto is float32 on a CPU and bfloat16 elsewhere",
    )


def _add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", action="append", metavar="PATTERN", help='only images named like "shoes/*"')
    parser.add_argument("--label", action="append", help="only images with this label; repeat either for several")


def _add_prompt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="images come first, or where it says <image>")
    parser.add_argument(
        "--crops", action=argparse.BooleanOptionalAction, help="Pan & Scan, or tiles (on where they apply)"
    )


def _add_generation(parser: argparse.ArgumentParser, **defaults: float) -> None:
    _add_prompt(parser)
    parser.add_argument("--max-new-tokens", type=_positive, metavar="N", help=f"({defaults['max_new_tokens']})")
    parser.add_argument("--samples", type=_positive, metavar="N", help=f"({defaults['samples']})")
    parser.add_argument("--temperature", type=float, metavar="T", help=f"0 is greedy ({defaults['temperature']})")
    parser.add_argument("--top-k", type=_positive, metavar="K", help="sample among the likeliest K tokens (50)")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="and among the fewest of them that hold this share (1)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="(0)")


def _add_cluster(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument(
        "--cluster", choices=["tpu", "slurm"], help="find the other hosts through the pod, or through Slurm"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or name process 0's address")
    group.add_argument("--num-processes", type=_positive, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I")
    group.add_argument(
        "--peer-timeout",
        type=_positive,
        default=100,
        metavar="SECONDS",
        help="exit when a host is silent this long (100)",
    )
    group.add_argument(
        "--stall-minutes",
        type=_minutes,
        default=60,
        metavar="M",
        help="exit after this long with no progress; 0 is never (60)",
    )
