"""The commands that make one model from another."""

from argparse import Namespace

import siglip_jax
from siglip_jax.cli.arguments import DATA, MODEL, Commands, add_templates, listed, positive
from siglip_jax.cli.output import Output


def add_commands(command: Commands) -> None:
    merge = command("merge", _merge, "Average two models, such as a model and its fine-tune.")
    merge.add_argument("first", metavar="A", help=MODEL)
    merge.add_argument("second", metavar="B", help="another MODEL")
    merge.add_argument("--weight", type=float, default=0.5, metavar="W", help="gives (1 - W) A + W B (0.5)")
    merge.add_argument("--out", required=True, metavar="DIR")

    few_shot = command("few-shot", _few_shot, "Adapt a model to a few labelled images of each class.", model=True)
    few_shot.add_argument("data", metavar="DATA", help=f"images with labels, or their embeddings: {DATA}")
    few_shot.add_argument("--out", required=True, metavar="DIR")
    few_shot.add_argument("--shots", type=positive, metavar="N", help="use only the first N images of each class")
    add_templates(few_shot)

    export = command("export", _export, "Write a model for transformers or open_clip, with a model card.", model=True)
    export.add_argument("--out", required=True, metavar="DIR")
    export.add_argument(
        "--format", choices=["transformers", "open_clip"], default="transformers", help="(transformers)"
    )
    export.add_argument("--push", metavar="OWNER/NAME", help="upload the folder to this repository on the Hub")
    export.add_argument("--public", action="store_true", help="make a new repository public")


def _merge(args: Namespace) -> Output:
    siglip_jax.merge(args.first, args.second, weight=args.weight, out=args.out)
    return Output({"path": args.out, "weight": args.weight}, args.out)


def _few_shot(args: Namespace) -> Output:
    templates = listed(args.template, args.template_file)
    siglip_jax.few_shot(args.model, args.data, shots=args.shots, templates=templates, out=args.out)
    return Output({"path": args.out}, args.out)


def _export(args: Namespace) -> Output:
    path = str(siglip_jax.export(args.model, args.out, format=args.format, push=args.push, public=args.public))
    pushed = {"pushed_to": args.push} if args.push else {}
    return Output({"path": path} | pushed, f"{path}, pushed to {args.push}" if args.push else path)
