"""The parts of a vision-language model, as the plain transformers that cost about as much."""

import dataclasses

from siglip_jax import trees
from siglip_jax.capacity.costs import Stack
from siglip_jax.models.language.answers import LOGITS_AT_ONCE
from siglip_jax.models.language.architecture import VlmArchitecture
from siglip_jax.models.language.vlm import Vlm


def caption_stacks(architecture: VlmArchitecture, prompt: int, caption: int) -> list[Stack]:
    """The frozen tower first. `prompt` and `caption` are numbers of tokens."""
    shapes, decoder, resampler = Vlm(architecture).shapes(), architecture.decoder, architecture.projector.resampler
    tower = Stack.of(architecture.image, architecture.image.width, trained_depth=0, is_trained=False)

    def like(layers: trees.Tree, depth: int, *, tokens: int, width: int, heads: int) -> Stack:
        mlp_width = max(trees.count(layers) // depth // (2 * width) - 2 * width, 1)
        return Stack(
            tokens=tokens,
            width=width,
            mlp_width=mlp_width,
            heads=heads,
            depth=depth,
            trained_depth=depth,
            is_trained=True,
        )

    text = {"tokens": prompt + caption - 1, "width": decoder.width, "heads": decoder.heads}
    language = dataclasses.replace(
        like(shapes["decoder"]["layers"], decoder.depth, **text),
        has_weight_gradients=False,
        output_flops=2 * caption * decoder.width * decoder.vocab_size,
        # The logits, and their gradient.
        output_bytes=2 * 4 * caption * decoder.vocab_size,
    )
    features = architecture.feature_shape[0]
    if not resampler:
        return [tower, dataclasses.replace(language, input_flops=2 * features * trees.count(shapes["projector"]))]
    # Only the keys and values are of the features; counted so, they come to about a quarter as many latents.
    latents = {"tokens": resampler.latents + features // 4, "width": architecture.image.width, "heads": resampler.heads}
    gated = like(shapes["gated"], len(architecture.gated_layers), **text)
    return [tower, like(shapes["projector"], resampler.depth, **latents), gated, language]


def chat_stacks(
    architecture: VlmArchitecture, trained: trees.Tree, *, length: int, answers: int, views: int, runs_tower: bool
) -> tuple[Stack, ...]:
    """`answers` of a row's `length` tokens are predicted."""
    tower, *between, language = caption_stacks(architecture, length + 1 - answers, answers)

    def trains_kernels(part: str) -> bool:
        return any(name.endswith("/kernel") for name in trees.by_name(trained.get(part, {})))

    if "image" in trained:
        has_gradients = trains_kernels("image")
        tower = dataclasses.replace(
            tower, trained_depth=tower.depth, is_trained=True, has_weight_gradients=has_gradients
        )
    language = dataclasses.replace(
        language,
        has_weight_gradients=trains_kernels("decoder"),
        input_flops=views * language.input_flops,
        output_bytes=language.output_bytes * min(answers, LOGITS_AT_ONCE) // answers,
    )
    resampler, gated = between[:1], between[1:]
    return *([tower] * runs_tower + resampler) * views, *gated, language
