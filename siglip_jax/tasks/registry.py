"""From a config to the task and the hooks that it names."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import optax

from siglip_jax.config.code import Code
from siglip_jax.config.loading import ConfigLike, resolve, with_code
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.models.compute import Compute
from siglip_jax.storage.models import open_model
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks import distillation
from siglip_jax.tasks.base import Origin, Task
from siglip_jax.tasks.blip import Blip
from siglip_jax.tasks.caption.chat import Conversations
from siglip_jax.tasks.caption.task import Caption
from siglip_jax.tasks.contrastive import ImageText, SimClr
from siglip_jax.tasks.siglip2.task import Siglip2
from siglip_jax.training.hooks import BatchTerm, ExampleTerm, Hooks, State, check_name

_BUILT_IN: dict[str, type[Task]] = {
    "image_text": ImageText,
    "simclr": SimClr,
    "caption": Caption,
    "chat": Conversations,
    "siglip2": Siglip2,
    "blip": Blip,
}


def task_class(config: TrainConfig) -> type[Task]:
    found = config.task.value if isinstance(config.task, Code) else _BUILT_IN[config.task]
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task must be a subclass of siglip_jax.Task, not {found!r}.")
    return found


def make_task(config: TrainConfig, data: TrainingSet | None, resumed: RunFolder | None = None) -> Task:
    return task_class(config)(config, Origin(data, resumed, data.parts[0].source.embedding_dim if data else None))


def task_without_data(config: TrainConfig, embedding_dim: int | None = None) -> Task:
    """Only the user's own data set or task is looked into, for the shapes of its fields."""
    if config.data.rows or (isinstance(config.task, Code) and config.data.train):
        return make_task(config, TrainingSet(config.data, for_training=False))
    assumed = None if config.init_from else config.data.assumed_embedding_dim
    return task_class(config)(config, Origin(embedding_dim=embedding_dim or assumed))


def build(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> nn.Module:
    """The Flax module that the config trains, in float32. Its `init` gives new weights, also with `init_from`."""
    return task_without_data(with_code(resolve(config, overrides))).module(Compute())


def hooks_of(config: TrainConfig, resumed: RunFolder | None = None) -> Hooks:
    """A resumed run has its own copies of the helpers."""

    def objects(field: str, codes: Any, kind: str, is_right: Any) -> list[Any]:
        found = [own for code in codes for own in (code.value if type(code.value) in (list, tuple) else [code.value])]
        if wrong := [own for own in found if not is_right(own)]:
            raise UserError(f"{field} takes {kind}, not {wrong[0]!r}.")
        return found

    helpers = {}
    for name, model in config.helpers.items():
        check_name("helper", name)
        helpers[name] = open_model(
            resumed.helpers / name if resumed else model.value if isinstance(model, Code) else model
        )
    if teacher := distillation.open_teacher(config, resumed):
        helpers[distillation.HELPER] = teacher
    transform = config.optimizer.transform and config.optimizer.transform.value
    if transform is not None and not isinstance(transform, optax.GradientTransformation):
        raise UserError(f"The optimizer must be an Optax transformation, such as optax.trace(0.9), not {transform!r}.")
    return Hooks(
        terms=objects(
            "terms", config.terms, "BatchTerms and ExampleTerms", lambda x: isinstance(x, BatchTerm | ExampleTerm)
        ),
        states=objects("states", config.states, "States", lambda x: isinstance(x, State)),
        helpers=helpers,
        optimizer=transform,
        callbacks=objects("callbacks", config.callbacks, "functions", callable),
    )
