"""`siglip merge`: the weighted average of two models."""

import dataclasses
import math
from typing import Any

import jax

from siglip_jax import files, trees
from siglip_jax.config.loading import flatten
from siglip_jax.errors import UserError
from siglip_jax.inference.loading import load
from siglip_jax.storage import saved_model
from siglip_jax.storage.models import ModelLike, open_model
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

# These may differ. A bias that only one model has is kept.
_FREE = ("dropout", "drop_path", "has_bias")


def interpolate(first: Any, second: Any, weight: float) -> Any:
    return (1 - weight) * first + weight * second


class _Average(StoredModel):
    def __init__(self, first: StoredModel, second: StoredModel, weight: float) -> None:
        self._models, self._weight = (first, second), weight
        self.reference = f"the merge of {first.reference} and {second.reference}"
        self.description = max(second, first, key=lambda model: trees.count(model.shapes)).description

    @property
    def tokenizer(self) -> Any:
        return self._models[1].tokenizer

    def weight_files(self) -> list[str]:
        return []

    def read(self, target: Tree) -> Tree:
        first, second = (
            trees.by_name(model.read(trees.select(target, trees.by_name(model.shapes).__contains__)))
            for model in self._models
        )
        average = jax.jit(interpolate, donate_argnums=0)
        both = {name: average(first.pop(name), second.pop(name), self._weight) for name in first.keys() & second.keys()}
        return trees.from_names(first | second | both)


def merge(first: ModelLike, second: ModelLike, *, weight: float = 0.5, out: files.PathLike | None = None) -> Any:
    """The loaded model (1 - weight) x first + weight x second. With `out`, it is also saved to that folder."""
    if not (math.isfinite(weight) and 0 <= weight <= 1):
        raise UserError(f"The weight is the second model's share, from 0 to 1, not {weight}.")
    models = open_model(first), open_model(second)
    _check_alike(*models)
    if out is not None:
        saved_model.check_can_save(out)
    merged = load(_Average(*models, weight), dtype="float32")
    if out is not None:
        merged.save(out)
    return merged


def _check_alike(first: StoredModel, second: StoredModel) -> None:
    ours, theirs = (dict(flatten(dataclasses.asdict(model.description))) for model in (first, second))
    problems = [
        f"{field.removeprefix('architecture.')} is {ours.get(field)} in one and {theirs.get(field)} in the other"
        for field in ours | theirs
        if ours.get(field) != theirs.get(field) and field.rpartition(".")[2] not in _FREE
    ]
    if not problems and first.tokenizer:
        definitions = [model.tokenizer.definition for model in (first, second)]
        if definitions[0].get_vocab() != definitions[1].get_vocab():
            problems.append("their tokenizers differ")
    if problems:
        raise UserError(
            f"{first.reference} and {second.reference} cannot be merged: {problems[0]}. "
            "Merging is for a model and its fine-tune, or for two fine-tunes of one model."
        )
