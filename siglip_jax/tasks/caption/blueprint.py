"""From a config to the vision-language model that it trains, and to that model's first weights."""

import dataclasses
import functools

from jax.sharding import Mesh

from siglip_jax import sharding, trees
from siglip_jax.config.caption import CaptionConfig
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.chat import BARE_TEMPLATE, CAPTION_TEMPLATE, Chat
from siglip_jax.errors import UserError
from siglip_jax.models.language.architecture import Projector, Resampler, VlmArchitecture
from siglip_jax.models.language.vlm import Vlm
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface.decoders import LanguageModel
from siglip_jax.storage.models import open_model
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.tasks import blueprint
from siglip_jax.tasks.initial import resized_positions


def _projector(config: CaptionConfig, grid: int) -> Projector:
    kind, divisors = config.projector or "mlp", sharding.divisors(grid)
    usual = {"gemma3": next(d for d in divisors if grid // d <= 16), "space_to_depth": divisors[:2][-1]}
    if (merge := config.merge or usual.get(kind, 1)) not in divisors:
        raise UserError(f"caption.merge={merge} must divide the tower's {grid} patches a side: one of {divisors}.")
    resampler = Resampler(**dataclasses.asdict(config.resampler)) if kind == "resampler" else None
    return Projector(kind=kind, merge=merge, resampler=resampler)


class Blueprint:
    """Joins the image tower of `init_from` to a language model; or takes a vision-language model whole."""

    def __init__(self, config: TrainConfig) -> None:
        if not config.init_from:
            raise UserError(
                "This task needs a vision-language model, or a SigLIP for its image tower: --config.init_from=MODEL."
            )
        self._config, self._start = config, open_model(config.init_from)
        start = self._start
        description, chat = self._continued(start) if start.description.chat else self._joined(start)
        assert description.chat
        form = dataclasses.replace(description.chat, default_prompt=config.caption.prompt)
        self.description, self.chat = dataclasses.replace(description, chat=form), Chat(chat.definition, form)

    @functools.cached_property
    def _language(self) -> LanguageModel:
        if not self._config.caption.language_model:
            raise UserError(
                f"{self._start.reference} has no language model. Name one with --config.caption.language_model=ID."
            )
        return LanguageModel(self._config.caption.language_model)

    def _continued(self, start: StoredModel) -> tuple[Description, Chat]:
        settings, description = self._config.caption, start.description
        own = {"caption.language_model": settings.language_model, "caption.projector": settings.projector}
        own |= {"caption.merge": settings.merge, "model.image.resolution": self._config.model.image.resolution}  # type: ignore[dict-item]
        if flags := [f"--config.{field}=None" for field, value in own.items() if value]:
            raise UserError(f"{start.reference} is a whole vision-language model already. Add {' '.join(flags)}.")
        return description, start.tokenizer

    def _joined(self, start: StoredModel) -> tuple[Description, Chat]:
        config, language = self._config, self._language
        if not start.description.architecture.image or not start.description.preprocessing:
            raise UserError(f"{start.reference} has no image tower.")
        image = blueprint.configured_tower("image", config, start.description.architecture.image)
        # A view is a square, which a NaFlex tower reads as any other does.
        image = dataclasses.replace(image, max_patches=None)
        architecture = VlmArchitecture(
            image=image,
            projector=_projector(config.caption, image.grid),
            decoder=language.decoder,
            drop_first_token=image.pooling == "class_token",
        )
        form = language.chat.format
        if config.caption.chat_template and form.template == BARE_TEMPLATE:
            raise UserError(f"{config.caption.language_model} has no chat template. Unset caption.chat_template.")
        description = Description(
            family="vlm",
            architecture=architecture,
            preprocessing=start.description.preprocessing.at_resolution(image.resolution).with_budget(
                None, image.patch_size
            ),
            chat=form if config.caption.chat_template else dataclasses.replace(form, template=CAPTION_TEMPLATE),
        )
        return description, language.chat

    def initial_params(self, mesh: Mesh) -> trees.Tree:
        start, architecture = self._start, self.description.architecture
        target = sharding.abstract_state(Vlm(architecture).shapes(), mesh)
        if start.description.chat:
            return start.read(target)
        tower = trees.select(start.shapes, trees.by_name({"image": target["image"]}).__contains__)
        loaded = start.read(sharding.abstract_state(tower, mesh)) | self._language.read({"decoder": target["decoder"]})
        loaded["image"] |= resized_positions(start, architecture.image, target["image"])
        fresh = {part: own for part, own in target.items() if part not in loaded}
        return loaded | Vlm(architecture).draw_params(self._config.seed, fresh)
