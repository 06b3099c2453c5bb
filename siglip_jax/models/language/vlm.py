"""A whole vision-language model, as pure functions of one parameter tree."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from siglip_jax.models.compute import Compute
from siglip_jax.models.language.architecture import VlmArchitecture
from siglip_jax.models.language.decoder import Cache, Context, DecoderLayer
from siglip_jax.models.language.flamingo import GatedLayer
from siglip_jax.models.language.masks import Places
from siglip_jax.models.language.projectors import Projection, merge_patches
from siglip_jax.models.layers import RmsNorm
from siglip_jax.models.towers import ImageEncoder
from siglip_jax.models.transformer import Tokens, rematerialised
from siglip_jax.sharding import shard_rows
from siglip_jax.trees import Tree

# What a projector makes of each row's views.
Projected = Float[Array, "batch views tokens width"]


@functools.partial(jax.jit, static_argnums=0)
def _apply(module: nn.Module, params: Tree, *inputs: Any) -> Any:
    """Layers of one kind are traced once."""
    return module.apply({"params": params}, *inputs)


@dataclasses.dataclass(frozen=True)
class Vlm:
    """Its parameters are {"image", "projector", "decoder"}, and with a resampler "gated".

    The decoder's layers are not stacked: slicing a stack would copy every weight for every token that is generated.
    """

    architecture: VlmArchitecture
    compute: Compute = dataclasses.field(default_factory=Compute)

    def shapes(self) -> Tree:
        return _shapes(self.architecture)

    def features(self, params: Tree, pixels: Float[Array, "views side side 3"]) -> Float[Array, "views tokens width"]:
        """All that comes before the projector's parameters, from normalised pixels."""
        architecture = self.architecture
        tower = ImageEncoder(architecture.image, architecture.image.width, self.compute)
        with self.compute.matmul_precision():
            tokens = jnp.asarray(tower.apply({"params": params["image"]}, pixels, _tower_output(architecture)))
        return merge_patches(tokens[:, int(architecture.drop_first_token) :], architecture.projector)

    def project(self, params: Tree, features: Float[Array, "batch views tokens width"]) -> Projected:
        with self.compute.matmul_precision():
            projection = Projection(self.architecture, self.compute.dtype)
            projected = _apply(projection, params["projector"], features.reshape(-1, *features.shape[2:]))
        return projected.reshape(*features.shape[:2], *projected.shape[1:]).astype(jnp.float32)

    def embed(self, params: Tree, ids: Integer[Array, "batch tokens"]) -> Tokens:
        decoder = self.architecture.decoder
        words = jnp.take(params["decoder"]["tokens"], ids, axis=0, mode="clip").astype(jnp.float32)
        return words * decoder.width**0.5 if decoder.gemma_norms else words

    def interleave(self, words: Tokens, view: Integer[Array, "batch tokens"], projected: Projected | None) -> Tokens:
        """Puts the views' tokens, in order, at the places that belong to a view."""
        if projected is None or not self.architecture.tokens_per_view:
            return words
        in_order = projected.reshape(len(projected), -1, projected.shape[-1])
        number = jnp.cumsum(view >= 0, axis=1) - 1
        taken = jnp.take_along_axis(in_order, jnp.maximum(number, 0)[..., None], axis=1)
        return jnp.where(view[..., None] >= 0, taken, words)

    def empty_caches(self, rows: int, capacity: int) -> list[Cache]:
        decoder = self.architecture.decoder
        empty = jnp.zeros((rows * decoder.key_heads, capacity, decoder.head_width), self.compute.dtype)
        return [Cache(empty.mT, empty)] * decoder.depth

    def decode(
        self, params: Tree, x: Tokens, context: Context, projected: Projected | None, caches: list[Cache] | None = None
    ) -> tuple[Tokens, list[Cache]]:
        """The last layer's output, and the caches with the new tokens in them."""
        architecture, decoder, dtype = self.architecture, self.architecture.decoder, self.compute.dtype
        if projected is None and architecture.gated_layers:  # No token reads these.
            projected = jnp.zeros((len(x), 1, 1, architecture.image.width))

        def run(module: nn.Module, *arguments: Any) -> Any:
            return rematerialised(functools.partial(_apply, module), self.compute.remat, in_loop=False)(*arguments)

        filled = []
        with self.compute.matmul_precision():
            for number, cache in enumerate(caches or [None] * decoder.depth):
                x = shard_rows(x, self.compute.mesh)
                if number in architecture.gated_layers:
                    x = run(GatedLayer(decoder, dtype), params["gated"][str(number)], x, projected, context.new.view)
                layer = DecoderLayer(decoder, dtype, number in decoder.local_layers, architecture.bidirectional)
                x, cache = run(layer, params["decoder"]["layers"][str(number)], x, context, cache)
                filled.append(cache)
        return x, filled

    def read(
        self, params: Tree, ids: Integer[Array, "batch tokens"], places: Places, projected: Projected | None
    ) -> Tokens:
        """One pass over whole sequences, without a cache."""
        x = self.interleave(self.embed(params, ids), places.view, projected)
        return self.decode(params, x, Context(places, places), projected)[0]

    def logits(self, params: Tree, x: Tokens) -> Float[Array, "batch tokens vocabulary"]:
        decoder, own, dtype = self.architecture.decoder, params["decoder"], self.compute.dtype
        rows = _apply(RmsNorm(decoder.norm_epsilon, decoder.gemma_norms), own["final_norm"], x.reshape(-1, x.shape[-1]))
        table = own["tokens" if decoder.tied else "output"]
        with self.compute.matmul_precision():
            logits = jnp.einsum(
                "rw,vw->rv", rows.astype(dtype), table.astype(dtype), preferred_element_type=jnp.float32
            )
        if decoder.logit_cap:
            logits = decoder.logit_cap * jnp.tanh(logits / decoder.logit_cap)
        return logits.reshape(*x.shape[:-1], -1)


def _tower_output(architecture: VlmArchitecture) -> str:
    return "tokens" if architecture.final_norm else "hidden"


@functools.lru_cache(maxsize=16)
def _shapes(architecture: VlmArchitecture) -> Tree:
    def of(module: nn.Module, make_inputs: Any) -> Tree:
        return jax.eval_shape(lambda: module.init(jax.random.key(0), *make_inputs())["params"])

    image, decoder = architecture.image, architecture.decoder
    side, table = image.resolution, jax.ShapeDtypeStruct((decoder.vocab_size, decoder.width), jnp.float32)
    x, place = jnp.zeros((1, 1, decoder.width)), jnp.zeros((1, 1), int)
    layer = of(DecoderLayer(decoder), lambda: (x, Context(Places(place, place), Places(place, place))))
    shapes = {
        "image": of(
            ImageEncoder(image, image.width), lambda: (jnp.zeros((1, side, side, 3)), _tower_output(architecture))
        ),
        "projector": of(Projection(architecture), lambda: [jnp.zeros((1, *architecture.feature_shape))]),
        "decoder": {
            "tokens": table,
            "layers": {str(number): layer for number in range(decoder.depth)},
            "final_norm": of(RmsNorm(decoder.norm_epsilon, decoder.gemma_norms), lambda: [x]),
        }
        | ({} if decoder.tied else {"output": table}),
    }
    if architecture.gated_layers:
        gated = of(GatedLayer(decoder), lambda: (x, jnp.zeros((1, 1, 1, image.width)), place))
        shapes["gated"] = {str(number): gated for number in architecture.gated_layers}
    return shapes
