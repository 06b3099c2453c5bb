"""How a model is run, as opposed to what it computes."""

import contextlib
import dataclasses
from typing import Any, Literal

import jax
from jax.sharding import AbstractMesh, Mesh

from siglip_jax.sharding import platform_of

Remat = Literal["none", "dots", "full"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    dtype: str = "float32"
    remat: Remat = "none"
    fused_attention: bool = False
    mesh: Mesh | None = None

    @classmethod
    def on(cls, mesh: Mesh, *, dtype: str = "auto", fused_attention: bool = True) -> "Compute":
        """The settings that suit the mesh's devices."""
        if dtype == "auto":
            dtype = "float32" if platform_of(mesh) == "cpu" else "bfloat16"
        # cuDNN's kernel takes 16-bit inputs, on Ampere or later. It cannot be lowered without such a GPU at hand.
        device = None if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]
        has_kernel = device is not None and "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
        return cls(dtype=dtype, fused_attention=fused_attention and has_kernel and dtype == "bfloat16", mesh=mesh)

    def matmul_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Unless asked, a TPU computes a float32 product in bfloat16, and a recent GPU in TF32."""
        return jax.default_matmul_precision("highest") if self.dtype == "float32" else contextlib.nullcontext()
