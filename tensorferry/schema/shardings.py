"""Between JAX's shardings and stored ones."""

import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tensorferry.boxes import Shape
from tensorferry.checkpoint import Sharding


def describe(sharding: jax.sharding.Sharding) -> Sharding | None:
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names:
        mesh = sharding.mesh
        return Sharding(
            mesh_shape=tuple(mesh.axis_sizes),
            axis_names=tuple(map(_axis_name, mesh.axis_names)),
            axis_types=tuple(kind.name for kind in mesh.axis_types),
            device_ids=tuple(device.id for device in mesh.devices.flat),
            spec=jax.tree.map(_axis_name, tuple(sharding.spec)),
        )
    devices = sharding.device_set
    return Sharding(device=str(next(iter(devices)))) if len(devices) == 1 else None


def _axis_name(name: object) -> str:
    """JAX allows numbers and enums too."""
    return str.__str__(name) if isinstance(name, str) else str(name)


def default() -> jax.sharding.Sharding:
    """Where JAX puts an array that is given no place."""
    return jax.device_put(np.zeros((), np.uint8)).sharding


def restore(saved: Sharding | None) -> jax.sharding.Sharding | None:
    """The saved sharding on this process's devices, or None if they do not allow it."""
    if saved is None or not set(saved.axis_types) <= AxisType.__members__.keys():
        return None
    if saved.device is not None:
        device = next((device for device in jax.local_devices() if Sharding(str(device)) == saved), None)
        return device and jax.device_put(np.zeros((), np.uint8), device).sharding
    by_id = {device.id: device for device in jax.devices()}
    count = math.prod(saved.mesh_shape)
    if len(saved.device_ids) == count and by_id.keys() >= set(saved.device_ids):
        devices = [by_id[device_id] for device_id in saved.device_ids]
    else:
        devices = list(by_id.values())[:count]
    # A process with no device in the mesh would get an array that it cannot read.
    if len(devices) < count or len({device.process_index for device in devices}) < jax.process_count():
        return None
    kinds = tuple(AxisType[name] for name in saved.axis_types) or (AxisType.Auto,) * len(saved.axis_names)
    mesh = Mesh(np.array(devices).reshape(saved.mesh_shape), saved.axis_names, axis_types=kinds)
    return NamedSharding(mesh, PartitionSpec(*saved.spec))


def if_it_fits(sharding: jax.sharding.Sharding | None, shape: Shape) -> jax.sharding.Sharding | None:
    """A selection of a tensor may not divide as the whole did."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        return None
    try:
        if sharding is not None:
            sharding.shard_shape(shape)
    except (ValueError, IndexError):
        return None
    return sharding


def concrete(sharding: jax.sharding.Sharding | None) -> jax.sharding.Sharding | None:
    """`eval_shape` gives shardings over an abstract mesh. They mean the current mesh, or nothing if there is none."""
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    mesh = jax.sharding.get_mesh()
    return NamedSharding(mesh, sharding.spec) if mesh.axis_names and mesh.shape == sharding.mesh.shape else None
