"""The two terms in which an average of the image tower teaches it: consistency of views, and masked prediction."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from siglip_jax.config.siglip2 import Siglip2Config
from siglip_jax.data.images import Preprocessing
from siglip_jax.losses.cross_entropy import Logits, soft_losses
from siglip_jax.models.layers import fold_keys
from siglip_jax.training.hooks import Batch, Context, ExampleTerm, State
from siglip_jax.trees import Tree

# Folded into a row's key for the student's dropout on the views.
_DROPOUT = 2**28


def has_started(batch: Batch) -> bool:
    """Known when the step is traced, so the steps before it pay nothing."""
    return "masked_patches" in batch


@dataclasses.dataclass(frozen=True)
class SelfDistillation:
    settings: Siglip2Config
    preprocessing: Preprocessing

    @property
    def weights(self) -> dict[str, float]:
        both = {"consistency": self.settings.consistency_weight, "masked": self.settings.masked_weight}
        return {name: weight for name, weight in both.items() if weight}

    def _followed(self, params: Tree) -> Tree:
        return {part: params[part] for part in ("image", *(f"{name}_head" for name in self.weights))}

    def _teacher(self, context: Context) -> Any:
        return context.module.bind(
            {"params": jax.lax.stop_gradient(context.params | context.state["teacher"]["params"])}
        )

    def outputs(self, batch: Batch, context: Context) -> dict[str, Any]:
        """For each term, the student's features and the teacher's: (rows, views or masked patches, width)."""
        if not has_started(batch):
            return {}
        student, whole = (
            context.module.bind({"params": context.params}),
            self.preprocessing.normalise(batch["global_view"]),
        )
        encode = functools.partial(student.encode, "image", train=True, any_size=True)
        taught, out = self._teacher(context).encode("image", whole, "all", any_size=True), dict[str, Any]()
        if "consistency" in self.weights:
            rows, views = batch["local_views"].shape[:2]
            keys = jnp.stack([fold_keys(batch["key"], _DROPOUT + 1 + view) for view in range(views)], axis=1)  # type: ignore[misc]
            parts = self.preprocessing.normalise(jax.lax.collapse(batch["local_views"], 0, 2))
            pooled = encode(parts, "pooled", keys=jax.lax.collapse(keys, 0, 2))
            out["consistency_features"] = pooled.reshape(rows, views, -1), taught.pooled[:, None]
        if "masked" in self.weights:
            numbers, patches = batch["masked_patches"], student.architecture.image.grid**2
            is_masked = (numbers[..., None] == jnp.arange(patches)).any(axis=1)
            tokens = encode(
                whole, "tokens", replaced=(is_masked, student.mask_token), keys=fold_keys(batch["key"], _DROPOUT)
            )
            out["masked_features"] = tuple(
                jnp.take_along_axis(own[:, -patches:], numbers[..., None], axis=1) for own in (tokens, taught.tokens)
            )
        return out

    def _losses(self, name: str, out: dict[str, Any], batch: Batch, context: Context) -> tuple[Array, dict[str, Array]]:
        """With the teacher's mean features, from which the centre is updated."""
        settings, rows = self.settings, len(batch["key"])
        if not has_started(batch):
            return jnp.zeros(rows), {"features": jnp.zeros((rows, settings.head_dim))}
        heads = context.module.bind({"params": context.params}), self._teacher(context)
        (own, table), (taught, taught_table) = (
            model.head(name, features) for model, features in zip(heads, out[f"{name}_features"], strict=True)
        )
        dtype, centre = context.compute.dtype, context.state["teacher"]["centres"][name]
        student = Logits((own / settings.student_temperature).astype(dtype), table, jnp.zeros(len(table)))
        teacher = Logits(
            (taught / settings.teacher_temperature).astype(dtype), taught_table, -centre / settings.teacher_temperature
        )
        return soft_losses(student, teacher, mesh=context.compute.mesh).mean(axis=1), {"features": taught.mean(axis=1)}

    def terms(self) -> list[ExampleTerm]:
        return [
            ExampleTerm(name, functools.partial(self._losses, name), weight) for name, weight in self.weights.items()
        ]

    def state(self) -> State:
        """Until the terms start, the teacher is a copy of the student."""

        def init(params: Tree) -> Tree:
            centres = {name: jnp.zeros(self.settings.prototypes) for name in self.weights}
            return {"params": self._followed(params), "centres": centres}

        def update(state: Tree, context: Context) -> Tree:
            if not has_started(context.batch):
                return init(context.params)
            centres = {}
            for name, centre in state["centres"].items():
                # The logits are linear in the features, so their mean over the batch needs only the features' mean.
                _, table = self._teacher(context).head(name, jnp.zeros(context.module.architecture.image.width))
                mean = jnp.dot(table, context.values[f"{name}/features"], precision="highest")
                centres[name] = optax.incremental_update(mean, centre, 1 - self.settings.centre_decay)
            params = optax.incremental_update(
                self._followed(context.params), state["params"], 1 - self.settings.teacher_decay
            )
            return {"params": params, "centres": centres}

        return State("teacher", init, update)
