"""The command that writes text."""

import argparse
import dataclasses
import sys
from argparse import Namespace
from typing import Any

import siglip_jax
from siglip_jax.cli.arguments import Commands, positive
from siglip_jax.cli.output import Output


def add_commands(command: Commands) -> None:
    generate = command("generate", _generate, "Print a vision-language model's answer.", model=True)
    generate.add_argument("--image", action="append", default=[], metavar="IMAGE", help="repeat it for several")
    add_generation(generate, samples=1, temperature=0, max_new_tokens=128)


def _generate(args: Namespace) -> Output:
    if not args.image and args.prompt is None:
        raise siglip_jax.UserError("Give --image IMAGE, --prompt TEXT, or both.")
    answers = siglip_jax.generate(args.model, args.image, **generation_options(args))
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
