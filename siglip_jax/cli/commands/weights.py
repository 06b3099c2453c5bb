"""The commands that make one model from another."""

from argparse import Namespace

import siglip_jax
from siglip_jax.cli.arguments import Commands
from siglip_jax.cli.output import Output


def add_commands(command: Commands) -> None:
    export = command("export", _export, "Write a model for transformers or open_clip, with a model card.", model=True)
    export.add_argument("--out", required=True, metavar="DIR")
    export.add_argument(
        "--format", choices=["transformers", "open_clip"], default="transformers", help="(transformers)"
    )
    export.add_argument("--push", metavar="OWNER/NAME", help="upload the folder to this repository on the Hub")
    export.add_argument("--public", action="store_true", help="make a new repository public")


def _export(args: Namespace) -> Output:
    path = str(siglip_jax.export(args.model, args.out, format=args.format, push=args.push, public=args.public))
    pushed = {"pushed_to": args.push} if args.push else {}
    return Output({"path": path} | pushed, f"{path}, pushed to {args.push}" if args.push else path)
