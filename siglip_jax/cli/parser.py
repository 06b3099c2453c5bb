"""Parses the command line."""

import argparse

from siglip_jax.cli.arguments import Commands
from siglip_jax.cli.commands import collections, generating, training, using, weights
from siglip_jax.errors import UserError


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="siglip", description="Train, evaluate and use SigLIP and CLIP models.")
    commands = Commands(parser.add_subparsers(dest="command", required=True, metavar="COMMAND"))
    for group in (training, using, collections, generating, weights):
        group.add_commands(commands)
    return parser
