"""Sparse matrices that keep their values row by row, so that some rows can be read without the rest."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tensorferry import selection
from tensorferry.boxes import Shape
from tensorferry.checkpoint import Composite
from tensorferry.dtypes import NDArray
from tensorferry.schema.base import Parts, stored
from tensorferry.schema.sparse import SparseSchema, fits_batched
from tensorferry.selection import Pick, row_extents, take_rows
from tensorferry.types import TensorKind


class CsrSchema(SparseSchema):
    kind = TensorKind.SPARSE_CSR
    jax_forms: ClassVar = {"BCSR": (3, ("indices_sorted", "unique_indices")), "CSR": (3, ())}
    scipy_forms = ("csr_array", "csr_matrix")

    def scipy_arrays(self, value: Any) -> Sequence[NDArray]:
        return value.data, value.indices, value.indptr

    def scipy_keys(self, ndim: int) -> Sequence[str]:
        return "data", "indices", "indptr"

    def scipy_argument(self, arrays: Sequence[NDArray]) -> tuple[Any, ...]:
        return tuple(arrays)

    def fits(self, composite: Composite, shapes: Sequence[Shape]) -> bool:
        (values, indices, pointers), shape = shapes, composite.shape
        if composite.form in self.scipy_forms and len(shape) == 1:
            shape = (1, *shape)
        return (
            (composite.form == "BCSR" or len(values) == 1)
            and fits_batched(shape, 2, values, indices)
            and fits_batched((*shape[: len(indices) - 1], 1), 1, pointers, pointers)
            and pointers[-1] == shape[len(indices) - 1] + 1
        )

    def locate(self, leaf: Parts, rows: Pick) -> tuple[list[NDArray], NDArray]:
        _, indices, pointers = map(stored, leaf.arrays)
        ndim = len(leaf.composite.shape)  # SciPy keeps a vector as one row
        distinct = np.unique(selection.positions(rows)) if ndim == 2 else np.array([0])
        starts, counts = row_extents(pointers, distinct)
        places = selection.runs(starts, counts)
        return [np.repeat(distinct, counts), take_rows(indices, places)][-ndim:], places

    def build(self, composite: Composite, coordinates: list[NDArray], values: NDArray) -> list[NDArray]:
        if len(coordinates) == 1:
            return [values, coordinates[0], np.array([0, len(values)])]
        return [values, coordinates[1], np.searchsorted(coordinates[0], np.arange(composite.shape[0] + 1))]
