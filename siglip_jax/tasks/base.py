"""What can be trained: a model, its loss, its examples and its scores. docs/extending.md shows a subclass."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array

from siglip_jax import sharding, trees
from siglip_jax.config.blip import BlipConfig
from siglip_jax.config.code import Code
from siglip_jax.config.fields import Multipliers
from siglip_jax.config.schema import TrainConfig
from siglip_jax.config.siglip2 import Siglip2Config
from siglip_jax.config.stages import Form, full_size
from siglip_jax.data.examples import ExampleMaker, Fields
from siglip_jax.data.images import Preprocessing
from siglip_jax.data.records import Record, Source
from siglip_jax.data.sampling import sample
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.errors import UserError
from siglip_jax.evaluation.suite import Scorer, Suite
from siglip_jax.models.base import Network
from siglip_jax.models.compute import Compute
from siglip_jax.storage.description import Description
from siglip_jax.storage.run_folder import RunFolder
from siglip_jax.tasks.freezing import configured_freezing, layer_rates
from siglip_jax.tasks.term_scores import Snapshot, TermScorer
from siglip_jax.training.freezing import Freezing
from siglip_jax.training.hooks import Batch, Context, State, Term
from siglip_jax.training.loss import Loss
from siglip_jax.trees import Tree

_SAMPLED_RECORDS = 64


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a task is made from, besides its config. It must not keep these."""

    # None where no data is read, as in a plan.
    data: TrainingSet | None = None
    # The run's folder, if that holds the model already, so that `init_from` is needed no more.
    resumed: RunFolder | None = None
    # If the data holds embeddings in place of pictures.
    embedding_dim: int | None = None


class Task:
    """A subclass needs `terms`; and either a `description`, or a `module` and a `preprocessing`."""

    # With one, the run's folder is a MODEL.
    description: Description | None = None
    # Without one, a batch has no "image".
    preprocessing: Preprocessing | None = None
    # With one, a batch has "text". It is called with captions, and has a `length`.
    tokenizer: Any = None
    # With 2, a batch has a second augmented "view" of each picture.
    views: int = 1
    # The outputs that a `BatchTerm` takes.
    embeddings: tuple[str, ...] = ()
    # They apply where the config's do not.
    lr_multipliers: Multipliers = ()
    # From there on, as a fraction of the run or a number of examples, `stage.is_late` is set.
    late_from: float | None = None
    # Whether `scorer` reads the training data.
    scores_need_data: bool = False
    # The config's settings that only some tasks read, and this one does.
    reads_settings: tuple[str, ...] = ()

    def __init__(self, config: TrainConfig, origin: Origin) -> None:
        self.config, self._fields, self.stage = config, None, full_size(config)
        asked = {name: getattr(config, name) for name in ("stages", "drop_patches", "patch_budgets")}
        asked |= {"distill": config.distill.is_on, "siglip2": config.siglip2 != Siglip2Config()}
        asked |= {"blip": config.blip != BlipConfig()}
        if unread := [name for name, value in asked.items() if value and name not in self.reads_settings]:
            raise UserError(f"The task {type(self).__name__} does not read {unread[0]}. Unset it.")
        self.setup(origin)
        if self.description:
            self.preprocessing = self.description.preprocessing
        if config.init_from and type(self).initial_params is Task.initial_params:
            raise UserError(
                f"The task {type(self).__name__} does not read init_from. Unset it, or give the task `initial_params`."
            )
        # Only the user's code can read further fields.
        if origin.data and (config.terms or config.states or isinstance(config.task, Code)):
            records = [record for part in origin.data.parts for record in sample(part.source, _SAMPLED_RECORDS)]
            self._fields = Fields.found_in(records, self.fields)

    def setup(self, origin: Origin) -> None:
        """Sets the attributes above from `self.config`."""

    # The model.

    def module(self, compute: Compute) -> nn.Module:
        if not self.description:
            raise UserError(f"The task {type(self).__name__} needs a `module` method, or a `description`.")
        return self.description.module(compute)

    def init(self, module: nn.Module, key: Array) -> Tree:
        """New parameters. A `Network` is called with its `example_inputs`, and another module with a batch."""
        one_row = {name: jax.ShapeDtypeStruct((1, *row.shape), row.dtype) for name, row in self.example().items()}
        inputs = module.example_inputs() if isinstance(module, Network) else (one_row,)
        variables = module.init(key, *jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), inputs))
        if others := sorted(variables.keys() - {"params"}):
            raise UserError(
                f"The module keeps {others[0]}, which would depend on the microbatch. Use a `State` for it."
            )
        return nn.meta.unbox(variables["params"])

    def shapes(self) -> Tree:
        return self._shapes

    @functools.cached_property
    def _shapes(self) -> Tree:
        return jax.eval_shape(functools.partial(self.init, self.module(Compute())), jax.random.key(0))

    def initial_params(self, mesh: Mesh) -> Tree:
        init = functools.partial(self.init, self.module(Compute()))
        return jax.jit(init, out_shardings=sharding.state_shardings(self.shapes(), mesh))(
            jax.random.key(self.config.seed)
        )

    def write_model(self, run: RunFolder, data: TrainingSet) -> None:
        run.write_model(self.description, getattr(self.tokenizer, "definition", None))

    # The step. These are traced, and a row's outputs may depend only on that row.

    def terms(self) -> Sequence[Term]:
        return ()

    def states(self) -> Sequence[State]:
        return ()

    def outputs(self, batch: Batch, context: Context) -> dict[str, Any]:
        """The `out` of an `ExampleTerm`."""
        out = context.module.apply({"params": context.params}, batch)
        if not isinstance(out, dict):
            raise UserError(f"The module of {type(self).__name__} must return a dict of outputs.")
        return out

    def embed(self, name: str, batch: Batch, context: Context) -> Array:
        """One of the outputs, for a task that can make it without the others."""
        if name not in (out := self.outputs(batch, context)):
            raise UserError(f"A BatchTerm reads {name}, but this task's outputs are: {', '.join(out)}.")
        return out[name]

    def parts_of(self, name: str) -> Sequence[str] | None:
        """The top-level parts of the parameters that an embedding depends on, or None for all."""
        return None

    def freezing(self) -> Freezing:
        return configured_freezing(self.config.freeze, self.shapes())

    def is_pretrained(self, part: str) -> bool:
        """Whether a top-level part of the parameters starts from trained weights."""
        return bool(self.config.init_from)

    def adaptable(self) -> Sequence[str]:
        """The kernels that can take LoRA's adapters. Only this package's dense layers apply them."""
        if not isinstance(module := self.module(Compute()), Network):
            raise UserError(
                f"lora.rank needs this package's layers, and {type(self).__name__} has a module of its own."
            )
        kernels = (
            name for name, axes in trees.by_name(module.logical_axes()).items() if axes and name.endswith("/kernel")
        )
        return [name for name in kernels if self.is_pretrained(name.partition("/")[0])]

    def rate_factors(self, trained: Tree) -> dict[str, Any]:
        """By name, further factors on the learning rate, each of a shape that broadcasts to its parameter's."""
        return layer_rates(self.config.optimizer.layer_decay, trained)

    def constrain(self, trained: Tree) -> Tree:
        """Applied to the trained parameters after each step."""
        return trained

    def logged(self, params: Tree) -> dict[str, Array]:
        return {}

    def costs(self, trained: Tree) -> dict[str, Any] | None:
        """The fields of a `Workload` that depend on the model. Without them, the compiler is asked for its memory."""
        return None

    def identity(self) -> tuple[Any, ...] | None:
        """Tasks that are equal in this share one traced step. It is not asked of a task that a config names as code."""
        return None

    def signature(self) -> dict[str, Any]:
        """What a resume must find unchanged, besides the config and the training data."""
        return {}

    def at_stage(self, stage: Form) -> "Task":
        """The same task, with the `example` and the `costs` of that stage."""
        other = copy.copy(self)
        other.stage = stage
        return other

    # The examples.

    @staticmethod
    def fields(record: Record) -> Mapping[str, Any]:
        """Further numbers or arrays for a record's row of the batch."""
        return record.extras or {}

    def example(self) -> Batch:
        """The shapes of one row of a batch."""
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        example = {"key": key, "image_keys": key}
        if self.preprocessing:
            pixels = jax.ShapeDtypeStruct(self.preprocessing.shape, jnp.uint8)
            example |= dict.fromkeys(("image", "view")[: self.views], pixels)
        if self.text_length:
            example |= {"text": jax.ShapeDtypeStruct((self.text_length,), jnp.int32), "text_keys": key}
        like = self._fields.like if self._fields else {}
        return example | {name: jax.ShapeDtypeStruct(own.shape, own.dtype) for name, own in like.items()}

    @property
    def text_length(self) -> int:
        return self.tokenizer.length if self.tokenizer else 0

    @property
    def _vocab_size(self) -> int:
        return getattr(self.tokenizer, "vocab_size", 0)

    def check(self, data: TrainingSet) -> None:
        """Refuses data that it cannot train on."""
        if self.text_length:
            data.require_captions()

    def examples(self, data: TrainingSet, context: Context, between_batches: Callable[[], None]) -> ExampleMaker:
        return ExampleMaker(
            data, self.config.seed, self.preprocessing, self.tokenizer, self._vocab_size, self.views, self._fields
        )

    def readers(self, data: TrainingSet) -> tuple[Any, str]:
        """For `siglip data check`: the tokenizer that training would use, if any, and where it comes from."""
        return self.tokenizer, "the task's"

    # The scores.

    def suite(self, sets: Mapping[str, Source], data: TrainingSet | None) -> Suite:
        return Suite({name: self.scorer(source, data) for name, source in sets.items()})

    def scorer(self, source: Source, data: TrainingSet | None) -> Scorer:
        return TermScorer(source, Loss(self, self.terms()), self.examples)

    def model(self, context: Context, between_batches: Callable[[], None]) -> Any:
        """What the scorers and `show_results` are given."""
        return Snapshot(context, between_batches)

    def show_results(self, model: Any, suite: Suite, folder: epath.Path) -> None:
        """Draws the figures that a run ends with."""
