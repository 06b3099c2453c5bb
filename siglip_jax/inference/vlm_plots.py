"""`siglip plot` for a vision-language model: what it is shown, and how that relates to the prompt's words."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Rectangle

from siglip_jax import files, plotting
from siglip_jax.data.chat import Prompt
from siglip_jax.data.conversations import IMAGE_MARK
from siglip_jax.data.images import ImageLike, decode
from siglip_jax.data.views import View
from siglip_jax.inference.vlm import VisionLanguageModel
from siglip_jax.models.language.architecture import VlmArchitecture
from siglip_jax.models.language.masks import positions_in, visible, visible_latents

_MAX_WORDS, _COLUMNS, _MASK_SIDE, _TOP_INCHES = 12, 4, 2048, 5.2


@dataclasses.dataclass(frozen=True)
class PromptPlot:
    path: str
    num_views: int
    num_tokens: int
    num_image_tokens: int
    # For each word that is drawn, its least distance to a token of the first picture.
    nearest: dict[str, float]


def plot_prompt(
    model: VisionLanguageModel,
    images: Sequence[ImageLike],
    text: str | None,
    out: files.PathLike,
    *,
    crops: bool | None,
) -> PromptPlot:
    """The mask covers all of `images`, and the other panels the first."""
    architecture, prompt = model.description.architecture, model.prepare(images, text, crops=crops)
    said = (model.chat.format.default_prompt if text is None else text).replace(IMAGE_MARK, " ")
    words = list(dict.fromkeys(filter(None, (word.strip(".,;:!?\"'()") for word in said.split()))))
    words = words[-_MAX_WORDS:] if architecture.tokens_per_view else []
    picture, views = plotting.thumbnail(decode(images[0]), 640), prompt.images[0]
    rows = math.ceil(len(words) / _COLUMNS)
    height = 0.5 + 3 * min(picture.shape[0] / picture.shape[1], 1.2)
    with plotting.figure(out, 13, _TOP_INCHES + rows * height) as figure:
        parts: Any = figure.subfigures(2, 1, height_ratios=[_TOP_INCHES, rows * height]) if rows else [figure]
        left, middle, right = parts[0].subplots(1, 3)
        _draw_crops(left, picture, views)
        _draw_grid(middle, next(view for view in views if not view.tile), architecture)
        _draw_mask(right, prompt, architecture)
        distances = model.distances(prompt, words)[:, : len(views)] if words else np.zeros((0, 1, 1))
        if words:
            _draw_distances(parts[1], picture, views, words, distances, architecture)
    nearest = dict(zip(words, distances.min(axis=(1, 2)).tolist(), strict=True))
    return PromptPlot(str(out), len(prompt.views), len(prompt.ids), int(np.sum(prompt.ids < 0)), nearest)


def _show_under(axes: Any, picture: np.ndarray, **style: Any) -> None:
    """In coordinates from 0 to 1, which are those of a view's box."""
    axes.imshow(picture, extent=(0, 1, 1, 0), **style)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _draw_crops(axes: Any, picture: np.ndarray, views: Sequence[View]) -> None:
    _show_under(axes, picture, aspect=picture.shape[0] / picture.shape[1])
    for number, view in enumerate(views, 1):
        left, top, right, bottom = view.box
        is_whole = len(views) > 1 and number == (len(views) if views[0].tile else 1)
        colour = plotting.BLUE if is_whole else plotting.ORANGE
        frame = Rectangle(
            (left, top),
            right - left,
            bottom - top,
            fill=False,
            color=colour,
            linewidth=4 if is_whole else 1.5,
            clip_on=False,
        )
        axes.add_patch(frame).set_zorder(2 - is_whole)
        if not is_whole:
            label = {"facecolor": colour, "edgecolor": "none", "pad": 1.5}
            axes.text(left + 0.012, top + 0.02, str(number), color="white", va="top", fontsize=7, bbox=label)
    axes.set_title(f"The whole picture, and {len(views) - 1} crops" if len(views) > 1 else "One view, and no crops")


def _draw_grid(axes: Any, view: View, architecture: VlmArchitecture) -> None:
    tower, merge = architecture.image, architecture.projector.merge
    _show_under(axes, view.pixels)
    reach = tower.grid * tower.patch_size / tower.resolution
    for step, style in ((1, {"color": "white", "linewidth": 0.3}), (merge, {"color": "black", "linewidth": 0.6})):
        lines = np.linspace(0, reach, tower.grid // step + 1)
        axes.hlines(lines, 0, reach, **style)
        axes.vlines(lines, 0, reach, **style)
    resampler = architecture.projector.resampler
    outcome = f"{resampler.latents} latents" if resampler else f"{architecture.tokens_per_view} tokens"
    axes.set_title(f"{tower.resolution} px, {tower.grid} x {tower.grid} patches, {outcome}")


def _draw_mask(axes: Any, prompt: Prompt, architecture: VlmArchitecture) -> None:
    length, decoder, resampler = len(prompt.ids), architecture.decoder, architecture.projector.resampler
    shown = np.arange(0, length, math.ceil(length / _MASK_SIDE))
    positions = positions_in(architecture, shown, prompt.view[shown], prompt.prefix)
    windows = [decoder.window] * bool(decoder.local_layers) + [None] * (len(decoder.local_layers) < decoder.depth)
    near, far = (
        np.asarray(visible(positions, positions, bidirectional=architecture.bidirectional, window=w))
        for w in (windows[0], windows[-1])
    )
    # 0 is hidden; 1 and 2 are text and image keys; 3 and 4, the same where only the global layers see them.
    shades, latents = far * (1 + (prompt.ids[shown] < 0) + 2 * ~near), 0
    if resampler:
        latents = len(prompt.views) * resampler.latents
        read = 2 * np.asarray(visible_latents(positions.view, len(prompt.views), resampler.latents))
        axes.imshow(
            read, cmap=ListedColormap(["#f4f4f4", plotting.ORANGE]), vmin=0, vmax=2, extent=(-latents, 0, length, 0)
        )
    colours = ListedColormap(["#f4f4f4", plotting.BLUE, plotting.ORANGE, "#a6cee6", "#f0c6a6"])
    axes.imshow(shades, cmap=colours, vmin=0, vmax=4, extent=(0, length, length, 0), interpolation="nearest")
    notes = "; pale: global layers only" * bool((far & ~near).any()) + "; latents lie left of 0" * bool(resampler)
    axes.set(
        title=f"Attention mask of {length:,} tokens", xlabel=f"Key (blue: text; orange: image{notes})", ylabel="Query"
    )
    axes.set(xlim=(-latents, length), aspect="auto", box_aspect=1)


def _draw_distances(
    figure: Any,
    picture: np.ndarray,
    views: Sequence[View],
    words: Sequence[str],
    distances: np.ndarray,
    architecture: VlmArchitecture,
) -> None:
    figure.suptitle("Cosine distance from each projected image token to a word of the prompt (bright is near)")
    panels = figure.subplots(math.ceil(len(words) / _COLUMNS), _COLUMNS, squeeze=False).ravel()
    side = architecture.image.grid // architecture.projector.merge
    # The crops cover the picture in more detail than the whole view.
    drawn = range(len(views) - 1) if views[0].tile else range(len(views) > 1, len(views))
    for axes, word, own in zip(panels, words, distances, strict=False):
        _show_under(axes, picture.mean(axis=2), cmap="gray")
        limits = {"vmin": own[drawn].min(), "vmax": own[drawn].max()}
        for number in drawn:
            left, top, right, bottom = views[number].box
            # A class token comes first, and has no place. Nor has a first patch that LLaVA drops.
            grid = np.r_[np.nan, own[number]][-(side**2) :].reshape(side, side)
            shading = axes.imshow(grid, extent=(left, right, bottom, top), cmap="viridis_r", alpha=0.6, **limits)
        axes.set(
            title=plotting.wrapped(word, 30, 1), xlim=(0, 1), ylim=(1, 0), aspect=picture.shape[0] / picture.shape[1]
        )
        figure.colorbar(shading, ax=axes, shrink=0.7, pad=0.02).ax.tick_params(labelsize=7)
    for axes in panels[len(words) :]:
        axes.set_visible(False)
