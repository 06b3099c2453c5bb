"""A whole vision-language model."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.errors import UserError
from siglip_jax.models.base import Network
from siglip_jax.models.language.architecture import VlmArchitecture
from siglip_jax.models.language.decoder import Cache, Context, LanguageDecoder, Numbered
from siglip_jax.models.language.flamingo import GatedLayer
from siglip_jax.models.language.masks import Positions, positions_in
from siglip_jax.models.language.projectors import Projection, merge_patches
from siglip_jax.models.layers import Tokens
from siglip_jax.models.towers import ImageEncoder
from siglip_jax.sharding import platform_of, shard_rows

# A CPU's tower is fastest with this many at once. With four times as many, its attention takes twice as long for each.
TOWER_TOKENS_ON_A_CPU = 1024
# What a projector makes of each row's views.
Projected = Float[Array, "batch views tokens width"]


class Vlm(Network):
    """Its parameters are {"image", "projector", "decoder"}, and with a resampler "gated"."""

    family: ClassVar[str] = "vlm"
    architecture: VlmArchitecture
    # Whether the image tower gets no gradient.
    frozen_tower: bool = False

    def setup(self) -> None:
        shape, compute = self.architecture, self.compute
        self.image = ImageEncoder(shape.image, shape.image.width, compute, self.frozen_tower * shape.image.depth)
        self.projector = Projection(shape, compute)
        self.decoder = LanguageDecoder(shape.decoder, compute, shape.bidirectional)
        self.gated = Numbered(lambda _, name: GatedLayer(shape.decoder, compute, name=name), compute.remat)

    def __call__(
        self,
        pixels: Float[Array, "batch views side side 3"] | None,
        ids: Integer[Array, "batch tokens"],
        view: Integer[Array, "batch tokens"],
        prefix: Integer[Array, " batch"] | None = None,
    ) -> Float[Array, "batch tokens vocabulary"]:
        """The logits of each next token. `ids`, `view` and `prefix` are those of `Prompt`s, padded on the right."""
        if prefix is None and self.architecture.prefix_lm and not self.is_initializing():
            raise UserError("This model reads its prompt in both directions. Pass each row's `prompt.prefix` too.")
        projected = None if pixels is None else self.project(self.features_of_rows(pixels))
        lengths = 0 if prefix is None else jnp.asarray(prefix)[:, None]
        positions = positions_in(self.architecture, jnp.arange(ids.shape[1])[None], view, lengths)
        return self.logits(self.read(ids, positions, projected))

    def features(self, pixels: Float[Array, "views side side 3"]) -> Float[Array, "views tokens width"]:
        """All that comes before the projector's parameters, from normalised pixels."""
        architecture = self.architecture
        tokens = jnp.asarray(self.image(pixels, "tokens" if architecture.final_norm else "hidden"))
        return merge_patches(tokens[:, int(architecture.drop_first_token) :], architecture.projector)

    def features_of_rows(
        self, pixels: Float[Array, "batch views side side 3"]
    ) -> Float[Array, "batch views tokens width"]:
        views, mesh = jax.lax.collapse(jnp.asarray(pixels), 0, 2), self.compute.mesh
        is_large = self.architecture.image.tokens >= TOWER_TOKENS_ON_A_CPU
        if self.frozen_tower and is_large and mesh and mesh.size == 1 and platform_of(mesh) == "cpu":
            tower = functools.partial(self.clone(parent=None).apply, self.variables, method="features")
            features: Any = jax.lax.map(tower, views[:, None])[:, 0]
        else:
            features = self.features(views)
        return features.reshape(*pixels.shape[:2], *features.shape[1:])

    def project(self, features: Float[Array, "batch views tokens width"]) -> Projected:
        projected = self.projector(features.reshape(-1, *features.shape[2:]))
        return projected.reshape(*features.shape[:2], *projected.shape[1:]).astype(jnp.float32)

    def embed(self, ids: Integer[Array, "batch tokens"]) -> Tokens:
        return self.decoder.embed(ids)

    def logits(self, x: Tokens) -> Float[Array, "batch tokens vocabulary"]:
        return self.decoder.logits(x)

    def interleave(self, words: Tokens, view: Integer[Array, "batch tokens"], projected: Projected | None) -> Tokens:
        """Puts the views' tokens, in order, at the positions that belong to a view."""
        if projected is None or not self.architecture.tokens_per_view:
            return words
        in_order = projected.reshape(len(projected), -1, projected.shape[-1])
        number = jnp.cumsum(view >= 0, axis=1) - 1
        taken = jnp.take_along_axis(in_order, jnp.maximum(number, 0)[..., None], axis=1)
        return jnp.where(view[..., None] >= 0, taken, words)

    @nn.nowrap
    def empty_caches(self, rows: int, capacity: int) -> list[Cache]:
        decoder = self.architecture.decoder
        empty = jnp.zeros((rows * decoder.key_heads, capacity, decoder.head_width), self.compute.dtype)
        return [Cache(empty.mT, empty)] * decoder.depth

    def decode(
        self, x: Tokens, context: Context, projected: Projected | None, caches: list[Cache] | None = None
    ) -> tuple[Tokens, list[Cache]]:
        """The last layer's output, and the caches with the new tokens in them."""
        architecture, filled = self.architecture, []
        if projected is None and architecture.gated_layers:  # No token reads these.
            projected = jnp.zeros((len(x), 1, 1, architecture.image.width))
        for number, cache in enumerate(caches or [None] * architecture.decoder.depth):
            x = shard_rows(x, self.compute.mesh)
            if number in architecture.gated_layers:
                x = self.gated(number, x, projected, context.new.view)
            x, cache = self.decoder.layers(number, x, context, cache)
            filled.append(cache)
        return x, filled

    def read(self, ids: Integer[Array, "batch tokens"], positions: Positions, projected: Projected | None) -> Tokens:
        """One pass over whole sequences, without a cache."""
        x = self.interleave(self.embed(ids), positions.view, projected)
        return self.decode(x, Context(positions, positions), projected)[0]

    @nn.nowrap
    def example_inputs(self) -> tuple[Any, ...]:
        side, ids = self.architecture.image.resolution, jax.ShapeDtypeStruct((1, 1), jnp.int32)
        return jax.ShapeDtypeStruct((1, 1, side, side, 3), jnp.float32), ids, ids
