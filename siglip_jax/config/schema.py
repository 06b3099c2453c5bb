"""Every config field, with its type, its limits and its default. docs/config.md explains them."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field, InstanceOf, with_config

from siglip_jax.config.blip import BlipConfig
from siglip_jax.config.caption import CaptionConfig
from siglip_jax.config.chat import ChatConfig
from siglip_jax.config.code import Code
from siglip_jax.config.fields import Amount, Count, Decay, Multipliers, Natural, Patches, Positive, Share
from siglip_jax.config.siglip2 import Siglip2Config
from siglip_jax.config.sweep import SweepConfig
from siglip_jax.models.architecture import Activation, ImagePooling, Projector, Size, Style, TextPooling

_BLOCK_KERNELS = ".*/(attention|cross_attention|mlp)/.*/kernel"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TowerConfig:
    """A field left unset is that of the named size, or of the `init_from` model."""

    size: Size | None = None
    width: Count | None = None
    depth: Count | None = None
    mlp_width: Count | None = None
    heads: Count | None = None
    activation: Activation | None = None
    projector: Projector | None = None
    dropout: Decay | None = None
    drop_path: Decay | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageConfig(TowerConfig):
    resolution: Count | None = None
    patch_size: Count | None = None
    pooling: ImagePooling | None = None
    # With it, the tower is NaFlex.
    max_patches: Patches | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextConfig(TowerConfig):
    vocab_size: Count | None = None
    length: Annotated[int, Field(ge=3)] | None = None
    causal: bool | None = None
    pooling: TextPooling | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    style: Style = "siglip"
    size: Size = "B"
    embed_dim: Count | None = None
    image: ImageConfig = ImageConfig()
    text: TextConfig = TextConfig()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig:
    name: Literal["sigmoid", "infonce"] = "sigmoid"
    mask_duplicates: bool = True
    initial_scale: Positive = 10.0
    # "prior" is -ln(batch_size - 1): the log odds that a pair in the batch matches. None is no bias at all.
    initial_bias: Annotated[float, Field(allow_inf_nan=False)] | Literal["prior"] | None = "prior"
    # Factors on the learning rate. A short run ends before these two have travelled far enough at the common rate.
    bias_lr_multiplier: Amount = 1.0
    scale_lr_multiplier: Amount = 1.0
    max_scale: Positive | None = None
    precision: Literal["highest", "high", "default"] = "highest"
    tile_size: Count | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "adafactor", "lion", "muon"] = "adamw"
    # An Optax transformation that gives the direction, in place of `name`.
    transform: Code | None = None
    learning_rate: Amount = 1e-3
    # Multiplied by the learning rate, as in Optax and PyTorch. This is the paper's 1e-4, which is not.
    weight_decay: Amount = 0.1
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    clip_norm: Positive | None = 1.0
    # Below 1, a fraction of total_examples; from 1 up, a number of examples.
    warmup: Amount = 0.1
    schedule: Literal["cosine", "wsd", "constant", "rsqrt"] = "cosine"
    # For "wsd" and "rsqrt": the last part of the run, in which the rate falls to zero. It is read as `warmup` is.
    cooldown: Amount = 0.2
    # The matrices that Muon orthogonalises. Adam trains the rest.
    muon_pattern: str = _BLOCK_KERNELS
    decay_multipliers: Multipliers = ((".*/kernel", 1.0),)
    lr_multipliers: Multipliers = ()
    # Each layer's rate is this times that of the layer above it.
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    # With it, the model that is scored and stored is a moving average of the trained weights.
    ema_decay: Decay | None = None


@with_config(extra="forbid")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """A part of a run with smaller inputs. A field left unset is as in the rest of the run."""

    # Where it ends: up to 1, a fraction of the run; above that, a number of examples.
    until: Positive
    resolution: Count | None = None
    text_length: Annotated[int, Field(ge=3)] | None = None
    drop_patches: Decay | None = None
    max_patches: Patches | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillConfig:
    # A MODEL that runs in the step, for whatever `embeddings` does not hold.
    teacher: str | None = None
    # The teacher's embeddings of the training data, from `siglip embed`.
    embeddings: str | None = None
    # Of the divergence between the teacher's and the student's softmaxes over the batch.
    weight: Amount = 1.0
    # Of the cosine distance between their embeddings, which must then have one length.
    feature_weight: Amount = 0.0
    # Unset: that of `teacher`, or 20 without one.
    teacher_scale: Positive | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.teacher or self.embeddings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FreezeConfig:
    towers: tuple[Literal["image", "text"], ...] = ()
    patterns: tuple[str, ...] = ()
    # How many of the lowest layers, with the embeddings below them. A negative number leaves that many on top.
    image_layers: int = 0
    text_layers: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: Count | None = None
    # An adapter is multiplied by alpha / rank. Unset, that is 1.
    alpha: Positive | None = None
    # The kernels that get one, unless they are frozen or start from random weights.
    pattern: str = _BLOCK_KERNELS


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 1.0
    flip: bool = False
    color_jitter: Share = 0.0
    hue_jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    grayscale: Share = 0.0
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    shear: Annotated[float, Field(ge=0, le=60)] = 0.0
    translation: Share = 0.0
    noise: Share = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorruptConfig:
    image: Share = 0.0
    text: Share = 0.0
    pairing: Share = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: str | None = None
    # A Python data set, in place of `train`.
    rows: Code | None = None
    eval: str | None = None
    holdout: Decay = 0.0
    # A file from `siglip score`, and the share of its pairs, from the top, to train on.
    scores: str | None = None
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    workers: Natural | None = None
    lanes: Literal[1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096] = 64
    shuffle_buffer: Count = 16_384
    max_broken: Share = 0.1
    tokenizer_examples: Count = 16_384
    # For `siglip plan`, which reads no data: train on precomputed embeddings of this length.
    assumed_embedding_dim: Count | None = None
    augment: AugmentConfig = AugmentConfig()
    corrupt: CorruptConfig = CorruptConfig()


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: Count | None = None
    at_start: bool = False
    sets: dict[str, str] = dataclasses.field(default_factory=dict)
    prompts: tuple[str, ...] = ()
    best_metric: str | None = None
    # Stop after this many evaluations in a row without a better score.
    patience: Count | None = None
    # At the end, also score (1 - W) x the first weights + W x the last, for each W.
    merge_weights: tuple[Share, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: Count | None = None
    fsdp: Count | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: Literal["auto", "none", "dots", "full"] = "auto"
    fused_attention: bool = True
    # The type of the residual stream in a training step. "auto" is `dtype` on a GPU, and float32 elsewhere.
    residual_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    # What the host sends to the devices at a time.
    feed: Literal["auto", "batch", "microbatch"] = "auto"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrackConfig:
    """Each names a project or an experiment."""

    wandb: str | None = None
    mlflow: str | None = None
    trackio: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    task: Literal["image_text", "simclr", "caption", "chat", "siglip2", "blip"] | Code = "image_text"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    batch_size: Annotated[int, Field(gt=0, le=2**24)] = 1024
    microbatch_size: Count | None = None
    total_examples: Count | None = None
    epochs: Positive | None = None
    # The steps that a run had before it was first made longer. The warm-up and the stages stay fractions of those.
    planned_steps: Count | None = None
    stages: tuple[Stage, ...] = ()
    drop_patches: Decay = 0.0
    # For NaFlex: each batch draws one of these.
    patch_budgets: tuple[Patches, ...] = ()
    init_from: str | None = None
    init_towers: Literal["both", "image", "text"] = "both"
    tokenizer: str | None = None
    log_every: Count = 10
    checkpoint_every: Count = 1000
    checkpoint_minutes: Positive | None = 30.0
    keep_checkpoints: Count = 3
    profile_steps: tuple[Count, Count] | None = None
    terms: tuple[Code, ...] = ()
    states: tuple[Code, ...] = ()
    callbacks: tuple[Code, ...] = ()
    # A MODEL for each name.
    helpers: dict[str, InstanceOf[Code] | str] = dataclasses.field(default_factory=dict)
    track: TrackConfig = TrackConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    distill: DistillConfig = DistillConfig()
    caption: CaptionConfig = dataclasses.field(default_factory=CaptionConfig)
    chat: ChatConfig = dataclasses.field(default_factory=ChatConfig)
    siglip2: Siglip2Config = dataclasses.field(default_factory=Siglip2Config)
    blip: BlipConfig = dataclasses.field(default_factory=BlipConfig)
    optimizer: OptimizerConfig = OptimizerConfig()
    freeze: FreezeConfig = FreezeConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    sweep: SweepConfig = dataclasses.field(default_factory=SweepConfig)


# Fields and sections that do not change the trained weights, beyond rounding, and so may differ on a resume.
# The training data and the user's code may move too: they are compared by what they hold.
FREE_FIELDS = (
    *("microbatch_size", "mesh", "compute.remat", "compute.fused_attention", "compute.feed", "loss.tile_size"),
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "profile_steps", "eval", "sweep"),
    *("data.train", "data.eval", "data.scores", "data.workers", "data.max_broken", "data.assumed_embedding_dim"),
    *("data.rows", "terms", "states", "optimizer.transform", "callbacks", "track"),
    *("compute.residual_dtype", "distill.embeddings"),
)
CODE_FIELDS = ("task", "terms", "states", "callbacks", "optimizer.transform", "data.rows")
