"""What all figures share."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from PIL import Image

from siglip_jax import files, fonts, outputs
from siglip_jax.errors import UserError
from siglip_jax.terminal import printable

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#777777"
COLOURS = (BLUE, ORANGE, GREEN, PINK, "#E69F00", "#56B4E9", "#000000", GREY)
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "text.parse_math": False,  # A caption with dollar signs is text.
}


def check_target(path: files.PathLike, inputs: Iterable[object] = ()) -> None:
    """For a path that the user gave. Call it before the work, which may be long."""
    if files.suffix(str(path)) not in ("png", "pdf", "svg", "jpg", "jpeg"):
        raise UserError(f"{path}: a figure's name ends in .png, .pdf, .svg or .jpg.")
    outputs.check_replaceable(path, inputs=inputs)


@contextlib.contextmanager
def figure(path: files.PathLike, width: float, height: float, *, also_as: str = "") -> Iterator[Figure]:
    """A figure of this size in inches, written to `path` when the block ends, and beside it in a second format."""
    first = files.absolute(path)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = Figure(figsize=(width, height), dpi=150, layout="constrained")
        yield drawing
        fonts.add_fallbacks(drawing.findobj(Text))
        for target in [first, first.with_suffix(f".{also_as}")] if also_as else [first]:
            kind = files.suffix(str(target))
            # Without a date, the same figure gives the same file.
            drawing.savefig(
                buffer := io.BytesIO(), format=kind, metadata={"CreationDate": None} if kind == "pdf" else None
            )
            drawing.set_layout_engine("none")  # Finding the layout is half of the work.
            target.parent.mkdir(parents=True, exist_ok=True)
            outputs.write_sealed(target, buffer.getvalue())


def wrapped(text: str, width: int, lines: int) -> str:
    return textwrap.fill(" ".join(printable(text[:2000]).split()), width, max_lines=lines, placeholder="…")


def thumbnail(image: Image.Image, side: int = 224) -> np.ndarray:
    image = image.copy()
    image.thumbnail((side, side))
    return np.asarray(image)


def show_picture(axes: Any, pixels: np.ndarray, *, frame: str | None = None) -> None:
    axes.imshow(pixels, interpolation="antialiased")
    axes.set(xticks=[], yticks=[])
    for spine in axes.spines.values():
        spine.set(visible=True, color=frame or "#dddddd", linewidth=3 if frame else 0.5)


def draw_sheet(path: files.PathLike, title: str, pictures: Sequence[np.ndarray], notes: Sequence[str]) -> None:
    """A contact sheet: pictures in rows, each with a note under it."""
    columns = min(max(len(pictures), 1), 5 if len(pictures) <= 10 else 6)
    rows = max(-(-len(pictures) // columns), 1)
    with figure(path, max(1.8 * columns, 4), 2.2 * rows + 0.4) as drawing:
        drawing.suptitle(wrapped(title, 20 * max(columns, 2), 2))
        for number, (pixels, note) in enumerate(zip(pictures, notes, strict=True), 1):
            axes = drawing.add_subplot(rows, columns, number)
            show_picture(axes, pixels)
            axes.set_xlabel("\n".join(wrapped(line, 28, 3) for line in note.split("\n")), fontsize=7)
