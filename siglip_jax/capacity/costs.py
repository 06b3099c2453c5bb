"""FLOPs, memory and traffic of a training step, worked out from its shapes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from siglip_jax.losses.cross_entropy import count_chunks
from siglip_jax.models.architecture import CaptionerTower, ImageTower, TextTower
from siglip_jax.models.compute import Remat

# What an H100 computes while its network card sends a byte. A TPU's links, and a device's own memory, cost less.
FLOPS_PER_BYTE_SENT = 8000
# Batches on a device: the running step's, the next step's, and two that the loader holds ready.
RESIDENT_BATCHES = 4


def chunk_bytes(outputs: int) -> int:
    """For one token of a chunked cross-entropy: a chunk's logits, their softmax and their gradient."""
    return 3 * 4 * -(-outputs // count_chunks(outputs))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """One transformer that every example passes through."""

    # The embedding that it makes, if it makes one.
    embedding: str | None = None
    tokens: int
    width: int
    mlp_width: int
    heads: int
    depth: int
    # How many of the top layers the backward pass goes through.
    trained_depth: int
    is_trained: bool
    # Forward FLOPs for one example below and above the blocks.
    input_flops: float = 0
    output_flops: float = 0
    output_bytes: int = 0
    # A frozen decoder only passes gradients on.
    has_weight_gradients: bool = True

    @classmethod
    def of(cls, tower: ImageTower | TextTower, embed_dim: int, dropped: int = 0, **fields: Any) -> "Stack":
        """`dropped` tokens are left out after the input layer."""
        width, tokens, input_flops = tower.width, tower.tokens - dropped, 0
        output_flops = 2 * width * {"none": 0, "linear": embed_dim, "mlp": width + embed_dim}[tower.projector]
        if isinstance(tower, ImageTower):
            input_flops = 2 * tower.patches * 3 * tower.patch_size**2 * width
            if tower.pooling == "attention":
                output_flops += 4 * width * ((tokens + 1) * width + tokens + tower.mlp_width)
        shape = {name: getattr(tower, name) for name in ("width", "mlp_width", "heads", "depth")}
        return cls(
            **shape,
            **fields,
            tokens=tokens,
            input_flops=input_flops,
            output_flops=output_flops,
        )

    @classmethod
    def of_captioner(cls, tower: CaptionerTower, tokens: int, image: "Stack") -> "Stack":
        """One pass of a decoder over that many tokens, with its cross-attention to the `image` tower's."""
        width, depth = tower.width, tower.depth
        crossing = 4 * width * (tokens * width + image.tokens * image.width + tokens * image.tokens)
        kept = 4 * (2 * image.tokens * width + tokens * (3 * width + tower.heads * image.tokens))
        return cls(
            **{name: getattr(tower, name) for name in ("width", "mlp_width", "heads", "depth")},
            tokens=tokens,
            trained_depth=depth,
            is_trained=True,
            output_flops=depth * crossing + 2 * tokens * width * tower.outputs,
            output_bytes=depth * kept + tokens * chunk_bytes(tower.outputs),
        )

    @property
    def layer_parameters(self) -> int:
        return self.width * (4 * self.width + 2 * self.mlp_width)

    @property
    def layer_flops(self) -> float:
        return self.tokens * (2 * self.layer_parameters + 4 * self.tokens * self.width)

    @property
    def forward_flops(self) -> float:
        return self.input_flops + self.depth * self.layer_flops + self.output_flops

    @property
    def backward_flops(self) -> float:
        if not self.is_trained:
            return 0
        return (1 + self.has_weight_gradients) * (
            self.trained_depth * self.layer_flops + self.output_flops
        ) + self.input_flops * (self.trained_depth == self.depth)

    def activation_bytes(self, execution: "Execution") -> tuple[float, float]:
        """For one example: what the forward pass keeps for the backward pass, and the room to work on one layer."""
        size, scores = execution.dtype_bytes, 0 if execution.fused_attention else self.heads * self.tokens
        layer = 4 * 4 * self.width + size * (4 * self.width + 3 * self.mlp_width) + (4 + size) * scores
        kept = {
            "none": 4 * 2 * self.width + size * (4 * self.width + 2.5 * self.mlp_width) + 4 * scores,
            "dots": 4 * self.width + size * (4 * self.width + self.mlp_width),
            "full": 4 * self.width,
        }
        return self.tokens * self.trained_depth * kept[execution.remat] + self.output_bytes, self.tokens * layer * (
            1.2 if self.is_trained else 0.3
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured(Stack):
    """A model of unknown structure: its FLOPs are not counted, and its memory is the compiler's figure."""

    bytes_per_example: Callable[[Remat], float]
    tokens: int = 0
    width: int = 0
    mlp_width: int = 0
    heads: int = 0
    depth: int = 0
    trained_depth: int = 0
    is_trained: bool = True

    def activation_bytes(self, execution: "Execution") -> tuple[float, float]:
        return self.bytes_per_example(execution.remat), 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    stacks: tuple[Stack, ...]
    parameters: int
    trained_parameters: int
    batch_size: int
    input_bytes: int  # Of one example.
    # The part of those that terms over the batch may read, and that is therefore always kept for all of it.
    light_bytes: int = 0
    # The largest array that FSDP gathers at once, apart from a layer's.
    largest_table: int = 0
    # The optimiser's state, and any other that the step updates.
    state_bytes: int
    # For a contrastive loss: the embeddings' length, and how often the ring goes round.
    embed_dim: int = 0
    loss_sweeps: int = 0
    # The length of a teacher's embeddings, if their similarities are distilled. That takes two more sweeps.
    teacher_dim: int = 0
    # What one replica's optimiser multiplies in a step.
    optimizer_flops: float = 0
    # Whether the whole loss is a sum over either side's rows.
    splits_by_rows: bool = False
    # Whether a term reads all stacks' outputs at once, so that their activations are kept together.
    is_joint: bool = False

    @property
    def forward_flops(self) -> float:
        return sum(stack.forward_flops for stack in self.stacks)

    @property
    def flops_per_example(self) -> float:
        """Model FLOPs: one forward and one backward pass, and the loss's three products. Nothing that is run again.

        Zero for a model whose FLOPs are not known.
        """
        return self.forward_flops and (
            self.forward_flops
            + sum(stack.backward_flops for stack in self.stacks)
            + 6 * self.batch_size * self.embed_dim
            + (self.teacher_dim and self.batch_size * (6 * self.embed_dim + 2 * self.teacher_dim))
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    devices: int
    fsdp: int
    microbatch_size: int
    dtype_bytes: int
    remat: Remat
    fused_attention: bool
    tile_size: int
    # Whether the host sends each microbatch when it is needed, and not the batch at once.
    host_fed: bool = False


class Passes(NamedTuple):
    """How a step goes through each device's rows."""

    microbatches: int
    # The embedding, if any, that meets the loss microbatch by microbatch, and so is not made again for its gradient.
    run_once: str | None = None


def passes(workload: Workload, execution: Execution) -> Passes:
    """A loss of one sweep is a sum over either side's rows. Taking it so sends the ring round for each microbatch."""
    microbatches = workload.batch_size // execution.devices // execution.microbatch_size
    if microbatches == 1 or execution.host_fed or not workload.splits_by_rows:
        return Passes(microbatches)
    saved = [stack.is_trained * stack.forward_flops * execution.microbatch_size for stack in workload.stacks]
    pays = max(saved) > FLOPS_PER_BYTE_SENT * 8 * workload.batch_size * workload.embed_dim
    return Passes(microbatches, workload.stacks[saved.index(max(saved))].embedding if pays else None)


class Memory(NamedTuple):
    """Bytes on one device. Gradients count with the optimiser, and input batches with the activations."""

    weights: int
    optimizer: int
    activations: int
    loss: int

    @property
    def total(self) -> int:
        return sum(self)


def memory(workload: Workload, execution: Execution) -> Memory:
    rows, fsdp = workload.batch_size // execution.devices, execution.fsdp
    in_one_pass = execution.microbatch_size >= rows
    gathered = (
        0 if fsdp == 1 else 2 * 4 * max(workload.largest_table, *(stack.layer_parameters for stack in workload.stacks))
    )
    # A microbatch's gradient exists beside the sum so far.
    gradients = (4 if in_one_pass else 8) * workload.trained_parameters
    kept, working = zip(*(stack.activation_bytes(execution) for stack in workload.stacks), strict=True)
    # In one pass all towers' activations wait for the loss. A contrastive loss's microbatches go through one
    # tower at a time.
    per_example = (
        sum(kept) + max(working) if in_one_pass or workload.is_joint else max(map(sum, zip(kept, working, strict=True)))
    )
    inputs = RESIDENT_BATCHES * rows * workload.input_bytes
    if execution.host_fed:  # Each of the two passes has a loader.
        inputs = 2 * RESIDENT_BATCHES * execution.microbatch_size * workload.input_bytes + rows * workload.light_bytes
    tile, width = min(execution.tile_size, rows), workload.embed_dim + workload.teacher_dim
    return Memory(
        weights=4 * workload.parameters // fsdp + gathered,
        optimizer=(workload.state_bytes + gradients) // fsdp,
        activations=int(execution.microbatch_size * per_example) + inputs,
        loss=4 * ((4 if execution.devices == 1 else 7) * rows * width + 3 * tile**2) if workload.embed_dim else 0,
    )


def repeated_flops(workload: Workload, execution: Execution) -> float:
    """FLOPs for one example that are spent again to save memory."""
    microbatches, run_once = passes(workload, execution)
    second_pass = microbatches > 1 and workload.embed_dim > 0
    towers = sum(
        (stack.is_trained and second_pass and not (run_once and stack.embedding == run_once)) * stack.forward_flops
        + (execution.remat == "full") * stack.trained_depth * stack.layer_flops
        for stack in workload.stacks
    )
    logits = workload.embed_dim * max(workload.loss_sweeps - 1, 0)
    logits += workload.teacher_dim and workload.embed_dim + workload.teacher_dim
    return towers + 2 * workload.batch_size * logits


def bytes_sent(workload: Workload, execution: Execution) -> dict[str, int]:
    """What one device sends in a step, with ring collectives, and if the compiler merges none of them."""
    devices, fsdp = execution.devices, execution.fsdp
    microbatches, run_once = passes(workload, execution)
    data = devices // fsdp
    # Each sweep passes on every text block; the last also passes on their gradients.
    width = workload.embed_dim * (workload.loss_sweeps + 1)
    width += workload.teacher_dim and 3 * workload.embed_dim + 2 * workload.teacher_dim
    ring = 4 * workload.batch_size * width if devices > 1 else 0
    reads = microbatches * (workload.parameters + workload.trained_parameters * (1 + (microbatches > 1)))
    # FSDP scatters each microbatch's gradient, since no device has room for all of it. Replicas sum theirs once.
    gradients = 4 * workload.trained_parameters * (microbatches * (fsdp - 1) / fsdp + 2 * (data - 1) / devices)
    return {
        "loss_ring": ring if run_once is None else microbatches * ring,
        "weights": int(execution.dtype_bytes * reads * (fsdp - 1) / fsdp),
        "gradients": int(gradients),
    }
