"""Keeps the C library from handing a step's scratch memory back to the system."""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_freed_memory() -> None:
    """On a CPU, XLA allocates that memory anew for every step, and glibc then has every page zeroed and faulted in.

    This changes the whole process, so only the command line calls it, before any thread starts.
    """
    has_accelerator = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    if platform.libc_ver()[0] != "glibc" or (has_accelerator and os.environ.get("JAX_PLATFORMS") != "cpu"):
        return
    # An aligned block can miss the hole that the last one left, and the heap then holds both. So large ones go back.
    largest = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 12, 2**31 - 1)
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_MMAP_THRESHOLD, largest):  # An older glibc refuses one so high.
        mallopt(_TRIM_THRESHOLD, -1)
        mallopt(_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Small blocks split the hole that a step leaves. The next one then takes new memory, and the holes pile up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
