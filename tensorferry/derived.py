"""Lazy operations on tensors. Each knows which boxes of its inputs one box of its result comes from."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.casting import recast, working_dtype
from tensorferry.copying import contiguous, copy_into
from tensorferry.dtypes import FLOATING, DType, NDArray, as_bytes
from tensorferry.errors import TensorferryError
from tensorferry.tensor import Derived, Tensor

Groups: TypeAlias = tuple[tuple[int, ...], ...]
"""For each axis of a tensor, the numbers of the factors that it is the product of, slowest first."""


class Rearranged(Derived):
    """Any mix of reshape and transpose: the source's axes are split into factors, and those are regrouped."""

    __slots__ = ("_groups", "_sizes", "_source", "_source_groups")

    def __init__(self, source: Tensor, sizes: Shape, source_groups: Groups, groups: Groups) -> None:
        super().__init__(source.dtype, tuple([math.prod([sizes[f] for f in group]) for group in groups]))
        self._source, self._sizes, self._source_groups, self._groups = source, sizes, source_groups, groups

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        if boxes.shape_of(box) == self.shape:
            return [(self._source, boxes.whole(self._source.shape))]
        return [
            (self._source, self._span(self._cover(self._source_groups, self._factor_box(box)), self._source_groups))
        ]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        wanted = self._factor_box(box)
        have = self._cover(self._source_groups, wanted)
        source_order = [factor for group in self._source_groups for factor in group]
        values = arrays[0].reshape([have[f][1] - have[f][0] for f in source_order])
        values = values[boxes.index(tuple(wanted[f] for f in source_order), tuple(have[f] for f in source_order))]
        values = values.transpose([source_order.index(factor) for group in self._groups for factor in group])
        span = self._span(wanted, self._groups)
        try:
            merged = values.reshape(boxes.shape_of(span), copy=False)
        except ValueError:
            merged = contiguous(values).reshape(boxes.shape_of(span))
        return merged[boxes.index(box, span)]

    def _factor_box(self, box: Box) -> Box:
        """A range of each factor that together cover `box`."""
        ranges = [(0, 1)] * len(self._sizes)
        for (first, stop), group in zip(box, self._groups, strict=True):
            last = stop - 1
            for factor in reversed(group):
                (first, low), (last, high) = divmod(first, self._sizes[factor]), divmod(last, self._sizes[factor])
                ranges[factor] = (low, high + 1) if first == last else (0, self._sizes[factor])
        return tuple(ranges)

    def _cover(self, groups: Groups, ranges: Box) -> Box:
        """Widen `ranges` until each group is one unbroken run of its axis."""
        covered = list(ranges)
        for group in groups:
            broken = False
            for factor in group:
                if broken:
                    covered[factor] = (0, self._sizes[factor])
                broken = broken or covered[factor][1] - covered[factor][0] > 1
        return tuple(covered)

    def _span(self, ranges: Box, groups: Groups) -> Box:
        span = []
        for group in groups:
            part = tuple([ranges[factor] for factor in group])
            start = boxes.flat_start(part, tuple([self._sizes[factor] for factor in group]))
            span.append((start, start + boxes.volume(part)))
        return tuple(span)


class Stacked(Derived):
    """Tensors of one shape and dtype, along a new axis."""

    __slots__ = ("_axis", "_parts")

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        shape = parts[0].shape
        super().__init__(parts[0].dtype, (*shape[:axis], len(parts), *shape[axis:]))
        self._parts, self._axis = parts, axis

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        rest = box[: self._axis] + box[self._axis + 1 :]
        return [(part, rest) for part in self._parts[slice(*box[self._axis])]]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        out = np.empty(boxes.shape_of(box), self.dtype)
        by_part = np.moveaxis(out, self._axis, 0)
        for number, array in enumerate(arrays):
            copy_into(by_part[number, ...], array)
        return out


class Taken(Derived):
    """One position of an axis, which is dropped: the inverse of `Stacked`."""

    __slots__ = ("_axis", "_position", "_source")

    def __init__(self, source: Tensor, axis: int, position: int) -> None:
        super().__init__(source.dtype, source.shape[:axis] + source.shape[axis + 1 :])
        self._source, self._axis, self._position = source, axis, position

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        return [(self._source, (*box[: self._axis], (self._position, self._position + 1), *box[self._axis :]))]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        return arrays[0].squeeze(self._axis)


class Window(Derived):
    """`size` positions of an axis from `start`. Those past its end are zero, so this both crops and pads."""

    __slots__ = ("_region", "_source")

    def __init__(self, source: Tensor, axis: int, start: int, size: int) -> None:
        everything = boxes.whole(source.shape)
        self._source, self._region = source, (*everything[:axis], (start, start + size), *everything[axis + 1 :])
        super().__init__(source.dtype, boxes.shape_of(self._region))

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        moved = tuple((start + base, stop + base) for (start, stop), (base, _) in zip(box, self._region, strict=True))
        common = boxes.intersect(moved, boxes.whole(self._source.shape))
        return [] if common is None else [(self._source, common)]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        if arrays and arrays[0].shape == boxes.shape_of(box):
            return arrays[0]
        out = np.zeros(boxes.shape_of(box), self.dtype)
        for array in arrays:
            copy_into(out[boxes.index(boxes.whole(array.shape))], array)
        return out


def crop(tensor: Tensor, box: Box) -> Tensor:
    for axis, (start, stop) in enumerate(box):
        if stop - start != tensor.shape[axis]:
            tensor = Window(tensor, axis, start, stop - start)
    return tensor


class Recast(Derived):
    """`source * scale + offset`, computed in at least float32 and rounded once. `name` is for errors."""

    __slots__ = ("_name", "_offset", "_scale", "_source")

    def __init__(self, source: Tensor, dtype: DType, name: str, scale: float, offset: float) -> None:
        super().__init__(dtype, source.shape)
        self._source, self._name, self._scale, self._offset = source, name, scale, offset

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        return [(self._source, box)]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        return recast(arrays[0], self.dtype, self._name, self._scale, self._offset)


def cast(tensor: Tensor, dtype: DType | None, name: str, scale: float = 1.0, offset: float = 0.0) -> Tensor:
    """A floating tensor as `dtype`, or as its own if that is None. Any other tensor is left as it is."""
    dtype = tensor.dtype if dtype is None else dtype
    if tensor.dtype not in FLOATING or (dtype, scale, offset) == (tensor.dtype, 1, 0):
        return tensor
    if isinstance(tensor, Recast):  # fold the two, so that nothing is rounded in between
        return Recast(tensor._source, dtype, name, tensor._scale * scale, tensor._offset * scale + offset)
    return Recast(tensor, dtype, name, scale, offset)


class LowRankSum(Derived):
    """`weight + scale * up @ down`, in at least float32."""

    __slots__ = ("_down", "_scale", "_up", "_weight")

    def __init__(self, weight: Tensor, up: Tensor, down: Tensor, scale: float, name: str) -> None:
        super().__init__(working_dtype(weight.dtype), weight.shape)
        self._weight, self._up, self._down = (cast(each, self.dtype, name) for each in (weight, up, down))
        self._scale = scale

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        rank = (0, self._down.shape[0])
        return [(self._weight, box), (self._up, (box[0], rank)), (self._down, (rank, box[1]))]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        weight, up, down = arrays
        total: NDArray = (up * self.dtype.type(self._scale)) @ down
        total += contiguous(weight)
        return total


class Expected(Derived):
    """A tensor that raises `error` wherever its bits differ from `other`'s, or it is not zero if there is no other."""

    __slots__ = ("_error", "_tensors")

    def __init__(self, tensor: Tensor, other: Tensor | None, error: TensorferryError) -> None:
        if other is not None and (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
            raise error
        super().__init__(tensor.dtype, tensor.shape)
        self._tensors, self._error = [tensor] if other is None else [tensor, other], error

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        return [(tensor, box) for tensor in self._tensors]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        values, *other = map(contiguous, arrays)
        if (as_bytes(values) != as_bytes(other[0])).any() if other else values.any():
            raise self._error
        return values
