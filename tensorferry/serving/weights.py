"""A checkpoint as the first argument of a program: abstract for tracing, and loaded only on demand."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import msgspec
from jax.sharding import Mesh

from tensorferry import boxes
from tensorferry.casting import change_dtype
from tensorferry.checkpoint import Array, Checkpoint, TreePath, name_of, nest
from tensorferry.dtypes import DType
from tensorferry.layouts.keep import cast_leaves
from tensorferry.loaders.direct import Target
from tensorferry.schema import SCHEMAS
from tensorferry.serving import placement
from tensorferry.serving.placement import Axes
from tensorferry.tensor import Stored, evaluate
from tensorferry.types import TensorKind


def arrays_of(checkpoint: Checkpoint) -> dict[TreePath, Array]:
    """The program's first argument, in order. Host scalars may decide shapes, so they become constants instead."""
    scalars = (TensorKind.SCALAR, TensorKind.NUMPY_SCALAR)
    return {path: leaf for path, leaf in checkpoint.arrays().items() if leaf.kind not in scalars}


def target(path: TreePath, leaf: Array, dtype: DType, sharding: jax.sharding.Sharding | None) -> Target:
    assert isinstance(leaf.tensor, Stored)
    return Target(name_of(path), leaf.tensor, dtype, sharding)


class Weights:
    """`source`, cast to `dtype` and placed on a mesh of `axes`, wherever it was trained."""

    def __init__(self, source: Checkpoint, dtype: DType | None, axes: Axes, rules: Mapping[str, Any]) -> None:
        self.source, self.dtype, self.axes = source, dtype, axes
        chosen = placement.choose(Checkpoint(dict(arrays_of(source)), uri=source.uri), axes, rules)
        leaves = {
            path: msgspec.structs.replace(leaf, sharding=chosen.get(path)) if isinstance(leaf, Array) else leaf
            for path, leaf in cast_leaves(source, dtype).leaves.items()
        }
        self.checkpoint = Checkpoint(leaves, metadata=source.metadata)
        self._arrays = arrays_of(self.checkpoint)
        mesh = placement.abstract(axes)
        self.abstract = tuple(
            jax.ShapeDtypeStruct(
                leaf.tensor.shape,
                jax.dtypes.canonicalize_dtype(leaf.tensor.dtype),
                sharding=placement.sharding(leaf.sharding, mesh) if axes else None,
            )
            for leaf in self._arrays.values()
        )
        for leaf, each in zip(self._arrays.values(), self.targets(), strict=True):
            if leaf.tensor.dtype != each.dtype:  # JAX will narrow it: fail now if loading would
                for chunk in each.tensor.chunks():
                    for _, values in each.tensor.stream(chunk):
                        change_dtype(values, each.dtype, each.name)

    def tree(self, arrays: Sequence[Any]) -> Any:
        """What `load` would return, around `arrays`."""
        given = dict(zip(self._arrays, arrays, strict=True))

        def value(path: TreePath, leaf: Array) -> Any:
            array = given[path] if path in given else evaluate(leaf.tensor, boxes.whole(leaf.tensor.shape))
            return SCHEMAS[leaf.kind].decode(leaf, array)

        leaves = self.checkpoint.leaves.items()
        return nest((path, value(path, leaf) if isinstance(leaf, Array) else leaf.value()) for path, leaf in leaves)

    def targets(self, mesh: Mesh | None = None) -> list[Target]:
        """How to load the arrays from the source: onto `mesh`, or as NumPy arrays."""
        stored = self.source.arrays()
        return [
            target(path, stored[path], array.dtype, None if mesh is None else placement.sharding(leaf.sharding, mesh))
            for (path, leaf), array in zip(self._arrays.items(), self.abstract, strict=True)
        ]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with placement.under(None), jax.sharding.use_abstract_mesh(placement.abstract(self.axes)):
            yield
