"""`siglip generate`, for any model that writes text."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from jax.sharding import Mesh

from siglip_jax.data.conversations import Messages
from siglip_jax.inference.loading import as_model, opened
from siglip_jax.inference.vlm import Answer, Images, Sampling
from siglip_jax.storage.models import ModelLike, check_family


@runtime_checkable
class Generator(Protocol):
    """A loaded model that writes text. The options are `crops` and the fields of `Sampling`."""

    @property
    def reference(self) -> str | None: ...

    @property
    def mesh(self) -> Mesh: ...

    def generate(self, images: Images, prompt: Any = None, **options: Any) -> list[Answer]: ...

    def generate_batch(self, images: Sequence[Images], prompts: Any, **options: Any) -> list[list[Answer]]: ...


def sampling_in(options: dict[str, Any]) -> Sampling:
    """Refuses a mistake before any weights are read."""
    return Sampling(**{own.name: options[own.name] for own in dataclasses.fields(Sampling) if own.name in options})


def as_generator(model: ModelLike, dtype: str = "auto") -> Generator:
    found = opened(model)
    # A dual encoder without a decoder is the usual mistake, and its weights need not be read to say so.
    if found.description.family == "dual_encoder" and not found.description.architecture.captioner:
        check_family(found, "vlm")
    if not isinstance(loaded := as_model(found, dtype=dtype), Generator):
        check_family(loaded, "vlm")
    assert isinstance(loaded, Generator)
    return loaded


def generate(
    model: ModelLike,
    images: Images,
    prompt: Messages | None = None,
    *,
    crops: bool | None = None,
    dtype: str = "auto",
    **options: Any,
) -> list[Answer]:
    """A model's answer to a question or a conversation, or one for each sample. The options are those of `Sampling`."""
    sampling_in(options)
    options |= {} if crops is None else {"crops": crops}
    return as_generator(model, dtype).generate(images, prompt=prompt, **options)
