"""The command that writes text."""

import argparse
import dataclasses
import sys
from argparse import Namespace
from typing import Any

import siglip_jax
from siglip_jax.cli.arguments import DATA, Commands, add_dtype, positive
from siglip_jax.cli.output import Output


def add_commands(command: Commands) -> None:
    summary = "Print a vision-language model's answer, or caption a data set."
    generate = command("generate", _generate, summary, model=True)
    generate.add_argument("data", nargs="?", metavar="DATA", help=f"images to caption: {DATA}")
    generate.add_argument("--out", metavar="FILE.parquet", help="the table that takes the captions of DATA")
    generate.add_argument("--image", action="append", default=[], metavar="IMAGE", help="repeat it for several")
    generate.add_argument("--conversation", metavar="JSON", help="a file of earlier turns, which --prompt continues")
    add_generation(generate, samples=1, temperature=0, max_new_tokens=128)
    add_dtype(generate)


def _with_conversation(options: dict[str, Any], path: str) -> dict[str, Any]:
    from siglip_jax import text
    from siglip_jax.data.sources.conversations import messages_in

    document = text.parse_json(text.read_text(path), path, numbers_as_text=True)
    if not isinstance(messages := messages_in(document) if isinstance(document, dict) else document, list):
        raise siglip_jax.UserError(f'{path} is not a list of turns such as {{"role": "user", "content": "Who?"}}.')
    return options | {"prompt": messages + [{"role": "user", "content": options.get("prompt")}] * ("prompt" in options)}


def _caption(args: Namespace, options: dict[str, Any]) -> Output:
    from siglip_jax.inference.captioning import caption

    if not (args.data and args.out) or args.image:
        raise siglip_jax.UserError("Give DATA with --out FILE.parquet, or else single pictures with --image.")
    result = caption(args.model, args.data, args.out, **options)
    notes = [f"{result.num_captions:,} captions of {result.num_images:,} images are in {result.path}"]
    notes += [f"{result.num_unfinished:,} were cut off at --max-new-tokens"] * bool(result.num_unfinished)
    notes += [f"{len(result.skipped):,} unreadable images were left out"] * bool(result.skipped)
    return Output(dataclasses.asdict(result), "; ".join(notes))


def _generate(args: Namespace) -> Output:
    options = generation_options(args) | {"dtype": args.dtype}
    options = _with_conversation(options, args.conversation) if args.conversation else options
    if args.data or args.out:
        return _caption(args, options)
    if not args.image and "prompt" not in options:
        raise siglip_jax.UserError("Give --image IMAGE, --prompt TEXT, or both.")
    answers = siglip_jax.generate(args.model, args.image, **options)
    if not all(answer.finished for answer in answers):
        print("The answer was cut off at --max-new-tokens, or at the end of the context.", file=sys.stderr)
    fields = {"text": answers[0].text, "answers": [dataclasses.asdict(answer) for answer in answers]}
    return Output(fields, "\n\n".join(answer.text for answer in answers))


def add_prompt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="images come first, or where it says <image>")
    parser.add_argument(
        "--crops", action=argparse.BooleanOptionalAction, help="Pan & Scan, or tiles (on where they apply)"
    )


def add_generation(parser: argparse.ArgumentParser, **defaults: float) -> None:
    add_prompt(parser)
    parser.add_argument("--max-new-tokens", type=positive, metavar="N", help=f"({defaults['max_new_tokens']})")
    parser.add_argument("--samples", type=positive, metavar="N", help=f"({defaults['samples']})")
    parser.add_argument("--temperature", type=float, metavar="T", help=f"0 is greedy ({defaults['temperature']})")
    parser.add_argument("--top-k", type=positive, metavar="K", help="sample among the likeliest K tokens (50)")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="and among the fewest of them that hold this share (1)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="(0)")


def generation_options(args: Namespace) -> dict[str, Any]:
    names = "prompt", "crops", "max_new_tokens", "samples", "temperature", "top_k", "top_p", "seed"
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
