"""Opens a MODEL argument."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from siglip_jax import files
from siglip_jax.errors import UserError
from siglip_jax.models.base import network_of
from siglip_jax.storage import big_vision, patch_budget, saved_model
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface import vlm
from siglip_jax.storage.huggingface.blip import open_blip
from siglip_jax.storage.huggingface.dual_encoder import HuggingFaceDualEncoder
from siglip_jax.storage.huggingface.open_clip import OpenClipModel
from siglip_jax.storage.huggingface.repository import OPEN_CLIP_CONFIG, Repository, is_hugging_face
from siglip_jax.storage.huggingface.vilt import HuggingFaceVilt
from siglip_jax.storage.huggingface.visual_bert import HuggingFaceVisualBert
from siglip_jax.storage.stored_model import StoredModel

_HUGGING_FACE: dict[str, Callable[[Repository], StoredModel]] = {
    **dict.fromkeys(vlm.KINDS, vlm.HuggingFaceVlm),
    "blip": open_blip,
    "vilt": HuggingFaceVilt,
    "visual_bert": HuggingFaceVisualBert,
}
# What a family is called in a message, and where one can be had.
_FAMILIES = {
    "dual_encoder": ("a dual encoder", "a SigLIP or CLIP model"),
    "vlm": ("a vision-language model", "HuggingFaceTB/SmolVLM-256M-Instruct or a run of the caption config"),
    "blip_captioner": ("a BLIP model for captioning", "Salesforce/blip-image-captioning-base"),
    "vilt": ("a ViLT model", "dandelin/vilt-b32-finetuned-coco"),
    "visual_bert": ("a VisualBERT model", "uclanlp/visualbert-vqa"),
}


@runtime_checkable
class Loaded(Protocol):
    def as_stored(self) -> StoredModel: ...


class _Described(Protocol):
    description: Description

    @property
    def reference(self) -> str | None: ...


ModelLike = files.PathLike | StoredModel | Loaded


def open_model(model: ModelLike, family: str | None = None) -> StoredModel:
    """A run (`RUN`, `RUN@STEP` or `RUN@best`), a saved model, a Hub id or folder, a `.npz`, or a loaded model."""
    stored = (
        model.as_stored() if isinstance(model, Loaded) else model if isinstance(model, StoredModel) else _open(model)
    )
    check_family(stored, family)
    return stored


def check_family(model: _Described, family: str | None) -> None:
    """A family whose module extends that of `family` serves in its place."""
    if family and not issubclass(network_of(own := model.description.family), network_of(family)):
        found = _FAMILIES[own][0] if own in _FAMILIES else f"a {own} model"
        needed, example = _FAMILIES[family]
        raise UserError(f"{model.reference or 'This'} is {found}. Here {needed} is needed, such as {example}.")


def _open(model: files.PathLike) -> StoredModel:
    if option := patch_budget.OPTION.fullmatch(str(model)):
        return patch_budget.WithBudget(_open(option[1]), option[2])
    if files.suffix(str(model)) == "npz" and files.absolute(model).is_file():
        return big_vision.BigVisionModel(files.absolute(model))
    if not is_hugging_face(model):
        from siglip_jax.storage.run_folder import RunModel, find_run  # Orbax and Grain are slow to import.

        if found := find_run(model):
            return RunModel(*found)
    if (files.absolute(model) / saved_model.FILE).exists():
        return saved_model.SavedModel(files.absolute(model))
    repository = Repository(model)
    if repository.config_name == OPEN_CLIP_CONFIG:
        with repository.reading_settings():
            return OpenClipModel(repository)
    if "model_type" not in repository.config:
        raise UserError(
            f"{repository.name} has another program's config.json, so it is neither a run nor a Hugging Face model."
        )
    with repository.reading_settings():
        return _HUGGING_FACE.get(repository.config["model_type"], HuggingFaceDualEncoder)(repository)
