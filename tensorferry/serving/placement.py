"""The mesh that a program is exported for, and how its weights are split over it."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from tensorferry.checkpoint import Checkpoint, Sharding, TreePath, name_of
from tensorferry.errors import RequestError, UsageError
from tensorferry.limits import MAX_DEVICES, MAX_DIMENSIONS

Axes: TypeAlias = dict[str, int]
"""The size of each axis of a mesh. Empty for one device."""

Spec: TypeAlias = tuple[str | tuple[str, ...] | None, ...]


def parse_mesh(mesh: str | Axes, checkpoint: Checkpoint) -> Axes:
    """`mesh` is a dict, text such as `data=2,model=4`, or `saved`."""
    if isinstance(mesh, str) and mesh.strip().lower() == "saved":
        saved = (leaf.sharding for leaf in checkpoint.arrays().values() if leaf.sharding and leaf.sharding.axis_names)
        meshes = {tuple(zip(each.axis_names, each.mesh_shape, strict=True)) for each in saved}
        if len(meshes) != 1:
            raise RequestError(f"{checkpoint.uri} records {len(meshes)} meshes, not one. Give one, as data=2,model=4.")
        return dict(meshes.pop())
    axes = mesh
    if isinstance(axes, str):
        pairs = [re.fullmatch(r"\s*(\w+)\s*[=:]\s*(\d{1,18})\s*", part) for part in axes.split(",") if part.strip()]
        axes = {pair[1]: int(pair[2]) for pair in pairs if pair}
        if len(axes) != len(pairs):
            raise UsageError(f"mesh must be 'saved', or name each axis once as in data=2,model=4, not {mesh!r}.")
    if any(size < 1 for size in axes.values()):
        raise UsageError(f"Each axis of the mesh must have a size of 1 or more, not {mesh!r}.")
    if device_count(axes) > MAX_DEVICES or len(axes) > MAX_DIMENSIONS:
        raise UsageError(f"A mesh may have {MAX_DEVICES:,} devices on {MAX_DIMENSIONS} axes, and {mesh!r} has more.")
    return axes


def choose(checkpoint: Checkpoint, axes: Axes, rules: Mapping[str, Any]) -> dict[TreePath, Sharding]:
    """Each array's sharding: by the first rule that selects it, else as it was saved, on the axes that the mesh has."""
    if not axes:
        if rules:
            raise UsageError("shardings name the axes of a mesh, so they need `mesh`.")
        return {}
    ruled = {path: _spec(rules[glob]) for glob in reversed(list(rules)) for path in checkpoint.select([glob]).leaves}
    mesh, chosen = abstract(axes), {}
    for path, leaf in checkpoint.arrays().items():
        saved = _spec(leaf.sharding.spec if leaf.sharding else ())
        spec = ruled.get(path, tuple(tuple(name for name in entry or () if name in axes) or None for entry in saved))
        try:
            if len(spec) > len(leaf.tensor.shape):
                raise ValueError("it has too few dimensions")
            NamedSharding(mesh, PartitionSpec(*spec)).shard_shape(leaf.tensor.shape)
        except Exception as error:  # JAX raises several types for a sharding that does not fit
            raise RequestError(
                f"{name_of(path)!r}, of shape {leaf.tensor.shape}, cannot be split as {spec} over {axes}: {error}"
            ) from None
        chosen[path] = Sharding(
            mesh_shape=tuple(axes.values()),
            axis_names=tuple(axes),
            axis_types=(AxisType.Auto.name,) * len(axes),
            device_ids=tuple(range(mesh.size)),
            spec=tuple(PartitionSpec(*spec)),
        )
    return chosen


def _spec(entries: str | Sequence[Any]) -> Spec:
    """In text, commas part the dimensions and `+` joins axes: `none,data+model`."""
    entries = [part.strip() for part in entries.split(",") if entries] if isinstance(entries, str) else entries
    parts = (entry.split("+") if isinstance(entry, str) else entry or () for entry in entries)
    return tuple(tuple(n.strip() for n in names if n.strip().lower() not in ("", "none")) or None for names in parts)


def device_count(axes: Axes) -> int:
    return math.prod(axes.values())


def abstract(axes: Axes) -> AbstractMesh:
    return AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))


def concrete(axes: Axes, devices: Sequence[Any]) -> Mesh:
    grid = np.array(devices[: device_count(axes)]).reshape(tuple(axes.values()))
    return Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def sharding(saved: Sharding | None, mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(saved.spec if saved else ())))


def under(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """Work under `mesh` or under none, whatever mesh the caller is training under."""
    return jax.set_mesh(Mesh(np.empty((), object), ()) if mesh is None else mesh)
