"""Trace a function of a checkpoint into a StableHLO program that takes the weights as arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tensorferry import boxes
from tensorferry.casting import change_dtype
from tensorferry.checkpoint import Array, Checkpoint, TreePath, name_of, nest
from tensorferry.errors import RequestError
from tensorferry.schema import SCHEMAS, pytree
from tensorferry.tensor import evaluate
from tensorferry.types import TensorKind

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def weights_of(checkpoint: Checkpoint) -> dict[TreePath, Array]:
    """The program's first argument, in order. Host scalars may decide shapes, so they become constants instead."""
    scalars = (TensorKind.SCALAR, TensorKind.NUMPY_SCALAR)
    return {path: leaf for path, leaf in checkpoint.arrays().items() if leaf.kind not in scalars}


def trace(
    function: Callable[..., Any], checkpoint: Checkpoint, inputs: Sequence[Any], platforms: Sequence[str]
) -> jax.export.Exported:
    """Only shapes and dtypes of the weights are used."""
    platforms = [name.strip().lower() for name in platforms]
    if unknown := [name for name in platforms if name not in _PLATFORMS]:
        raise RequestError(f"A platform must be one of {', '.join(_PLATFORMS)}, not {unknown[0]!r}.")
    weights = weights_of(checkpoint)

    def program(arrays: tuple[Any, ...], *arguments: Any) -> Any:
        given = dict(zip(weights, arrays, strict=True))

        def value(path: TreePath, leaf: Array) -> Any:
            array = given[path] if path in given else evaluate(leaf.tensor, boxes.whole(leaf.tensor.shape))
            return SCHEMAS[leaf.kind].decode(leaf, array)

        leaves = checkpoint.leaves.items()
        tree = nest((path, value(path, leaf) if isinstance(leaf, Array) else leaf.value()) for path, leaf in leaves)
        return _plain_containers(function(tree, *arguments))

    tensors = [leaf.tensor for leaf in weights.values()]
    abstract = tuple(jax.ShapeDtypeStruct(t.shape, jax.dtypes.canonicalize_dtype(t.dtype)) for t in tensors)
    for path, tensor, narrowed in zip(weights, tensors, abstract, strict=True):
        if tensor.dtype != narrowed.dtype:  # fail now if loading the bundle would
            change_dtype(evaluate(tensor, boxes.whole(tensor.shape)), narrowed.dtype, name_of(path))
    with jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ())):  # whatever mesh the caller is training under
        exported = jax.export.export(jax.jit(program), platforms=platforms or None)(abstract, *inputs)
    if exported.nr_devices != 1:
        raise RequestError(f"The function shards over {exported.nr_devices} devices, and a bundle runs on one.")
    return exported


def _plain_containers(outputs: Any) -> Any:
    """A named tuple or a dataclass becomes a dict, since its class will not be there when the program runs."""
    pairs: list[tuple[TreePath, Any]] = []

    def collect(path: TreePath, leaf: Any) -> Any:
        pairs.append((path, leaf))
        return leaf

    pytree.map_leaves(collect, outputs)
    return nest(pairs)
