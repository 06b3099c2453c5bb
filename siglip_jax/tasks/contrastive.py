"""The tasks that train a dual encoder: images against their texts, or against second views of themselves."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array

from siglip_jax import sharding, trees
from siglip_jax.capacity.costs import Stack
from siglip_jax.config.length import count_steps
from siglip_jax.config.stages import Form, Stages
from siglip_jax.data.examples import ExampleMaker
from siglip_jax.data.records import Source
from siglip_jax.data.tokenizer import Tokenizer, check_captions_survive
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.evaluation.scorers import Probe, Retrieval, ZeroShot
from siglip_jax.evaluation.suite import Scorer, Suite
from siglip_jax.inference.dual_encoder import DualEncoderModel, check_embeddings_fit
from siglip_jax.losses import infonce_loss, sigmoid_loss
from siglip_jax.losses.sigmoid import sigmoid_loss_of_rows
from siglip_jax.models import lora
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.layers import fold_keys
from siglip_jax.models.towers import unit_length
from siglip_jax.storage.description import Description
from siglip_jax.storage.huggingface.repository import is_hub_id
from siglip_jax.storage.models import open_model
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.tasks import blueprint, distillation, frozen_features
from siglip_jax.tasks.base import Origin, Task
from siglip_jax.tasks.freezing import backward_depth, configured_freezing
from siglip_jax.tasks.initial import initial_params
from siglip_jax.tasks.sizes import Sizes
from siglip_jax.tiling import default_tile_size
from siglip_jax.training.freezing import Freezing
from siglip_jax.training.hooks import Batch, BatchTerm, Context, Term
from siglip_jax.trees import Tree

_CHECKED_CAPTIONS = 128
# Folded into a row's key for dropout, so that a term which uses that key draws something else.
_DROPOUT = 2**30
log = logging.getLogger(__name__)


class Contrastive(Task):
    description: Description
    # The tower that reads each of the batch's two inputs.
    sides: ClassVar[dict[str, str]]
    reads_settings: tuple[str, ...] = ("stages", "drop_patches", "patch_budgets")
    # By tower, the features of frozen layers that a batch brings with it.
    _kept: Mapping[str, frozen_features.Kept] = MappingProxyType({})

    def setup(self, origin: Origin) -> None:
        config, towers = self.config, list(self.sides.values())
        scalars = ("bias", config.loss.bias_lr_multiplier), ("log_scale", config.loss.scale_lr_multiplier)
        self.lr_multipliers = (*self.lr_multipliers, *scalars)
        self.embeddings = tuple(f"{side}_embeddings" for side in self.sides)
        self._precomputed, self._is_new = bool(origin.embedding_dim), not origin.resumed
        if origin.resumed:
            self.description = origin.resumed.read_description()
            self.tokenizer = origin.resumed.read_tokenizer(self.description)
            return
        # A plan needs only the vocabulary's size, and should not wait for a download to learn it.
        is_known = not origin.data and config.model.text.vocab_size and is_hub_id(config.tokenizer or "")
        self.tokenizer = blueprint.given_tokenizer(config, self._start) if "text" in towers and not is_known else None
        self.description = blueprint.describe(config, self._start, towers, self.tokenizer, origin.embedding_dim)
        if origin.data and not self.description.architecture.image:
            maker = (origin.data.parts[0].source.embedding_model or {}).get("image_fingerprint")
            self.description = dataclasses.replace(self.description, image_fingerprint=maker)

    @functools.cached_property
    def _start(self) -> StoredModel | None:
        return open_model(self.config.init_from, "dual_encoder") if self.config.init_from else None

    def module(self, compute: Compute) -> DualEncoder:
        loss, frozen = self.config.loss, dict(self.freezing().layers)
        bias = -math.log(max(self.config.batch_size - 1, 1)) if loss.initial_bias == "prior" else loss.initial_bias
        layers = frozen.get("image/blocks/", 0), frozen.get("text/blocks/", 0)
        return DualEncoder(self.description.architecture, compute, loss.initial_scale, float(bias or 0), layers)

    def shapes(self) -> Tree:
        return self.description.module().shapes()

    def initial_params(self, mesh: Mesh) -> Tree:
        return initial_params(self.config, self.module(Compute()), self._start, mesh)

    def freezing(self) -> Freezing:
        return configured_freezing(self.config.freeze, self.shapes(), also=["image"] * self._precomputed)

    def is_pretrained(self, part: str) -> bool:
        return super().is_pretrained(part) and part in self.sides.values() and self.config.init_towers in ("both", part)

    def _tower_of(self, name: str) -> str | None:
        side = name.removesuffix("_embeddings")
        return None if self._precomputed and side == "image" else self.sides[side]

    def _encode(self, side: str, batch: Batch, context: Context, output: str) -> Any:
        tower, inputs = self.sides[side], batch[side]
        if tower == "image" and self.preprocessing:
            inputs = self.preprocessing.normalise(inputs)
        keys = fold_keys(batch["key"], _DROPOUT + list(self.sides).index(side))
        kept = {"kept": batch[f"{side}_patches"]} if f"{side}_patches" in batch else {}
        if (frozen := batch.get(f"{side}_frozen")) is not None:
            if self._kept[tower].output == output:
                return frozen
            kept |= {"frozen": frozen} if self._kept[tower].output == "frozen" else {}
        bound = context.module.bind({"params": context.params})
        return bound.encode(tower, inputs, output, train=True, keys=keys, any_size=True, **kept)

    def embed(self, name: str, batch: Batch, context: Context) -> Array:
        if name not in self.embeddings:
            return super().embed(name, batch, context)
        if not self._tower_of(name):
            return unit_length(batch["image"])
        return self._encode(name.removesuffix("_embeddings"), batch, context, "embedding")

    def parts_of(self, name: str) -> Sequence[str] | None:
        return list(filter(None, [self._tower_of(name)])) if name in self.embeddings else None

    def outputs(self, batch: Batch, context: Context) -> dict[str, Any]:
        out = _scalars(context)
        for side, name in zip(self.sides, self.embeddings, strict=True):
            if self._tower_of(name):
                out[name], _, out[f"{side}_tokens"] = self._encode(side, batch, context, "all")
            else:
                out[name] = unit_length(batch[side])
        if self.preprocessing and not self._precomputed:
            out["pixels"] = self.preprocessing.normalise(batch["image"])
        return out

    def terms(self) -> Sequence[Term]:
        if self.config.loss.name == "sigmoid":
            return [BatchTerm("sigmoid", self._sigmoid, of_rows=self._sigmoid_of_rows)]
        return [BatchTerm("infonce", self._infonce)]

    def _sigmoid(self, images: Array, others: Array, context: Context) -> Array:
        return sigmoid_loss(images, others, **_scalars(context), **self._loss_options(context))

    def _sigmoid_of_rows(self, some: Array, numbers: Array, others: Array, context: Context) -> Array:
        return sigmoid_loss_of_rows(some, numbers, others, **_scalars(context), **self._loss_options(context))

    def _infonce(self, images: Array, others: Array, context: Context) -> Array:
        return infonce_loss(images, others, _scalars(context)["scale"], **self._loss_options(context))

    def _loss_options(self, context: Context) -> dict[str, Any]:
        keys = ("image_keys", "text_keys") if self.config.loss.mask_duplicates else ()
        return {key: context.batch.get(key) for key in keys} | self._tiling(context)

    def _tiling(self, context: Context) -> dict[str, Any]:
        settings, mesh = self.config.loss, context.compute.mesh
        tile_size = settings.tile_size or default_tile_size(sharding.platform_of(mesh) if mesh else None)
        return {"mesh": mesh, "precision": settings.precision, "tile_size": tile_size}

    def constrain(self, trained: Tree) -> Tree:
        if (cap := self.config.loss.max_scale) and "log_scale" in trained:
            return trained | {"log_scale": jnp.minimum(trained["log_scale"], math.log(cap))}
        return trained

    def logged(self, params: Tree) -> dict[str, Array]:
        return {"scale": jnp.exp(params["log_scale"])} | ({"bias": params["bias"]} if "bias" in params else {})

    def costs(self, trained: Tree) -> dict[str, Any]:
        architecture, sizes = self.description.architecture, self._sizes
        stacks = tuple(
            Stack.of(
                dataclasses.replace(sizes.towers[tower], depth=depth) if tower in self._kept else sizes.towers[tower],
                architecture.embed_dim,
                dropped=sizes.dropped_patches if tower == "image" else 0,
                embedding=name,
                trained_depth=depth,
                is_trained=tower in trained,
                has_weight_gradients=not any(name.endswith(lora.UP) for name in trees.by_name(trained.get(tower, {}))),
            )
            for name in self.embeddings
            if (tower := self._tower_of(name))
            for depth in [backward_depth(trained.get(tower, {}), architecture.towers[tower].depth)]
        )
        sweeps = 1 + (self.config.loss.name == "infonce")
        return {"stacks": stacks, "embed_dim": architecture.embed_dim, "loss_sweeps": sweeps}

    def identity(self) -> tuple[Any, ...]:
        # The first scale and bias are in the weights, and not in the step.
        loss = dataclasses.replace(self.config.loss, initial_scale=1, initial_bias=None)
        return type(self), self.description, loss, self._precomputed, tuple(self._kept)

    @property
    def _sizes(self) -> Sizes:
        return Sizes.of(self.description.architecture, self.stage, reads_pixels=not self._precomputed)

    def example(self) -> Batch:
        embedding = jax.ShapeDtypeStruct((self.description.architecture.embed_dim,), jnp.float32)
        return self._sizes.example(
            super().example() | ({"image": embedding} if self._precomputed else {}), self.preprocessing
        )

    def examples(self, data: TrainingSet, context: Context, between_batches: Callable[[], None]) -> ExampleMaker:
        whole, stages = (
            super().examples(data, context, between_batches),
            Stages(self.config, count_steps(self.config, data.size), self.late_from),
        )
        first, *others = makers = [self._maker(whole, form) for form in stages.steps]
        return (
            dataclasses.replace(first, stages=stages, forms=dict(zip(stages.steps, makers, strict=True)))
            if others
            else first
        )

    def _maker(self, whole: ExampleMaker, form: Form) -> ExampleMaker:
        return Sizes.of(self.description.architecture, form, reads_pixels=not self._precomputed).maker(whole)

    def model(self, context: Context, between_batches: Callable[[], None]) -> DualEncoderModel:
        return DualEncoderModel(
            self.description, self.tokenizer, context.params, context.compute, between_batches=between_batches
        )


def _scalars(context: Context) -> dict[str, Any]:
    return context.module.bind({"params": context.params}).scalars()


class ImageText(Contrastive):
    sides: ClassVar[dict[str, str]] = {"image": "image", "text": "text"}
    reads_settings = (*Contrastive.reads_settings, "distill")

    def setup(self, origin: Origin) -> None:
        super().setup(origin)
        dims = {"student_dim": self.description.architecture.embed_dim, "data_dim": origin.embedding_dim}
        self._teacher = distillation.Teacher(self.config, origin.resumed, **dims) if self.config.distill.is_on else None
        if origin.data:
            model = self.description.architecture, self.shapes(), self.freezing()
            self._kept = frozen_features.worth_keeping(self.config, origin.data, *model)

    def terms(self) -> Sequence[Term]:
        return [*super().terms(), *(self._teacher.terms(self.embeddings, self._tiling) if self._teacher else ())]

    def embed(self, name: str, batch: Batch, context: Context) -> Array:
        if self._teacher and name in distillation.OUTPUTS:
            return self._teacher.embed(distillation.OUTPUTS[name], batch, context)
        return super().embed(name, batch, context)

    def parts_of(self, name: str) -> Sequence[str] | None:
        return [] if name in distillation.OUTPUTS else super().parts_of(name)

    def costs(self, trained: Tree) -> dict[str, Any]:
        return self._teacher.costs(super().costs(trained)) if self._teacher else super().costs(trained)

    def signature(self) -> dict[str, Any]:
        return self._teacher.signature if self._teacher else {}

    def example(self) -> Batch:
        teachers = self._teacher.example() if self._teacher else {}
        return super().example() | teachers | frozen_features.example_of(self._kept)

    def examples(self, data: TrainingSet, context: Context, between_batches: Callable[[], None]) -> ExampleMaker:
        maker = super().examples(data, context, between_batches)
        for tower, kept in self._kept.items():
            rows = self.model(context, between_batches).rows_per_device(tower)
            table = frozen_features.computed(tower, kept, maker, context, rows, between_batches)
            maker.frozen = {**maker.frozen, tower: (table, kept.shape)}
        return maker

    def _maker(self, whole: ExampleMaker, form: Form) -> ExampleMaker:
        whole.teacher = whole.teacher or (self._teacher.inputs(whole.data) if self._teacher else None)
        return super()._maker(whole, form)

    @property
    def text_length(self) -> int:
        return self.description.architecture.text.length

    @property
    def _vocab_size(self) -> int:
        return self.description.architecture.text.vocab_size  # It may have more than the tokenizer.

    def _trained_tokenizer(self, captions: list[str]) -> Tokenizer:
        text = self.description.architecture.text
        return Tokenizer.train(captions, vocab_size=text.vocab_size, length=text.length)

    def check(self, data: TrainingSet) -> None:
        super().check(data)
        if self._teacher:
            self._teacher.check(data)
        if not self._is_new:
            return
        source, architecture, start = data.parts[0].source, self.description.architecture, self._start
        cleaner = self.tokenizer or self._trained_tokenizer([])
        check_captions_survive(cleaner, list(data.sample_captions(_CHECKED_CAPTIONS)), source.location.where)
        if source.embedding_dim:
            is_known = architecture.image or self.config.init_towers == "both"
            check_embeddings_fit(
                source, architecture.embed_dim, start.image_fingerprint if start and is_known else None
            )

    def readers(self, data: TrainingSet) -> tuple[Tokenizer, str]:
        if self.tokenizer:
            return self.tokenizer, f"that of {self.config.tokenizer or self.config.init_from}"
        tokenizer = self._trained_tokenizer(list(data.sample_captions(self.config.data.tokenizer_examples)))
        return tokenizer, "a new one, trained on this data as `siglip train` would (--model MODEL uses that model's)"

    def write_model(self, run: RunFolder, data: TrainingSet) -> None:
        if not self.tokenizer:
            self.tokenizer, _ = self.readers(data)
            log.info("Trained a tokenizer of %s tokens", f"{self.tokenizer.vocab_size:,}")
        super().write_model(run, data)

    def scorer(self, source: Source, data: TrainingSet | None) -> Scorer:
        if source.has_captions or not source.has_labels:
            return Retrieval(source, self.description)
        return ZeroShot(source, self.description, self.config.eval.prompts)

    def show_results(self, model: DualEncoderModel, suite: Suite, folder: epath.Path) -> None:
        from siglip_jax.tasks.figures import draw_queries  # Matplotlib is slow to import.

        for source in suite.sources[:1]:
            if source.has_captions and not source.embedding_dim:
                draw_queries(model, source, folder / "queries.png")


class SimClr(Contrastive):
    sides: ClassVar[dict[str, str]] = {"image": "image", "view": "image"}
    views, scores_need_data = 2, True

    def setup(self, origin: Origin) -> None:
        if origin.embedding_dim:
            raise UserError("The simclr task augments pictures, so it cannot train on precomputed embeddings.")
        super().setup(origin)

    def scorer(self, source: Source, data: TrainingSet | None) -> Scorer:
        assert data
        return Probe(source, self.description, data.parts[0].source)
