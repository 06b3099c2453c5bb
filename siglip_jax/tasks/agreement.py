"""Refuses to train with hosts whose config, code or data differ. Their gradients would be summed without a word."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import flax
import jax
import optax

from siglip_jax import cluster, files
from siglip_jax.config.loading import decisive_code, flatten, is_within
from siglip_jax.config.schema import CODE_FIELDS, TrainConfig
from siglip_jax.data.records import Source

# Each host may have its own value or path. What a path holds is compared instead.
_PER_HOST = ("data.train", "data.eval", "data.scores", "eval.sets", "data.workers", "callbacks", "track", *CODE_FIELDS)


def check_config_and_code(config: TrainConfig) -> None:
    if jax.process_count() == 1:
        return
    fields = flatten(dataclasses.asdict(config))
    named = (re.match(r".*?\.py(?=[:#])", code) for code in decisive_code(config))
    cluster.check_hosts_agree(
        **{field: value for field, value in fields if not is_within(field, _PER_HOST)},
        **{package.__name__: package.__version__ for package in (jax, flax, optax)},
        siglip_jax=_hash(sorted(Path(__file__).parents[1].rglob("*.py"))),
        code=_hash(Path(match[0]) for match in named if match),
    )


def check_data(sources: Iterable[Source]) -> None:
    if jax.process_count() > 1:
        cluster.check_hosts_agree(data=files.digest([(source.fingerprint, source.checksums) for source in sources]))


def _hash(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
