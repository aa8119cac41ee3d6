"""Rows of different lengths, stored as their values end to end and the positions at which they split."""

from collections.abc import Sequence
from typing import Any

import jax
import msgspec
import numpy as np

from tensorferry import selection
from tensorferry.boxes import Shape
from tensorferry.checkpoint import Array, Composite, Key
from tensorferry.dtypes import NDArray
from tensorferry.errors import RequestError
from tensorferry.host_tensor import HostTensor
from tensorferry.schema.base import CompositeSchema, Parts, stored
from tensorferry.selection import Selected
from tensorferry.types import Ragged, TensorKind


class RaggedSchema(CompositeSchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, Ragged)

    def split(self, value: Any) -> tuple[Composite, Sequence[Any]]:
        values, splits = value
        if not all(hasattr(each, "shape") for each in value) or not values.shape or len(splits.shape) != 1:
            raise TypeError("its values must be an array with a first axis, and its row_splits a vector")
        is_at_hand = isinstance(splits, np.ndarray) or (isinstance(splits, jax.Array) and splits.is_fully_addressable)
        if splits.dtype.kind not in "iu" or (is_at_hand and not _rises_to(np.asarray(splits), values.shape[0])):
            raise TypeError(f"its row_splits must be integers that rise from 0 to {values.shape[0]}")
        return Composite(TensorKind.RAGGED, "Ragged"), value

    def keys(self, composite: Composite) -> Sequence[Key]:
        return Ragged._fields

    def fits(self, composite: Composite, shapes: Sequence[Shape]) -> bool:
        values, splits = shapes
        return bool(values) and len(splits) == 1 and splits[0] > 0

    def decode(self, leaf: Parts, data: Any) -> Any:
        return Ragged(*data)

    def select(self, leaf: Parts, selectors: Sequence[Any], name: str) -> Parts:
        """The first selector takes rows, the second takes from each row, and the rest apply to the values' axes."""
        values, splits = map(stored, leaf.arrays)
        within = selectors[1] if len(selectors) > 1 else None
        outer = [None if number == 1 else selector for number, selector in enumerate(selectors)]
        rows, _, *inner = selection.resolve(outer, (splits.shape[0] - 1, *values.shape), name)
        starts, lengths = selection.row_extents(splits, selection.positions(rows))
        distinct, which = np.unique(lengths, return_inverse=True)
        taken = [
            selection.positions(selection.pick(within, length, f"a row of {name!r}")) for length in distinct.tolist()
        ]
        sizes = np.array(list(map(len, taken)), np.int64)
        counts = sizes[which]
        offsets = np.concatenate([np.zeros(0, np.int64), *taken])
        places = np.repeat(starts, counts) + offsets[selection.runs((np.cumsum(sizes) - sizes)[which], counts)]
        if len(places) > np.iinfo(splits.dtype).max:
            raise RequestError(f"The selection of {name!r} has more values than {splits.dtype} row_splits can count.")
        new_splits = np.concatenate([[0], np.cumsum(counts)]).astype(splits.dtype)
        selected = msgspec.structs.replace(leaf.arrays[0], tensor=Selected(values, (places, *inner)))
        return Parts(leaf.composite, [selected, Array(HostTensor(new_splits), leaf.arrays[1].kind)])


def _rises_to(splits: NDArray, end: int) -> bool:
    return bool(splits.size and splits[0] == 0 and splits[-1] == end and (splits[1:] >= splits[:-1]).all())
