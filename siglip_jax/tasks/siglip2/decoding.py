"""The decoder's terms: the caption, a phrase's box, and a box's phrase."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from siglip_jax.config.siglip2 import Siglip2Config
from siglip_jax.losses.cross_entropy import token_losses
from siglip_jax.models.architecture import CaptionerTower
from siglip_jax.models.captioner import Script, box_script, caption_script, phrase_script, scored
from siglip_jax.patches import real_tokens
from siglip_jax.training.hooks import Batch, Context, ExampleTerm

# Folded into a row's key, apart from the numbers that dropout uses.
_PARALLEL = 2**29


def in_parallel(batch: Batch, share: float) -> Bool[Array, " batch"]:
    return jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, _PARALLEL)))(batch["key"]) < share


def image_mask(out: dict[str, Any], batch: Batch) -> Bool[Array, "batch tokens"] | None:
    pixels = out["pixels"]
    if "image_patches" in batch and pixels.ndim == 3:
        pixels = jnp.take_along_axis(pixels, batch["image_patches"][..., None], axis=1)
    return real_tokens(pixels, out["image_tokens"].shape[1])


def _mean_losses(
    script: Script, out: dict[str, Any], context: Context, parallel: Array | None = None
) -> Float[Array, " batch"]:
    """Over each row's scored tokens."""
    tokens, mask = out["image_tokens"], image_mask(out, context.batch)
    decoder = context.module.bind({"params": context.params}).captioner
    logits = decoder(script.ids, tokens, mask, start=script.start, parallel=parallel)
    return token_losses(*scored(script, logits), mesh=context.compute.mesh).sum(axis=1) / (script.stop - script.first)


def _has_box(batch: Batch) -> Bool[Array, " batch"]:
    return batch["box"][:, 2] > batch["box"][:, 0]


def decoder_terms(settings: Siglip2Config, tower: CaptionerTower) -> list[ExampleTerm]:
    def caption(out: dict[str, Any], batch: Batch, context: Context) -> Array:
        parallel = in_parallel(batch, settings.parallel) if settings.parallel else None
        return _mean_losses(caption_script(tower, batch["text"]), out, context, parallel)

    def of_regions(name: str, script: Any) -> ExampleTerm:
        def losses(out: dict[str, Any], batch: Batch, context: Context) -> Array:
            return _has_box(batch) * _mean_losses(script(tower, batch["phrase"], batch["box"]), out, context)

        return ExampleTerm(name, losses, settings.box_weight, count=_has_box)

    regions = [of_regions("box", box_script), of_regions("phrase", phrase_script)] if tower.bins else []
    return [term for term in (ExampleTerm("caption", caption, settings.caption_weight), *regions) if term.weight]
