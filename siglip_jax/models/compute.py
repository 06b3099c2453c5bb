"""How a model is run, as opposed to what it computes."""

import dataclasses
from typing import Literal, get_args

from jax.sharding import AbstractMesh, Mesh

from siglip_jax.errors import UserError
from siglip_jax.sharding import platform_of

Remat = Literal["none", "dots", "full"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    dtype: str = "float32"
    residual_dtype: str = "float32"
    remat: Remat = "none"
    # Whether a tower's layers are compiled one after another, and not as a loop. That makes a gradient faster to run.
    unroll: bool = False
    fused_attention: bool = False
    # With a mesh, rows are kept spread over all of its devices.
    mesh: Mesh | None = None
    # Whether the parameters may hold LoRA's adapters.
    adapters: bool = False
    # Whether `init` puts each parameter in Flax's box, with its logical axis names.
    annotate: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in ("float32", "bfloat16") or self.remat not in get_args(Remat):
            raise UserError(
                f"dtype is float32 or bfloat16, and remat is none, dots or full; not {self.dtype}, {self.remat}."
            )

    @classmethod
    def on(cls, mesh: Mesh, *, dtype: str = "auto", fused_attention: bool = True) -> "Compute":
        """The settings that suit the mesh's devices."""
        if dtype == "auto":
            dtype = "float32" if platform_of(mesh) == "cpu" else "bfloat16"
        # cuDNN's kernel takes 16-bit inputs, on Ampere or later. It cannot be lowered without such a GPU at hand.
        device = None if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]
        has_kernel = device is not None and "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
        return cls(dtype=dtype, fused_attention=fused_attention and has_kernel and dtype == "bfloat16", mesh=mesh)

    @property
    def precision(self) -> str | None:
        """Unless asked, a TPU computes a float32 product in bfloat16, and a recent GPU in TF32."""
        return "highest" if self.dtype == "float32" else None
