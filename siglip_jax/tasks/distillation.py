"""A teacher's part in training a dual encoder: its inputs, its embeddings, its terms and its cost."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from siglip_jax.capacity.costs import Stack
from siglip_jax.config.schema import TrainConfig
from siglip_jax.data import teacher as inputs
from siglip_jax.data.images import BrokenExample
from siglip_jax.data.pictures import Pictures
from siglip_jax.data.sources import open_source
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.inference.dual_encoder import check_embeddings_fit
from siglip_jax.losses import distillation_loss
from siglip_jax.models.towers import unit_length
from siglip_jax.storage.models import open_model
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.storage.stored_model import StoredModel
from siglip_jax.training.hooks import Batch, BatchTerm, Context, Term

# The teacher's name among a run's helpers.
HELPER = "distill_teacher"
OUTPUTS = {"teacher_image_embeddings": "image", "teacher_text_embeddings": "text"}
_SCALE_WITHOUT_A_MODEL = 20.0
_CHECKED_EXAMPLES = 32


def open_teacher(config: TrainConfig, resumed: RunFolder | None) -> StoredModel | None:
    """A resumed run has its own copy."""
    teacher = config.distill.teacher
    return open_model(resumed.helpers / HELPER if resumed else teacher, "dual_encoder") if teacher else None


class Teacher:
    """Each side comes from stored embeddings where there are any, and otherwise from the model.

    With neither for the texts, a picture's embedding stands for its captions too.
    """

    def __init__(
        self, config: TrainConfig, resumed: RunFolder | None, *, student_dim: int, data_dim: int | None
    ) -> None:
        """`data_dim` is set where the training data holds embeddings in place of pictures."""
        self._settings, self._seed = config.distill, config.seed
        self._model, stored = open_teacher(config, resumed), config.distill.embeddings
        self._stored = open_source(stored, quiet=True) if stored else None
        if self._stored and not self._stored.embedding_dim:
            raise UserError(f"distill.embeddings={stored} holds no embeddings. Make them with `siglip embed`.")
        # Where each side comes from: "stored", "live", or for the images the training "data" itself.
        self._origins = {"image": "stored" if self._stored else "data" if data_dim else "live"}
        if self._stored and inputs.holds_captions(self._stored):
            self._origins["text"] = "stored"
        elif self._model:
            self._origins["text"] = "live"
        self._towers = self._model.description.architecture.towers if self._model else {}
        if lacking := [side for side in self._live if side not in self._towers]:
            raise UserError(f"distill.teacher={config.distill.teacher} has no {lacking[0]} tower.")
        self.dim: Any = self._model.description.architecture.embed_dim if self._model else self._stored.embedding_dim  # type: ignore[union-attr]
        if self._settings.feature_weight and self.dim != student_dim:
            raise UserError(
                f"distill.feature_weight compares embeddings of one length, but the teacher's have {self.dim} and the "
                f"student's {student_dim}. Set model.embed_dim={self.dim} and model.image.projector=linear."
            )
        if not (self._settings.weight or self._settings.feature_weight):
            raise UserError("distill.weight and distill.feature_weight are both 0, so the teacher would teach nothing.")

    @property
    def _live(self) -> list[str]:
        return [side for side, origin in self._origins.items() if origin == "live"]

    @property
    def signature(self) -> dict[str, Any]:
        """The file may move between resumes, but not change."""
        return {"distill.embeddings' contents": [self._stored.size, self._stored.checksums]} if self._stored else {}

    def example(self) -> Batch:
        example = {}
        for side, origin in self._origins.items():
            if origin == "stored":
                example[f"teacher_{side}"] = jax.ShapeDtypeStruct((self.dim,), jnp.float32)
            elif origin == "live":
                model: Any = self._model
                pixels = model.description.preprocessing
                like = (pixels.shape, jnp.uint8) if side == "image" else ((self._towers[side].tokens,), jnp.int32)
                example[f"teacher_{side}"] = jax.ShapeDtypeStruct(*like)
        return example

    @functools.cached_property
    def _embeddings(self) -> inputs.StoredEmbeddings | None:
        return inputs.StoredEmbeddings(self._stored) if self._stored else None

    def inputs(self, data: TrainingSet) -> inputs.TeacherInputs:
        model: Any = self._model
        return inputs.TeacherInputs(
            self._embeddings,
            Pictures(data, self._seed, model.description.preprocessing) if "image" in self._live else None,
            model.tokenizer if "text" in self._live else None,
        )

    def check(self, data: TrainingSet) -> None:
        if self._model and self._origins["image"] != "live":
            check_embeddings_fit(self._stored or data.parts[0].source, self.dim, self._model.image_fingerprint)
        for part in data.parts if self._embeddings else ():
            problems, records = [], list(itertools.islice(part.source, _CHECKED_EXAMPLES))
            for record in records:
                try:
                    self._embeddings(record, next(iter(part.captions(record)), ""))  # type: ignore[misc]
                except BrokenExample as error:
                    problems.append(error)
            if 2 * len(problems) > len(records):
                raise UserError(f"distill.embeddings must be of the training data. {problems[0]}.")

    def embed(self, side: str, batch: Batch, context: Context) -> Array:
        side = side if side in self._origins else "image"
        if self._origins[side] != "live":
            return unit_length(batch["image" if self._origins[side] == "data" else f"teacher_{side}"])
        teacher, given = context.helpers[HELPER], batch[f"teacher_{side}"]
        given = teacher.preprocessing.normalise(given) if side == "image" and teacher.preprocessing else given
        return teacher(side, given, method="encode")

    def terms(self, student: tuple[str, ...], options: Any) -> list[Term]:
        """`student` names its embeddings, and `options(context)` gives the keywords of a tiled loss."""

        def divergence(images: Array, texts: Array, *taught: Any, context: Context) -> Array:
            scale = self._settings.teacher_scale or (
                context.helpers[HELPER](method="scalars")["scale"] if self._model else _SCALE_WITHOUT_A_MODEL
            )
            own = jnp.exp(context.params["log_scale"])
            return distillation_loss(images, texts, own, taught[0], taught[1], scale, **options(context))

        def distance(images: Array, texts: Array, teacher_images: Array, teacher_texts: Array) -> Array:
            return 1 - jnp.sum(images * teacher_images + texts * teacher_texts, axis=1).mean() / 2

        reads = (*student, *OUTPUTS)
        both = (
            BatchTerm("distill", divergence, self._settings.weight, reads),
            BatchTerm("distill_features", distance, self._settings.feature_weight, reads),
        )
        return [term for term in both if term.weight]

    def costs(self, own: dict[str, Any]) -> dict[str, Any]:
        """The student's `own`, with the teacher's added."""
        frozen = functools.partial(Stack.of, embed_dim=self.dim, trained_depth=0, is_trained=False)
        stacks = (*own["stacks"], *(frozen(self._towers[side]) for side in self._live))
        return own | {"stacks": stacks, "teacher_dim": self.dim * bool(self._settings.weight)}
