"""The arguments that several commands share."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from siglip_jax.cli.output import Output

MODEL = "a run's folder (RUN, RUN@STEP, RUN@best), a saved model, a Hub id (ID@REVISION) or folder, or a .npz"
DATA = "a path, a glob, a gs:// URL or tfds:NAME:SPLIT"
CONFIG = "a config file, or the name of a built-in one, such as emoji or finetune"
EMBEDDINGS = "files from `siglip embed`, or a glob"
_OVERRIDES = "Any config field is overridden with --config.FIELD=VALUE."


@dataclasses.dataclass(frozen=True)
class Commands:
    """Calling it adds a command."""

    subparsers: Any

    def __call__(
        self,
        name: str,
        handler: Callable[[argparse.Namespace], Output],
        summary: str,
        *,
        model: bool = False,
        config: bool = False,
    ) -> argparse.ArgumentParser:
        parser = self.subparsers.add_parser(
            name, help=summary, description=summary, epilog=_OVERRIDES if config else None
        )
        parser.set_defaults(handler=handler)
        if model:
            parser.add_argument("model", metavar="MODEL", help=MODEL)
        if config:
            parser.add_argument("config", metavar="CONFIG", help=CONFIG)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    def group(self, name: str, summary: str) -> "Commands":
        return Commands(self.subparsers.add_parser(name, help=summary).add_subparsers(dest="action", required=True))


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def minutes(text: str) -> float:
    if not 0 <= float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a number of minutes, not {text!r}")
    return float(text)


def listed(given: Sequence[str], path: str | None) -> list[str]:
    from siglip_jax.data.labels import read_list

    return [*given, *(read_list(path) if path else ())]


def add_templates(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--template",
        action="append",
        default=[],
        help='a prompt, "a photo of a {}." by default; repeat it for an ensemble',
    )
    parser.add_argument("--template-file", metavar="FILE", help="one prompt on each line, or a JSON list")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        default="auto",
        help="to compute in; auto is float32 on a CPU and bfloat16 elsewhere",
    )


def add_cluster(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument(
        "--cluster", choices=["tpu", "slurm"], help="find the other hosts through the pod, or through Slurm"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or name process 0's address")
    group.add_argument("--num-processes", type=positive, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I")
    group.add_argument(
        "--peer-timeout",
        type=positive,
        default=100,
        metavar="SECONDS",
        help="exit when a host is silent this long (100)",
    )
    group.add_argument(
        "--stall-minutes",
        type=minutes,
        default=60,
        metavar="M",
        help="exit after this long with no progress; 0 is never (60)",
    )
