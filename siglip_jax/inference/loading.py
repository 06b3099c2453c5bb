"""Puts a stored model onto the devices."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from siglip_jax import files, sharding
from siglip_jax.errors import UserError
from siglip_jax.inference.model import Model
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.compute import Compute
from siglip_jax.models.transformer import unstacked
from siglip_jax.storage.models import not_a_dual_encoder, open_any
from siglip_jax.storage.stored_model import StoredModel, StoredVlm
from siglip_jax.trees import Tree

AnyModel = Model | VisionLanguageModel | StoredModel | StoredVlm | files.PathLike


def load(
    model: files.PathLike | StoredModel | StoredVlm,
    *,
    towers: Sequence[str] = ("image", "text"),
    dtype: str = "auto",
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """Loads a run's folder (`RUN`, `RUN@STEP`, `RUN@best`), or a Hugging Face id or folder, onto all devices.

    The result is a `Model` or a `VisionLanguageModel`, whichever that holds. `dtype` is "float32", "bfloat16", or
    "auto" for the first on a CPU and the second on an accelerator.
    """
    if dtype not in ("auto", "float32", "bfloat16"):
        raise UserError(f"dtype is auto, float32 or bfloat16, not {dtype!r}.")
    stored = open_any(model)
    mesh = mesh or sharding.make_mesh()
    compute = Compute.on(mesh, dtype=dtype)
    if isinstance(stored, StoredVlm):
        # Each new token reads all of the decoder's matrices, so they are held in the type that they are used in.
        decoder = jax.tree.map(lambda x: x.update(dtype=compute.dtype) if x.ndim > 1 else x, stored.shapes["decoder"])
        params = _read(stored, stored.shapes | {"decoder": decoder}, mesh)
        return VisionLanguageModel(stored.description, stored.chat, params, compute, stored, batch_size)
    wanted = {name: shape for name, shape in stored.shapes.items() if name in (*towers, "log_scale", "bias")}
    params = _read(stored, wanted, mesh)
    return Model(stored.description, stored.tokenizer, params, compute, stored, batch_size)


def _read(stored: StoredModel | StoredVlm, shapes: Tree, mesh: Mesh) -> Tree:
    params = stored.read(sharding.abstract_state(shapes, mesh))
    for tower in {"image", "text"} & params.keys():
        params[tower]["blocks"] = unstacked(params[tower]["blocks"])
    return params


def as_model(model: AnyModel, *towers: str) -> Model:
    found = opened(model)
    if isinstance(found, VisionLanguageModel | StoredVlm):
        raise not_a_dual_encoder(getattr(found, "reference", "This"))
    return found if isinstance(found, Model) else load(found, towers=towers or ("image", "text"))


def opened(model: AnyModel) -> Model | VisionLanguageModel | StoredModel | StoredVlm:
    """Enough to tell which kind of model it is, without reading weights."""
    return model if isinstance(model, Model | VisionLanguageModel) else open_any(model)


def as_vlm(model: AnyModel) -> VisionLanguageModel:
    found = opened(model)
    if isinstance(found, Model | StoredModel):
        raise UserError(
            f"{getattr(found, 'reference', 'This')} is a dual encoder, which scores texts but cannot write them. "
            "Name a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct or a run of the caption config."
        )
    return load(found) if isinstance(found, StoredVlm) else found
