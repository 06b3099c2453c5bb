"""The DATA argument: `WHERE[#option=value,...]`, and `DATA::DATA` for a mixture."""

import dataclasses
import math
import re
from collections.abc import Mapping

from siglip_jax import files, text
from siglip_jax.errors import UserError, suggest

_PATH_OPTIONS = ("images", "classes", "prompts")
_CHOICES = {"format": ("images", "table", "tar", "parquet", "tfrecord"), "lines": ("each", "first")}
_OPTIONS = (
    "image",
    "caption",
    "label",
    "group",
    "embedding",
    "boxes",
    "split",
    "weight",
    "encoding",
    "sheet",
    *_PATH_OPTIONS,
    *_CHOICES,
)


@dataclasses.dataclass(frozen=True)
class Location:
    """One source, with its paths made absolute."""

    where: str
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Read by the rules of run folders up to format 2 and embedding files of format 1, which depend on that reading.
    legacy: bool = False

    @classmethod
    def parse(cls, data: files.PathLike, *, legacy: bool = False) -> "Location":
        match = re.fullmatch(r"(.*?)(?:#(\w+=.*))?", str(data).strip(), re.DOTALL)
        assert match
        where, options = match[1], {}
        if not where:
            raise UserError("DATA is empty. Give a path, a glob, a gs:// URL or tfds:NAME:SPLIT.")
        if "://" in where and "gs://" not in where:
            raise UserError(f"{where}: only local files and gs:// URLs are read. Download the data first.")
        for option in re.split(r"[,#](?=\w+=)", match[2]) if match[2] else ():
            name, _, value = option.partition("=")
            if name not in _OPTIONS:
                raise UserError(f"{data}: there is no data option {name}. {suggest(name, _OPTIONS)}")
            if name in _CHOICES and value not in _CHOICES[name]:
                raise UserError(f"{data}: {name} cannot be {value!r}. {suggest(value, _CHOICES[name])}")
            options[name] = str(files.absolute(value)) if name in _PATH_OPTIONS else value
        text.codec(options.get("encoding"))
        return cls(where if where.startswith("tfds:") else str(files.absolute(where)), options, legacy)

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.where}#{options}" if options else self.where

    def field(self, role: str) -> str:
        """The name of the column or feature that plays `role`, in the form that `canonical_field` gives."""
        return canonical_field(self.options.get(role, role))

    @property
    def encoding(self) -> str | None:
        return self.options.get("encoding")

    @property
    def weight(self) -> float | None:
        if "weight" not in self.options:
            return None
        try:
            weight = float(self.options["weight"])
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise UserError(f"{self}: the weight must be a positive number.")
        return weight


def canonical_field(name: str) -> str:
    return name.strip().casefold()


def parse_mixture(data: files.PathLike, *, legacy: bool = False) -> list[Location]:
    return [Location.parse(part, legacy=legacy) for part in str(data).split("::")]


def absolute_data(data: files.PathLike) -> str:
    """The same DATA, usable from any working directory."""
    return "::".join(map(str, parse_mixture(data)))
