"""Trace a function of a checkpoint into a StableHLO program that takes the weights as arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tensorferry import boxes
from tensorferry.checkpoint import Array, Checkpoint, TreePath, nest
from tensorferry.errors import RequestError
from tensorferry.schema import SCHEMAS, pytree
from tensorferry.tensor import evaluate
from tensorferry.types import TensorKind

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def weights_of(checkpoint: Checkpoint) -> dict[TreePath, Array]:
    """The program's first argument, in order. Python scalars may decide shapes, so they become constants instead."""
    return {path: leaf for path, leaf in checkpoint.arrays().items() if leaf.kind is not TensorKind.SCALAR}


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
    return jax.export.export(jax.jit(program), platforms=platforms or None)(abstract, *inputs)


def _plain_containers(outputs: Any) -> Any:
    """A named tuple or a dataclass becomes a dict, since its class will not be there when the program runs."""
    pairs: list[tuple[TreePath, Any]] = []

    def collect(path: TreePath, leaf: Any) -> Any:
        pairs.append((path, leaf))
        return leaf

    pytree.map_leaves(collect, outputs)
    return nest(pairs)
