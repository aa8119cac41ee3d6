"""A checkpoint as the first argument of a program: abstract for tracing, and loaded only on demand."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import msgspec
from jax.sharding import Mesh

from tensorferry import boxes
from tensorferry.casting import change_dtype
from tensorferry.checkpoint import Array, Checkpoint, Leaf, TreePath, name_of, nest
from tensorferry.dtypes import DType
from tensorferry.layouts.keep import cast_leaves
from tensorferry.loaders.direct import Target
from tensorferry.schema import COMPOSITE_SCHEMAS, SCHEMAS, composites
from tensorferry.schema.base import Parts, stored
from tensorferry.schema.sparse import SparseSchema
from tensorferry.serving import placement
from tensorferry.serving.placement import Axes
from tensorferry.tensor import evaluate
from tensorferry.types import TensorKind


def arrays_of(checkpoint: Checkpoint) -> dict[TreePath, Array]:
    """The program's first argument, in order. Host scalars may decide shapes, so they become constants instead."""
    scalars = (TensorKind.SCALAR, TensorKind.NUMPY_SCALAR)
    return {path: leaf for path, leaf in checkpoint.arrays().items() if leaf.kind not in scalars}


def target(path: TreePath, leaf: Array, dtype: DType, sharding: jax.sharding.Sharding | None) -> Target:
    return Target(name_of(path), stored(leaf), dtype, sharding)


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
        """What `load` would return, around `arrays`. A SciPy matrix cannot be traced, so it is a constant."""
        given = {id(leaf): array for leaf, array in zip(self._arrays.values(), arrays, strict=True)}

        def data(leaf: Array, *, traced: bool = True) -> Any:
            is_given = traced and id(leaf) in given
            return given[id(leaf)] if is_given else evaluate(leaf.tensor, boxes.whole(leaf.tensor.shape))

        def value(leaf: Leaf | Parts) -> Any:
            if isinstance(leaf, Parts):
                schema = COMPOSITE_SCHEMAS[leaf.composite.kind]
                is_scipy = isinstance(schema, SparseSchema) and leaf.composite.form in schema.scipy_forms
                return schema.decode(leaf, [data(part, traced=not is_scipy) for part in leaf.arrays])
            return SCHEMAS[leaf.kind].decode(leaf, data(leaf)) if isinstance(leaf, Array) else leaf.value()

        return nest((path, value(leaf)) for path, leaf in composites.gather(self.checkpoint.leaves).items())

    def targets(self, mesh: Mesh | None = None) -> list[Target]:
        """How to load the arrays from the source: onto `mesh`, or as NumPy arrays."""
        source = self.source.arrays()
        return [
            target(path, source[path], array.dtype, None if mesh is None else placement.sharding(leaf.sharding, mesh))
            for (path, leaf), array in zip(self._arrays.items(), self.abstract, strict=True)
        ]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with placement.under(None), jax.sharding.use_abstract_mesh(placement.abstract(self.axes)):
            yield
