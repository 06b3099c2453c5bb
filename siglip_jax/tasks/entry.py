"""`siglip train` and `siglip resume`: from their arguments to one config that holds everything."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax
from etils import epath

from siglip_jax import files
from siglip_jax.config.code import FROM_PYTHON, Code
from siglip_jax.config.loading import ConfigLike, code_in, resolve, with_code
from siglip_jax.config.schema import TrainConfig
from siglip_jax.errors import UserError
from siglip_jax.inference.model import Model
from siglip_jax.storage.checkpoints import checksums
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks.base import Task
from siglip_jax.tasks.extension import as_continuation
from siglip_jax.tasks.run import Outcome, run_to_end
from siglip_jax.training.hooks import Row, State, Term

log = logging.getLogger(__name__)


def train(
    config: ConfigLike,
    workdir: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    task: type[Task] | None = None,
    data: Any = None,
    terms: Sequence[Term] = (),
    states: Sequence[State] = (),
    helpers: Mapping[str, Model | files.PathLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callable[[Row], Any]] = (),
) -> Outcome:
    """Trains and evaluates in `workdir`, or resumes the run that it holds. `overrides` maps dotted fields to values.

    docs/extending.md explains the keywords. Lists are added to the config's own, and the others replace its fields.
    """
    settings = resolve(config, overrides)
    single = {"task": task, "optimizer.transform": optimizer}
    changes: dict[str, Any] = {field: value for field, value in single.items() if value is not None}
    if isinstance(data, str | os.PathLike):
        changes |= {"data.train": str(data), "data.rows": None}
    elif data is not None:
        changes["data.rows"] = Code(FROM_PYTHON, data)
    for field, given in (("terms", terms), ("states", states), ("callbacks", callbacks)):
        if given:
            own = (code for code in getattr(settings, field) if not _is_lost(code))
            changes[field] = (*own, *(given if isinstance(given, list | tuple) else [given]))
    for name, model in (helpers or {}).items():
        changes[f"helpers.{name}"] = _named(model) if isinstance(model, Model) else str(model)
    settings = with_code(resolve(settings, changes))
    with contextlib.suppress(OSError):  # Without the record, `resume` asks.
        for code in _importable(settings):
            _record_of(code).parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(_record_of(code), code)
    run = RunFolder(workdir)
    return run_to_end(as_continuation(settings, run), run)


def resume(
    workdir: files.PathLike, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False, **hooks: Any
) -> Outcome:
    """Carries a run on from its stored config. `hooks` are the keywords of `train`, for objects that no file holds."""
    run = RunFolder(workdir)
    if not run.is_run:
        raise UserError(f"{run.path} holds no run. Start one with `siglip train CONFIG --workdir {workdir}`.")
    stored = run.config
    if not trust_code:
        # A folder may come from anyone, and its config could name any file.
        named = set(_importable(stored)) & set(_importable(resolve(stored, overrides)))
        if unknown := sorted(code for code in named if not _record_of(code).exists()):
            raise UserError(
                f"This run's config names code that you have not trained with on this machine: {', '.join(unknown)}. "
                "Read it, and add --trust-code to run it."
            )
    config = resolve(stored, overrides)
    keywords = {"data.rows": "data", "optimizer.transform": "optimizer"}
    lost = {where.partition("[")[0] for where, code in code_in(config).items() if _is_lost(code)}
    if missing := sorted(own for field in lost - {"callbacks"} if hooks.get(own := keywords.get(field, field)) is None):
        raise UserError(
            f"A Python program gave this run its {' and '.join(missing)}. Run that program again, or call "
            f"siglip_jax.resume({str(workdir)!r}, {', '.join(f'{name}=...' for name in missing)})."
        )
    if "callbacks" in lost and not hooks.get("callbacks"):
        log.warning("The callbacks that a Python program gave this run are not called.")
        config = resolve(config, {"callbacks": [code for code in config.callbacks if not _is_lost(code)]})
    return train(config, workdir, **hooks)


def _is_lost(code: Code) -> bool:
    return code == FROM_PYTHON and not code.is_loaded


def _importable(config: TrainConfig) -> list[Code]:
    return [code for code in code_in(config).values() if code != FROM_PYTHON]


def _record_of(code: Code) -> epath.Path:
    return epath.Path(files.cache_folder("trusted") / files.digest(code))


def _named(model: Model) -> Code:
    """So that a resume notices another one."""
    return Code(model.reference or f"{FROM_PYTHON} {files.digest(checksums(model.params))}", model)
