"""Both towers, with the temperature and bias."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.errors import UserError
from siglip_jax.models.architecture import Architecture
from siglip_jax.models.base import Network
from siglip_jax.models.captioner import Captioner
from siglip_jax.models.initializers import constant, with_axes
from siglip_jax.models.layers import RowKeys, fold_keys
from siglip_jax.models.towers import ImageEncoder, Output, TextEncoder
from siglip_jax.models.transformer import Mask


class DualEncoder(Network):
    """Its parameters are "image", "text", "log_scale", "bias" (not with InfoNCE), and perhaps "captioner"."""

    family: ClassVar[str] = "dual_encoder"
    architecture: Architecture
    initial_scale: float = 10.0
    initial_bias: float = -10.0
    # Of the image tower and of the text tower: how many of the lowest layers get no gradient.
    frozen_layers: tuple[int, int] = (0, 0)

    def setup(self) -> None:
        shape = self.architecture
        if shape.image:
            self.image = ImageEncoder(shape.image, shape.embed_dim, self.compute, self.frozen_layers[0])
        if shape.text:
            self.text = TextEncoder(shape.text, shape.embed_dim, self.compute, self.frozen_layers[1])
        if shape.captioner:
            self.captioner = Captioner(shape.captioner, self.compute)
        self.log_scale = self.param(
            "log_scale", with_axes(constant(math.log(self.initial_scale)), (), self.compute), ()
        )
        if shape.has_bias:
            self.bias = self.param("bias", with_axes(constant(self.initial_bias), (), self.compute), ())

    def __call__(
        self,
        pixels: Float[Array, "images side side 3"] | None = None,
        ids: Integer[Array, "texts length"] | None = None,
        *,
        image_mask: Mask | None = None,
        text_mask: Mask | None = None,
        train: bool = False,
        keys: RowKeys | None = None,
    ) -> tuple[Array | None, Array | None, dict[str, Any]]:
        """Unit-length image and text embeddings, and a dict with `scale`, `bias`, `image_tokens` and `text_tokens`.

        With `train`, dropout takes a key for each row from `keys`, or else from the "dropout" stream.
        """
        out, embeddings = self.scalars(), []
        for name, inputs, mask in (("image", pixels, image_mask), ("text", ids, text_mask)):
            encoded = None if inputs is None else self.encode(name, inputs, "all", mask=mask, train=train, keys=keys)
            embeddings.append(encoded and encoded.embedding)
            out[f"{name}_tokens"] = encoded and encoded.tokens
        if self.is_initializing() and self.architecture.captioner and pixels is not None:
            self.captioner(jnp.zeros((len(pixels), 1), int), out["image_tokens"])
        return embeddings[0], embeddings[1], out

    def scalars(self) -> dict[str, Any]:
        bias = self.bias if self.architecture.has_bias else jnp.zeros(())
        return {"scale": jnp.exp(self.log_scale), "bias": bias}

    def encode(
        self, tower: str, inputs: Array, output: Output = "embedding", *, keys: RowKeys | None = None, **options: Any
    ) -> Any:
        """Runs the "image" or the "text" tower alone."""
        if tower not in self.architecture.towers:
            raise UserError(f"This model has no {tower} tower.")
        return getattr(self, tower)(inputs, output, keys=fold_keys(keys, int(tower == "text")), **options)

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        image, text = self.architecture.image, self.architecture.text
        pixels = image and (
            (image.patches, 3 * image.patch_size**2 + 2) if image.max_patches else (image.resolution,) * 2 + (3,)
        )
        return (
            pixels and jax.ShapeDtypeStruct((1, *pixels), jnp.float32),
            text and jax.ShapeDtypeStruct((1, text.length), jnp.int32),
        )
