"""What the checkpoints of BLIP, ViLT and VisualBERT share: BERT's settings and names, and the choice of a head."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError
from siglip_jax.models.architecture import named_text_tower
from siglip_jax.models.fusion.bert import BertTower
from siglip_jax.storage.huggingface import configs
from siglip_jax.storage.huggingface.repository import Repository
from siglip_jax.storage.huggingface.tokenizers import read_tokenizer
from siglip_jax.storage.huggingface.weights import Table, Tensor, Weights
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.trees import Tree

_Choice = TypeVar("_Choice")
_BASE = {name: getattr(named_text_tower("B"), name) for name in ("width", "depth", "mlp_width", "heads")}
_PARTS = ("query", "key", "value")


def read_bert(config: dict[str, Any], tokenizer: Tokenizer, **defaults: Any) -> BertTower:
    """`defaults` are for the keys that the config leaves out, where they are not those of BERT's base size."""
    tower = configs.read_tower(BertTower(**_BASE | defaults, pad_id=tokenizer.pad_id), config)
    if tower.width % tower.heads:
        raise ValueError(f"{tower.heads} heads do not divide a width of {tower.width}")
    return tower


def word_names(ours: str, theirs: str) -> Table:
    tables = {"tokens": "word_embeddings", "positions": "position_embeddings", "types": "token_type_embeddings"}
    return {f"{ours}/{name}": Tensor(f"{theirs}.{table}.weight") for name, table in tables.items()}


def layer_names(ours: str, theirs: str, inner: str = "self") -> Table:
    """Of one of BERT's layers; or, with `{}` in `theirs`, of all. ViLT calls the `inner` attention by another name."""
    modules = {"mlp/up": "intermediate.dense", "mlp/down": "output.dense", "mlp_norm": "output.LayerNorm"}
    for own, other in (("attention", "attention"), ("cross_attention", "crossattention")):
        modules |= {f"{own}/{part}": f"{other}.{inner}.{part}" for part in _PARTS}
        modules |= {f"{own}/out": f"{other}.output.dense", f"{own}_norm": f"{other}.output.LayerNorm"}
    return {f"{ours}/{module}": f"{theirs}.{name}" for module, name in modules.items()}


def by_class(repository: Repository, choices: Mapping[str, _Choice]) -> _Choice:
    """The choice for the class of `transformers` that saved the model."""
    name = next(iter(repository.config.get("architectures") or ()), "model whose config.json names no class")
    if name not in choices:
        raise UserError(f"{repository.name} is a {name}. Supported of its kind: {', '.join(choices)}.")
    return choices[name]


def read_labels(config: dict[str, Any]) -> tuple[str, ...]:
    """`transformers` leaves its two default labels out of the file."""
    named = config.get("id2label") or {str(number): f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
    return tuple(str(named[str(number)]) for number in range(len(named)))


class HuggingFaceFusion(StoredModel):
    """A subclass sets `description`, and gives the table of names."""

    def __init__(self, repository: Repository, length: int, vocabulary: Repository | None = None) -> None:
        self._repository, self.reference = repository, repository.name
        self._tokenizer = read_tokenizer(vocabulary or repository, length=length)

    @abc.abstractmethod
    def names(self) -> tuple[Table, str]:
        """The table, and a pattern for the checkpoint's tensors that are not used."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def stored_shapes(self) -> Tree:
        return self.shapes

    @functools.cached_property
    def _weights(self) -> Weights:
        table, ignored = self.names()
        return Weights(self._repository, table, self.stored_shapes, ignored=ignored)

    def weight_files(self) -> list[str]:
        return [str(path) for path in self._repository.weight_files()]

    def read(self, target: Tree) -> Tree:
        return self._weights.read(target)
