"""Puts a stored model onto the devices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from siglip_jax import sharding
from siglip_jax.errors import UserError
from siglip_jax.inference.blip import BlipRetrievalModel, MatchingDualEncoder
from siglip_jax.inference.blip_captioner import BlipCaptionModel
from siglip_jax.inference.dual_encoder import DualEncoderModel
from siglip_jax.inference.fusion import FusionModel
from siglip_jax.inference.model import Model
from siglip_jax.inference.single_stream import ViltModel, VisualBertModel
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.compute import Compute
from siglip_jax.storage.models import ModelLike, check_family, open_model
from siglip_jax.storage.stored_model import StoredModel

# A family that is not here loads as a plain `Model`.
_CLASSES: dict[str, type[Model]] = {
    "dual_encoder": DualEncoderModel,
    "vlm": VisionLanguageModel,
    "blip": MatchingDualEncoder,
    "blip_retrieval": BlipRetrievalModel,
    "blip_captioner": BlipCaptionModel,
    "vilt": ViltModel,
    "visual_bert": VisualBertModel,
}


def load(
    model: ModelLike,
    *,
    towers: Sequence[str] = ("image", "text"),
    dtype: str = "auto",
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """Loads a run's folder (`RUN`, `RUN@STEP`, `RUN@best`), a saved model, or a Hugging Face id or folder.

    The result is its family's subclass of `Model`, such as `DualEncoderModel`, on all devices. `dtype` is "float32",
    "bfloat16", or "auto" for the first on a CPU and the second on an accelerator.
    """
    compute, stored = _compute(mesh or sharding.make_mesh(), dtype), open_model(model)
    return _CLASSES.get(stored.description.family, Model).load(stored, compute, towers, batch_size)


def _compute(mesh: Mesh, dtype: str) -> Compute:
    if dtype not in ("auto", "float32", "bfloat16"):
        raise UserError(f"dtype is auto, float32 or bfloat16, not {dtype!r}.")
    return Compute.on(mesh, dtype=dtype)


def opened(model: ModelLike) -> Model | StoredModel:
    """Enough to read its description, without reading weights."""
    return model if isinstance(model, Model) else open_model(model)


def as_model(
    model: ModelLike, family: str | None = None, towers: Sequence[str] = ("image", "text"), dtype: str = "auto"
) -> Any:
    """A model that is loaded already keeps its weights, and with `dtype` "auto" the type that it computes in."""
    found = opened(model)
    check_family(found, family)
    if not isinstance(found, Model):
        return load(found, towers=towers, dtype=dtype)
    if dtype in ("auto", found.compute.dtype):
        return found
    return dataclasses.replace(found, compute=_compute(found.mesh, dtype))


def as_dual_encoder(
    model: ModelLike, towers: Sequence[str] = ("image", "text"), dtype: str = "auto"
) -> DualEncoderModel:
    return as_model(model, "dual_encoder", towers, dtype)


def check_can_rerank(model: Model | StoredModel) -> None:
    """From its description alone, so that a mistake is refused before any work."""
    description, name = model.description, model.reference or "This model"
    kind = _CLASSES.get(description.family, Model)
    if not issubclass(kind, FusionModel) or getattr(description.architecture, "head", "match") != "match":
        raise UserError(
            f"{name} has no matching head, so it cannot rerank. "
            "BLIP for retrieval, ViLT for retrieval and a run of the blip task have one."
        )
    if description.preprocessing is None:
        raise UserError(f"{name} reads the features of regions, and no pictures, so it cannot rerank them.")


def as_reranker(model: ModelLike, dtype: str = "auto") -> FusionModel:
    check_can_rerank(found := opened(model))
    return as_model(found, dtype=dtype)


def as_vlm(model: ModelLike, dtype: str = "auto") -> VisionLanguageModel:
    return as_model(model, "vlm", dtype=dtype)
