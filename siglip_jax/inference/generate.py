"""`siglip generate`."""

from typing import Any

from siglip_jax.inference.loading import AnyModel, as_vlm
from siglip_jax.inference.vlm import Answer, Images, Sampling


def generate(
    model: AnyModel, images: Images, prompt: str | None = None, *, crops: bool | None = None, **sampling: Any
) -> list[Answer]:
    """A vision-language model's answer, or one for each sample. The keywords are the fields of `Sampling`."""
    settings, vlm = Sampling(**sampling), as_vlm(model)
    return vlm.answer(vlm.prepare(images, prompt, crops=crops), settings)
