"""BLIP's three losses on one model: contrastive, matching against hard negatives, and captioning."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from siglip_jax import sharding
from siglip_jax.capacity.costs import Stack
from siglip_jax.config.siglip2 import Siglip2Config
from siglip_jax.errors import UserError
from siglip_jax.losses.mining import hard_negatives, matching_losses
from siglip_jax.models.architecture import CaptionerTower, Tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.fusion.bert import side_by_side
from siglip_jax.models.fusion.matcher import MatchingArchitecture, MatchingEncoder, Side
from siglip_jax.models.layers import fold_keys
from siglip_jax.tasks.base import Origin
from siglip_jax.tasks.contrastive import ImageText
from siglip_jax.tasks.siglip2.decoding import decoder_terms, image_mask
from siglip_jax.training.hooks import Batch, Context, ExampleTerm, Term
from siglip_jax.trees import Tree

# Folded into a row's key, apart from the numbers that the towers' dropout and the decoder use.
_MINING, _DROPOUT = 2**28, 2**28 + 1


class Blip(ImageText):
    reads_settings = (*ImageText.reads_settings, "blip")

    def setup(self, origin: Origin) -> None:
        if origin.embedding_dim:
            raise UserError("The blip task reads a picture's tokens, so it cannot train on precomputed embeddings.")
        super().setup(dataclasses.replace(origin, data=None))  # Its terms read tokens, so no frozen features are kept.
        if not origin.resumed:
            self.description = dataclasses.replace(self.description, family="blip", architecture=self._with_heads())

    def _with_heads(self) -> MatchingArchitecture:
        settings, towers, captioner = self.config.blip, self.description.architecture, None
        if settings.captioning_weight:
            if (eos_id := self.tokenizer.eos_id if self.tokenizer else 1) is None:
                raise UserError(
                    "Captioning needs a tokenizer with an EOS token. Without one, set blip.captioning_weight=0."
                )
            captioner = CaptionerTower.beside(
                dataclasses.replace(towers.text, eos_id=eos_id), depth=settings.decoder_depth
            )
        shared = {name: getattr(towers.text, name) for name in ("width", "mlp_width", "heads", "activation")}
        fusion = Tower(**shared, depth=settings.fusion_depth or max(towers.text.depth // 2, 1), cross_attention=True)
        return MatchingArchitecture(**vars(towers) | {"captioner": captioner}, fusion=fusion)

    def module(self, compute: Compute) -> MatchingEncoder:
        plain = super().module(compute)
        return MatchingEncoder(**{own.name: getattr(plain, own.name) for own in dataclasses.fields(plain)})

    def initial_params(self, mesh: Mesh) -> Tree:
        params, start = super().initial_params(mesh), self._start
        fusion = getattr(start and start.description.architecture, "fusion", None)
        if start and self.config.init_towers == "both" and fusion == self.description.architecture.fusion:
            params |= start.read(sharding.abstract_state({"fusion": start.shapes["fusion"]}, mesh))
        return params

    def terms(self) -> Sequence[Term]:
        settings, captioner = self.config.blip, self.description.architecture.captioner
        matching = ExampleTerm("matching", self._matching, settings.matching_weight, mine=self._mine)
        next_token = Siglip2Config(caption_weight=settings.captioning_weight, parallel=0)
        return [*super().terms(), matching, *(decoder_terms(next_token, captioner) if captioner else ())]

    def _mine(self, images: Array, texts: Array, context: Context) -> Batch:
        batch, scale = context.batch, jnp.exp(context.params["log_scale"])
        keys, duplicates = fold_keys(batch["key"], _MINING), (batch["image_keys"], batch["text_keys"])
        assert keys is not None
        negatives = hard_negatives(
            images, texts, scale, batch["text"], keys, duplicates=duplicates, **self._tiling(context)
        )
        return {"negative_texts": negatives.ids, "negative_weights": negatives.weights}

    def _matching(self, out: dict[str, Any], batch: Batch, context: Context) -> tuple[Array, dict[str, Array]]:
        model, rows = context.module.bind({"params": context.params}), len(batch["key"])
        # The wrong texts get dropout as the right one did, or its noise would give that one away.
        keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, _DROPOUT)))(batch["key"]).reshape(-1, 2)
        wrong = model.encode("text", side_by_side(batch["negative_texts"]), "all", train=True, keys=keys, any_size=True)

        def joined(right: Array, wrong: Array) -> Array:
            by_image = jnp.concatenate([right[:, None], wrong.reshape(rows, 2, *right.shape[1:])], axis=1)
            return by_image.reshape(3 * rows, *right.shape[1:])

        texts = Side(joined(out["text_embeddings"], wrong.embedding), joined(out["text_tokens"], wrong.tokens))
        logits = model.fuse(Side(out["image_embeddings"], out["image_tokens"], image_mask(out, batch)), texts)
        return matching_losses(logits, batch["negative_weights"]), {"accuracy": logits[:, 0] > logits[:, 1]}

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), self.config.blip

    def costs(self, trained: Tree) -> dict[str, Any]:
        own, architecture = super().costs(trained), self.description.architecture
        image, text, *_ = own["stacks"]
        # The fusion encoder costs what a decoder without a vocabulary does, and its three texts share one image.
        tower = CaptionerTower(**vars(architecture.fusion), vocab_size=0, eos_id=0, length=1 + text.tokens)
        shared = dataclasses.replace(image, tokens=-(-image.tokens // 3))
        added = [dataclasses.replace(text, embedding=None)] * 2 + [Stack.of_captioner(tower, tower.length, shared)] * 3
        added += [Stack.of_captioner(architecture.captioner, text.tokens, image)] if architecture.captioner else []
        return own | {"stacks": (*own["stacks"], *added), "loss_sweeps": own["loss_sweeps"] + 2}
