"""What the tasks that train a vision-language model share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from siglip_jax import cluster
from siglip_jax.config.code import Code
from siglip_jax.config.schema import AugmentConfig
from siglip_jax.data.chat import CaptionTokenizer
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.records import ListedSource
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.data.views import Cropping
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.progress import progress
from siglip_jax.storage.description import Description
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks.base import Origin, Task
from siglip_jax.tasks.caption.blueprint import Blueprint
from siglip_jax.training.hooks import Context
from siglip_jax.trees import Tree

MAX_KEPT_BYTES = 4 * 2**30


class VlmTask(Task):
    description: Description
    preprocessing: Preprocessing
    # At one rate for all, Flamingo's gates stay shut, the gated MLPs learn the captions' style, and the resampler
    # collapses to a constant: the model never looks at the image.
    lr_multipliers = (("gated/.*/gates", 100.0), ("gated/.*/mlp/.*", 0.1), ("projector/resampler/.*", 0.1))

    def setup(self, origin: Origin) -> None:
        if resumed := origin.resumed:
            self.description = resumed.read_description()
            self._chat = resumed.read_tokenizer(self.description)
        else:
            start, self._chat = self._blueprint.description, self._blueprint.chat
            self.description = dataclasses.replace(start, cropping=self._cropping(start.cropping))

    def _cropping(self, start: Cropping) -> Cropping:
        """How the trained model cuts pictures."""
        raise NotImplementedError

    def _can_keep_tokens(self, data: TrainingSet | None, images_per_row: int = 1) -> bool:
        """Whether a batch can hold a frozen tower's tokens, made once, in place of pixels."""
        config = self.config
        return (
            data is not None
            # The user's code may read the pixels.
            and not (config.terms or config.states or isinstance(config.task, Code))
            and config.data.augment == AugmentConfig()
            and not config.data.corrupt.image
            and all(isinstance(part.source, ListedSource) for part in data.parts)
            and 4 * data.size * images_per_row * math.prod(self.description.architecture.feature_shape)
            <= MAX_KEPT_BYTES
            # Otherwise some images are never read.
            and (config.total_examples or (config.epochs or 0) * data.size) >= data.size
        )

    @functools.cached_property
    def _blueprint(self) -> Blueprint:
        return Blueprint(self.config)

    def is_pretrained(self, part: str) -> bool:
        """What lies between the two may be new, so LoRA leaves it to be trained whole."""
        return part in ("image", "decoder")

    def shapes(self) -> Tree:
        return self.description.module().shapes()

    def initial_params(self, mesh: Mesh) -> Tree:
        return self._blueprint.initial_params(mesh)

    def write_model(self, run: RunFolder, data: TrainingSet) -> None:
        run.write_model(self.description, self._chat.definition)

    def readers(self, data: TrainingSet) -> tuple[CaptionTokenizer, str]:
        return self.tokenizer, f"that of {self.config.caption.language_model or self.config.init_from}"

    def model(self, context: Context, between_batches: Callable[[], None]) -> VisionLanguageModel:
        return VisionLanguageModel(
            self.description, self._chat, context.params, context.compute, between_batches=between_batches
        )


def tower_tokens(
    model: VisionLanguageModel, items: Sequence[Any], to_pixels: Callable[[Any], np.ndarray]
) -> Iterator[np.ndarray]:
    with progress("Image tower", len(items), visible=cluster.is_leader()) as show:
        for done, tokens in enumerate(model.features(items, to_pixels), 1):
            yield tokens
            model.between_batches()
            show(done)
