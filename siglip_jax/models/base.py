"""What every whole model offers besides being a Flax module."""

import dataclasses
import functools
import importlib
import typing
from typing import Any, ClassVar

import flax.linen as nn
import jax

from siglip_jax.errors import UserError
from siglip_jax.models.compute import Compute
from siglip_jax.models.initializers import draw_params
from siglip_jax.trees import Tree

# The modules that define this package's own families.
_BUILT_IN = {
    "dual_encoder": "dual_encoder",
    "vlm": "language.vlm",
    "blip": "fusion.matcher",
    "blip_retrieval": "fusion.blip",
    "blip_captioner": "fusion.blip_captioner",
    "vilt": "fusion.vilt",
    "visual_bert": "fusion.visual_bert",
}
_FAMILIES: dict[str, type["Network"]] = {}


class Network(nn.Module):
    """A subclass that names a `family` can be stored and loaded. Its `architecture` is a frozen dataclass."""

    family: ClassVar[str]
    architecture: Any
    compute: Compute = dataclasses.field(default_factory=Compute)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "family" in vars(cls):
            _FAMILIES[cls.family] = cls

    @classmethod
    def architecture_type(cls) -> type:
        return typing.get_type_hints(cls, localns={"Module": nn.Module})["architecture"]

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        """Shapes of arguments with which `init` makes every parameter."""
        raise NotImplementedError

    @nn.nowrap
    def shapes(self) -> Tree:
        return nn.meta.unbox(self._annotated())

    @nn.nowrap
    def logical_axes(self) -> Tree:
        """For each parameter, a `PartitionSpec` of logical names, as `nn.logical_to_mesh_sharding` takes them."""
        return nn.get_partition_spec(self._annotated())

    @nn.nowrap
    def draw_params(self, seed: int, target: Tree | None = None) -> Tree:
        """Like `init`, but on the host, and for any part `target` of `shapes()`, each array placed as it says."""
        return draw_params(self._annotated(), seed, target)

    @nn.nowrap
    def _annotated(self) -> Tree:
        return _annotated_shapes(self.clone(compute=Compute(annotate=True), parent=None, name=None))


def network_of(family: str) -> type[Network]:
    if family in _BUILT_IN:
        importlib.import_module(f"siglip_jax.models.{_BUILT_IN[family]}")
    if family not in _FAMILIES:
        raise UserError(
            f"The model family {family!r} is not known. Import the module that defines it, then load again."
        )
    return _FAMILIES[family]


@functools.lru_cache(maxsize=32)
def _annotated_shapes(network: Network) -> Tree:
    return jax.eval_shape(lambda inputs: network.init(jax.random.key(0), *inputs)["params"], network.example_inputs())
