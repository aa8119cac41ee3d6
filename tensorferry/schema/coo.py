"""Sparse tensors that list the coordinates of each value."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tensorferry.boxes import Shape
from tensorferry.checkpoint import Composite
from tensorferry.dtypes import NDArray
from tensorferry.schema.base import Parts, stored
from tensorferry.schema.sparse import SparseSchema, fits_batched
from tensorferry.selection import Pick, read_whole
from tensorferry.types import TensorKind


class CooSchema(SparseSchema):
    kind = TensorKind.SPARSE_COO
    jax_forms: ClassVar = {
        "BCOO": (2, ("indices_sorted", "unique_indices")),
        "COO": (3, ("rows_sorted", "cols_sorted")),
    }
    scipy_forms = ("coo_array", "coo_matrix")

    def scipy_arrays(self, value: Any) -> Sequence[NDArray]:
        return (value.data, *value.coords)

    def scipy_keys(self, ndim: int) -> Sequence[str]:
        return ("data", "row", "col") if ndim == 2 else ("data", *(f"axis{axis}" for axis in range(ndim)))

    def scipy_argument(self, arrays: Sequence[NDArray]) -> tuple[Any, ...]:
        return arrays[0], tuple(arrays[1:])

    def fits(self, composite: Composite, shapes: Sequence[Shape]) -> bool:
        values, *indices = shapes
        if composite.form != "BCOO":
            return len(values) == 1 and indices == [values] * len(composite.shape)
        [index] = indices
        return len(index) >= 2 and fits_batched(composite.shape, index[-1], values, index[:-1])

    def locate(self, leaf: Parts, rows: Pick) -> tuple[list[NDArray], NDArray]:
        indices = [read_whole(stored(part)) for part in leaf.arrays[1:]]
        return list(indices[0].T) if leaf.composite.form == "BCOO" else indices, np.arange(len(indices[0]))

    def build(self, composite: Composite, coordinates: list[NDArray], values: NDArray) -> list[NDArray]:
        return [values, np.stack(coordinates, axis=1)] if composite.form == "BCOO" else [values, *coordinates]
