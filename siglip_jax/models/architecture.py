"""Everything that fixes a model's parameters and what it computes, with the named sizes."""

import dataclasses
from typing import Any, Literal, get_args, get_origin

from siglip_jax.errors import UserError, suggest

Style = Literal["siglip", "clip"]
Size = Literal["mini", "Ti", "S", "M", "B", "L", "So400m", "g-opt"]
Activation = Literal["gelu_tanh", "gelu", "quick_gelu"]
Projector = Literal["none", "linear", "mlp"]
ImagePooling = Literal["attention", "class_token", "mean"]
# "highest_id" is how older CLIP checkpoints find their EOS.
TextPooling = Literal["last", "eos", "highest_id"]

# Width, depth, MLP width, heads. "mini" is this project's size for a laptop; the others are the papers'.
SIZES: dict[str, tuple[int, int, int, int]] = {
    "mini": (64, 2, 256, 2),
    "Ti": (192, 12, 768, 3),
    "S": (384, 12, 1536, 6),
    "M": (512, 12, 2048, 8),
    "B": (768, 12, 3072, 12),
    "L": (1024, 24, 4096, 16),
    "So400m": (1152, 27, 4304, 16),
    "g-opt": (1536, 40, 6144, 16),
}
_CLIP_BLOCKS: dict[str, Any] = {"activation": "quick_gelu", "norm_epsilon": 1e-5, "projector_bias": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tower:
    width: int
    depth: int
    mlp_width: int
    heads: int
    activation: Activation = "gelu_tanh"
    norm_epsilon: float = 1e-6
    projector: Projector = "none"
    projector_bias: bool = True
    # Each block also attends to a context, such as another tower's tokens.
    cross_attention: bool = False
    # In training only. Drop-path rises with the layer, to this rate at the last.
    dropout: float = 0.0
    drop_path: float = 0.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if get_origin(field.type) is Literal and (value := getattr(self, field.name)) not in get_args(field.type):
                raise UserError(
                    f"A tower's {field.name} cannot be {value!r}. {suggest(str(value), get_args(field.type))}"
                )
        if not (0 <= self.dropout < 1 and 0 <= self.drop_path < 1):
            raise UserError("A tower's dropout and drop_path are at least 0, and less than 1.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTower(Tower):
    resolution: int = 224
    patch_size: int = 16
    pooling: ImagePooling = "attention"
    patch_bias: bool = True
    input_norm: bool = False
    # For NaFlex: the budget of patches. `resolution` then gives only the grid of learned positions.
    max_patches: int | None = None

    @property
    def grid(self) -> int:
        """Patches along one side. Pixels past the last whole patch are ignored."""
        return self.resolution // self.patch_size

    @property
    def patches(self) -> int:
        return self.max_patches or self.grid**2

    @property
    def tokens(self) -> int:
        return self.patches + (self.pooling == "class_token")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTower(Tower):
    projector: Projector = "linear"
    vocab_size: int = 32_000
    length: int = 64
    causal: bool = False
    pooling: TextPooling = "last"
    eos_id: int = 1

    @property
    def tokens(self) -> int:
        return self.length


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptionerTower(Tower):
    """Its ids are the tokenizer's, then those of coordinates, and then those that are only read."""

    cross_attention: bool = True
    vocab_size: int
    eos_id: int
    # The longest sequence that it writes.
    length: int
    # The values that a box's coordinate can take, if it writes boxes.
    bins: int = 0

    @classmethod
    def beside(cls, text: TextTower, *, depth: int | None = None, bins: int = 0) -> "CaptionerTower":
        """With the text tower's shapes, and by default half its depth."""
        shared = ("width", "mlp_width", "heads", "activation", "norm_epsilon", "vocab_size", "eos_id")
        fields = {name: getattr(text, name) for name in shared}
        return cls(**fields, depth=depth or max(text.depth // 2, 1), length=text.length + 4 * bool(bins), bins=bins)

    @property
    def tokens(self) -> int:
        return self.length

    @property
    def outputs(self) -> int:
        return self.vocab_size + self.bins


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model trained on precomputed embeddings may have no image tower; one trained on images alone has no text."""

    image: ImageTower | None
    text: TextTower | None
    embed_dim: int
    has_bias: bool = True
    # A decoder that writes captions from the image tower's tokens.
    captioner: CaptionerTower | None = None

    @property
    def towers(self) -> dict[str, "ImageTower | TextTower"]:
        return {name: tower for name, tower in (("image", self.image), ("text", self.text)) if tower}

    def __post_init__(self) -> None:
        for name, tower in self.towers.items():
            if tower.width % tower.heads:
                raise UserError(
                    f"model.{name}.heads={tower.heads} must divide model.{name}.width={tower.width}. Change either."
                )
            if tower.projector == "none" and tower.width != self.embed_dim:
                raise UserError(
                    f"The {name} tower is {tower.width} wide and has no projector, but model.embed_dim is "
                    f"{self.embed_dim}. Set model.{name}.projector to linear or mlp, or make the two equal."
                )
        if self.image and not self.image.grid:
            raise UserError(
                f"model.image.resolution={self.image.resolution} is smaller than one patch "
                f"(model.image.patch_size={self.image.patch_size}). Change either."
            )


def _dimensions(size: str) -> dict[str, Any]:
    return dict(zip(("width", "depth", "mlp_width", "heads"), SIZES[size], strict=True))


def named_image_tower(size: Size, style: Style = "siglip") -> ImageTower:
    fields = _dimensions(size)
    if size == "mini":
        fields |= {"resolution": 32, "patch_size": 8}
    if style == "clip":
        fields |= _CLIP_BLOCKS | {"pooling": "class_token", "patch_bias": False, "input_norm": True}
        fields["projector"] = "linear"
    return ImageTower(**fields)


def named_text_tower(size: Size, style: Style = "siglip") -> TextTower:
    # The released g-opt models pair their image tower with an So400m text tower.
    fields = _dimensions("So400m" if size == "g-opt" else size)
    if style == "clip":
        fields |= _CLIP_BLOCKS | {"causal": True, "pooling": "eos", "length": 77}
    if size == "mini":
        fields |= {"vocab_size": 2048, "length": 16}
    return TextTower(**fields)
