"""The data x FSDP mesh, and where rows and parameters sit on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_AXES, _AUTO = ("data", "fsdp"), (AxisType.Auto,) * 2
# Below this, gathering an array costs more than its copies do.
_MIN_SHARDED_ELEMENTS = 4096


def make_mesh(*, fsdp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over all `devices`. The `data` axis takes what `fsdp` leaves."""
    devices = jax.devices() if devices is None else devices
    count = len(devices)
    if devices[0].platform != "tpu":
        # Host by host, so that FSDP keeps to a node's fast links for as long as it can.
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(-1, fsdp)
    elif count_slices(devices) == 1:
        grid = mesh_utils.create_device_mesh((count // fsdp, fsdp), devices, allow_split_physical_axes=True)
    else:
        # Slices are stacked along `data`: FSDP stays inside a slice, and the ring leaves each slice once.
        slices = count_slices(devices)
        shapes = (count // slices // fsdp, fsdp), (slices, 1)
        grid = mesh_utils.create_hybrid_device_mesh(*shapes, devices, allow_split_physical_axes=True)
    return Mesh(grid, _AXES, axis_types=_AUTO)


def count_slices(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def abstract_mesh(*, data: int, fsdp: int, device: jax.sharding.AbstractDevice) -> Any:
    """A mesh of devices that are not here, to lower a program for."""
    return jax.sharding.AbstractMesh((data, fsdp), _AXES, _AUTO, abstract_device=device)


def platform_of(mesh: Any) -> str:
    device = mesh.abstract_device if isinstance(mesh, jax.sharding.AbstractMesh) else mesh.devices.flat[0]
    return device.platform if device else "cpu"


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def row_sharding(mesh: Mesh, *, axis: int = 0) -> NamedSharding:
    """Splits one array axis over every device."""
    return NamedSharding(mesh, P(*[None] * axis, mesh.axis_names))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def shard_rows(array: jax.Array, mesh: Mesh | None, *, axis: int = 0) -> jax.Array:
    """Keeps examples on their device, so that the compiler moves weights and never activations."""
    return _constrained(array, mesh, lambda axes: P(*[None] * axis, axes))


def gathered(weight: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Whole on every device, where it is used. Left to itself, the compiler may split the product instead."""
    return _constrained(weight, mesh, lambda _: P()) if mesh is not None and mesh.shape.get("fsdp", 1) > 1 else weight


def look_up(table: jax.Array, ids: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Rows of a table that is whole on every device. For its gradient, the compiler would gather all tokens."""
    ways = 1 if mesh is None else mesh.shape.get("fsdp", 1)
    if ways == 1 or not jax.sharding.get_abstract_mesh().manual_axes:
        return jnp.take(table, ids, axis=0)
    tables, own = jnp.broadcast_to(table, (ways, *table.shape)), ids.reshape(ways, -1, *ids.shape[1:])
    found = jax.vmap(lambda table, ids: jnp.take(table, ids, axis=0))(shard_rows(tables, mesh), shard_rows(own, mesh))
    return shard_rows(found, mesh).reshape(*ids.shape, -1)


def _constrained(array: jax.Array, mesh: Any, spec: Callable[[tuple[str, ...]], P]) -> jax.Array:
    if mesh is None:
        return array
    # Inside a `shard_map`, only the axes that it has left to the compiler.
    if (current := jax.sharding.get_abstract_mesh()).manual_axes:
        mesh = current
    axes = tuple(name for name in mesh.axis_names if name not in current.manual_axes)
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec(axes))) if axes else array


def state_shardings(tree: Any, mesh: Mesh) -> Any:
    """FSDP shardings for parameters or optimiser state: each matrix is split along its longest axis that divides."""
    ways = mesh.shape["fsdp"]

    def place(path: Any, leaf: Any) -> NamedSharding:
        # A scan slices the layer axis, so splitting it would put whole layers on one device.
        first_axis = 1 if "blocks" in jax.tree_util.keystr(path) else 0
        axes = [axis for axis in range(first_axis, leaf.ndim) if leaf.shape[axis] % ways == 0]
        if ways == 1 or leaf.size < _MIN_SHARDED_ELEMENTS or leaf.ndim - first_axis < 2 or not axes:
            return replicated(mesh)
        return NamedSharding(mesh, P(*[None] * max(axes, key=lambda axis: leaf.shape[axis]), "fsdp"))

    return jax.tree.map_with_path(place, tree)


def on_one_local_device(shapes: Any) -> Any:
    """`abstract_state` for arrays that one host reads alone."""
    return abstract_state(shapes, make_mesh(devices=jax.local_devices()[:1]))


def abstract_state(tree: Any, mesh: Mesh) -> Any:
    """The shapes of `tree`, each with its FSDP sharding."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        tree,
        state_shardings(tree, mesh),
    )
