"""Finds a config, applies overrides, and checks the result."""

import ast
import dataclasses
import functools
import importlib.util
import operator
import re
import runpy
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pydantic
from ml_collections import ConfigDict

from siglip_jax.config.code import FROM_PYTHON, Code
from siglip_jax.config.schema import CODE_FIELDS, FREE_FIELDS, TrainConfig
from siglip_jax.errors import UserError, suggest

ConfigLike: TypeAlias = str | Path | ConfigDict | Mapping[str, Any] | TrainConfig
_CHECKER = pydantic.TypeAdapter(TrainConfig)
# For an unset learning rate. The second is the paper's for its finished models (section 4.6).
_RATE_OF_ADAPTERS, _RATE_OF_TRAINED_WEIGHTS = 5e-4, 1e-5
_WORDS = {"none": None, "null": None, "": None, "true": True, "false": False}


def default_config() -> ConfigDict:
    """Every field at its default, for a config file to change."""

    def section(values: dict[str, Any]) -> ConfigDict:
        return ConfigDict({k: section(v) if isinstance(v, dict) else v for k, v in values.items()}, type_safe=False)

    return section(dataclasses.asdict(TrainConfig()))


def named_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.py")}


def load_config(name: str | Path) -> ConfigDict:
    """Calls `get_config()` of a config file, or of a built-in config given by name. `FILE:TEXT` passes it TEXT."""
    name, _, argument = (str(name), "", "") if Path(name).is_file() else str(name).partition(":")
    path = Path(name) if Path(name).is_file() else named_configs().get(name)
    if path is None:
        raise UserError(
            f"There is no config file or built-in config {name}. {suggest(Path(name).stem, named_configs())}"
        )
    if path.suffix != ".py":
        raise UserError(f"{path} is not a config: that is a Python file with a get_config() function.")
    try:
        config = runpy.run_path(str(path))["get_config"](*filter(None, [argument]))
        return config if isinstance(config, ConfigDict) else ConfigDict(dict(config), type_safe=False)
    except Exception as error:
        raise UserError(f"{path} must define a get_config() that returns a config. It gave {error!r}.") from error


def resolve(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """The checked config. An override that is text is read as its field's type, as on the command line."""
    origin = None
    if isinstance(config, str | Path):
        origin, config = _absolute(str(config)), load_config(config)
    values = _with_objects_named(_as_dicts(config), origin)
    for field, value in (overrides or {}).items():
        kind = field_type(field)
        *sections, last = field.split(".")
        place = values
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = _from_text(value, kind) if isinstance(value, str) and not isinstance(value, Code) else value
    values = _with_objects_named(values, None)
    for field, _ in flatten(values):
        field_type(field)
    if (given := dict(flatten(values))).get("optimizer.learning_rate", 0) is None:
        values["optimizer"]["learning_rate"] = _RATE_OF_ADAPTERS if given.get("lora.rank") else _RATE_OF_TRAINED_WEIGHTS
    try:
        checked = _CHECKER.validate_python(values)
    except pydantic.ValidationError as error:
        raise UserError(_explain(error, values)) from None
    if checked.data.eval and checked.sweep.validation != "holdout":  # A split is made only where one is needed.
        return dataclasses.replace(checked, data=dataclasses.replace(checked.data, holdout=0.0))
    return checked


def _as_dicts(config: Any) -> dict[str, Any]:
    """A copy of the sections, which shares their values."""
    if isinstance(config, TrainConfig):
        return dataclasses.asdict(config)
    return {name: _as_dicts(own) if isinstance(own, Mapping | ConfigDict) else own for name, own in config.items()}


def _map_code(values: dict[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Replaces each entry of the fields that hold code with `change(entry, where it is)`."""
    helpers = values.get("helpers")
    for field in (*CODE_FIELDS, *(f"helpers.{name}" for name in (helpers if isinstance(helpers, dict) else ()))):
        section, _, name = field.rpartition(".")
        place = values.get(section) if section else values
        if not isinstance(place, dict) or (given := place.get(name)) is None:
            continue
        if typing.get_origin(field_type(field)) is tuple:
            entries = given if isinstance(given, list | tuple) else [given]
            place[name] = tuple(change(entry, f"{field}[{number}]") for number, entry in enumerate(entries))
        else:
            place[name] = change(given, field)
    return values


def _with_objects_named(values: dict[str, Any], config_file: str | None) -> dict[str, Any]:
    def named(entry: Any, where: str) -> str:
        if isinstance(entry, str | Path):
            return entry if isinstance(entry, str) else str(entry)
        return Code(f"{config_file}#{where}" if config_file else FROM_PYTHON, entry)

    return _map_code(values, named)


def _absolute(reference: str) -> str:
    path, *rest = re.split(r"(?<=\.py)(?=[:#])", reference, maxsplit=1)
    return "".join([str(Path(path).expanduser().resolve()), *rest]) if path.endswith(".py") else reference


def code_in(config: TrainConfig) -> dict[str, Code]:
    """By where it is, such as "terms[0]". Helpers are left out, because a run keeps its own copies."""
    found: dict[str, Any] = {}
    _map_code(_as_dicts(config), lambda entry, where: found.setdefault(where, entry))
    return {where: own for where, own in found.items() if isinstance(own, Code) and not where.startswith("helpers")}


def decisive_code(config: TrainConfig) -> list[Code]:
    """All that can change the trained weights."""
    return [code for where, code in code_in(config).items() if not where.startswith("callbacks")]


def with_code(config: TrainConfig) -> TrainConfig:
    """Runs the code that the config names, each file once."""
    if not code_in(config):
        return config
    run_file, run_config = functools.cache(runpy.run_path), functools.cache(resolve)

    def load(code: Any, where: str) -> Any:
        if not isinstance(code, Code) or code.is_loaded or where.startswith("helpers"):
            return code
        if code == FROM_PYTHON:
            raise UserError(
                f"The config's {where} was an object of a Python program, so that program must give it again."
            )
        reference = _absolute(code)
        if match := re.fullmatch(r"(.*)#([\w.]+(?:\[\d+\])?)", reference):
            if not (found := code_in(run_config(match[1])).get(match[2])) or not found.is_loaded:
                raise UserError(f"{match[1]} no longer has the {match[2]} that this run was trained with.")
            return Code(reference, found.value)
        home, _, name = reference.rpartition(":")
        if not (Path(home).is_file() if home.endswith(".py") else _can_import(home)):
            raise UserError(f"{where}={code}: there is no {'file' if home.endswith('.py') else 'module'} {home}.")
        names = run_file(home) if home.endswith(".py") else vars(importlib.import_module(home))
        if name not in names:
            raise UserError(
                f"{where}={code}: {home} defines no {name}. {suggest(name, (n for n in names if n[0] != '_'))}"
            )
        return Code(reference, names[name])

    return resolve(_map_code(_as_dicts(config), load))


def _can_import(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


@functools.cache
def field_type(field: str) -> Any:
    """The annotation of a dotted field. A field that does not exist is refused, with the closest one."""
    kind: Any = TrainConfig
    for depth, name in enumerate(field.split(".")):
        if typing.get_origin(kind) is dict:
            return typing.get_args(kind)[1]
        known = typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
        if name not in known:
            section = field.split(".")[:depth]
            everywhere = [other for other, _ in flatten(dataclasses.asdict(TrainConfig()))]
            elsewhere = [other for other in everywhere if other.endswith(f".{field.rpartition('.')[2]}")]
            nearby = [".".join([*section, other]) for other in known] or everywhere
            advice = (
                f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(".".join([*section, name]), nearby)
            )
            raise UserError(f"There is no config field {field}. {advice}")
        kind = known[name]
    return kind


def field_value(config: TrainConfig, field: str) -> Any:
    return functools.reduce(operator.getitem, field.split("."), dataclasses.asdict(config))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def is_within(field: str, sections: Iterable[str]) -> bool:
    """Whether a dotted field is one of `sections`, or lies in one."""
    return any(f"{field}.".startswith(f"{section}.") for section in sections)


def result_fields(config: TrainConfig) -> dict[str, Any]:
    """The fields that decide the trained weights."""
    return {
        field: "your own" if field == "task" and isinstance(value, Code) else value
        for field, value in flatten(dataclasses.asdict(config))
        if not is_within(field, FREE_FIELDS)
    }


def _from_text(text: str, kind: Any) -> Any:
    # For a projector, "none" is a choice and not the lack of one.
    choices = [choice for option in (kind, *typing.get_args(kind)) for choice in typing.get_args(option)]
    if text in choices and typing.get_origin(kind) is not tuple:
        return text
    if kind in (str, str | None, Code | None, Code | str):
        return None if _WORDS.get(text.lower(), text) is None and kind is not str else text
    if kind == tuple[Code, ...]:
        return tuple(filter(None, (name.strip(" '\"") for name in text.strip("[]()").split(",")))) * (text != "None")
    if typing.get_origin(kind) is tuple and typing.get_args(kind)[0] is not int and not text.startswith(("[", "(")):
        return (text,) if text else ()
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if kind is Any and ("," in text or text.startswith("[")):  # A sweep's axis, such as [sigmoid,infonce].
            return [_from_text(item.strip(), None) for item in text.strip("[]()").split(",")]
        return text


def _explain(error: pydantic.ValidationError, values: dict[str, Any]) -> str:
    problem = error.errors()[0]
    names, place = [], values
    for name in problem["loc"]:
        if isinstance(place, Mapping) and name in place:
            names.append(str(name))
            place = place[name]  # type: ignore[index]
    reason = problem["msg"].replace("Input", "It").replace("Value error, code", "Code")
    return f"The config field {'.'.join(names)} cannot be {place!r}. {reason}."
