"""What an output may replace: only a file that we wrote, and never an input.

A figure or a report ends with a seal, a hash of what comes before it. So a file is known as ours by its content,
wherever it has been moved to, and stops being ours once someone edits it.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from etils import epath

from siglip_jax import files
from siglip_jax.errors import UserError

RUN_FIGURES = ("loss.png", "queries.png", "captions.png", "merging.png")
RUN_FILES = (
    *("config.json", "model.json", "tokenizer.json", "metrics.jsonl", "best.json", "before.json", "result.json"),
    *("checkpoints", "frozen", "damaged", "shorter", "pinned", "helpers", "tracking.json", "merging.json"),
)
SWEEP_FIGURES = ("results.png", "all_metrics.png")

# A comment in Markdown and in SVG. Readers of PNG and JPEG stop before it.
_SEAL = re.compile(rb"\n%?<!-- siglip-jax ([0-9a-f]{16}) *-->\n\Z")
# A sealed picture is padded to a size with this remainder, so a folder's listing rules out nearly all other files.
_SIZE_STEP, _SIZE_REMAINDER = 512, 173


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:16].encode()


def write_sealed(path: epath.Path, content: bytes) -> None:
    kind = path.suffix.lower()
    sealed, end = content + b"\n" + b"%" * (kind == ".pdf") + b"<!-- siglip-jax " + _hash(content) + b" ", b"-->\n"
    padding = (_SIZE_REMAINDER - len(sealed + end)) % _SIZE_STEP if kind in (".png", ".jpg", ".jpeg") else 0
    files.write_atomically(path, sealed + b" " * padding + end)


def is_sealed(path: str) -> bool:
    size = epath.Path(path).stat().length
    start = max(size - 2 * _SIZE_STEP, 0)
    seal = _SEAL.search(files.read_bytes(path, start, size))
    return seal is not None and seal[1] == _hash(files.read_bytes(path, 0, start + seal.start()))


def could_be_figure(file: files.File) -> bool:
    return file.size % _SIZE_STEP == _SIZE_REMAINDER


def is_sweep_table(path: str) -> bool:
    """A CSV file has no place for a seal, so a sweep's table is known by its header."""
    return files.read_bytes(path, 0, 64).startswith(b"index,run,status,loss,batch_size,seed,")


def check_replaceable(
    out: files.PathLike, *, inputs: Iterable[object] = (), is_ours: Callable[[str], bool] = is_sealed
) -> None:
    """Refuses `out` unless it is new, empty, or ours. Of `inputs`, only those that are paths count."""
    path = files.absolute(out)
    if not path.exists():
        return
    if path.is_dir():
        raise UserError(f"{path} is a folder, and the output needs the name of a file.")
    if _identity(path) in (_identity(given) for given in inputs if isinstance(given, str | os.PathLike)):
        raise UserError(f"{path} is an input of this command, so it is not replaced. Choose another name.")
    is_regular = files.is_remote(path) or Path(path).is_file()
    if not is_regular or (path.stat().length and not is_ours(str(path))):
        raise UserError(
            f"{path} exists, and is not a file as siglip-jax wrote it, so it is not replaced. "
            "Move or delete it, or write somewhere else."
        )


def _identity(path: files.PathLike) -> object:
    """Equal for two names of one file, and None if there is none."""
    if files.is_remote(path):
        return str(epath.Path(path))
    try:
        # A folder's pictures may be millions, and making a `Path` takes ten times as long as this.
        status = os.stat(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111, PTH116
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
