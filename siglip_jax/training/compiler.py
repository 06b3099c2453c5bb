"""Compiler options for the step: MaxText's and NVIDIA's for overlapping collectives, and our own for a GPU's products.

They are given to single programs, where an unknown one raises an error. In XLA_FLAGS it would abort the process.
"""

import functools
import logging
import os
from typing import Any

import jax
from jax.sharding import Mesh

from siglip_jax.sharding import platform_of

_OVERLAP: dict[str, dict[str, Any]] = {
    "tpu": dict.fromkeys(
        (
            "xla_enable_async_all_gather",
            "xla_tpu_enable_async_collective_fusion",
            "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
            "xla_tpu_enable_async_collective_fusion_multiple_steps",
            "xla_tpu_overlap_compute_collective_tc",
            "xla_tpu_enable_data_parallel_all_reduce_opt",
            "xla_tpu_data_parallel_opt_different_sized_ops",
        ),
        True,
    ),
    "gpu": {"optimization_level": 19},  # O1, by its number in XLA.
}
# On an H100, cuBLAS on each product alone runs B/16 about 2% faster, and the step compiles a fifth sooner.
_PLAIN_PRODUCTS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
# JAX adds this one to LIBTPU_INIT_ARGS itself.
_NOT_THE_USERS = "--xla_tpu_use_enhanced_launch_barrier"
log = logging.getLogger(__name__)


def compiler_options(mesh: Any, dtype: str) -> dict[str, Any]:
    """None for a user who has set flags of their own."""
    if not isinstance(mesh, Mesh):
        return {}
    platform = platform_of(mesh)
    flags = os.environ.get("LIBTPU_INIT_ARGS" if platform == "tpu" else "XLA_FLAGS", "").split()
    is_tuned = any(
        flag.startswith(("--xla_tpu", "--xla_gpu", "--xla_enable")) and not flag.startswith(_NOT_THE_USERS)
        for flag in flags
    )
    if is_tuned or jax.config.jax_optimization_level != "UNKNOWN":  # type: ignore[attr-defined]
        return {}
    options = _OVERLAP.get(platform, {}) if mesh.size > 1 else {}
    options = options | (_PLAIN_PRODUCTS if (platform, dtype) == ("gpu", "bfloat16") else {})
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x + 1, compiler_options={name: value}).lower(0.0).compile()
    except (jax.errors.JaxRuntimeError, TypeError, ValueError):
        log.info("This compiler does not know the option %s, so it is left out.", name)
        return False
    return True
