"""Arithmetic on boxes: a half-open range on each axis of a tensor."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

import msgspec

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]

# As fields of a stored document, these are checked while it is parsed.
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
StoredShape: TypeAlias = tuple[Count, ...]


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return math.prod([stop - start for start, stop in box])


def from_slices(slices: tuple[slice, ...], shape: Shape) -> Box:
    return tuple([part.indices(size)[:2] for part, size in zip(slices, shape, strict=True)])


def intersect(a: Box, b: Box) -> Box | None:
    common = tuple([(max(a0, b0), min(a1, b1)) for (a0, a1), (b0, b1) in zip(a, b, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def index(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """The NumPy index of `box` in an array that holds `within`. It gives a view even with no axes."""
    if within is None:
        return (*[slice(start, stop) for start, stop in box], ...)
    return (*[slice(start - base, stop - base) for (start, stop), (base, _) in zip(box, within, strict=True)], ...)


def cells(region: Box, cell: Shape, grid: Box) -> Iterator[Box]:
    """In C order, the cells that `region` touches when `grid` is cut into pieces of shape `cell`."""
    for start, stop in region:  # first, since another axis of an empty tensor may be of any length
        if start >= stop:
            return iter(())
    ranges = []
    for (start, stop), size, (base, end) in zip(region, cell, grid, strict=True):
        ranges.append([(low, min(low + size, end)) for low in range(start - (start - base) % size, stop, size)])
    return itertools.product(*ranges)


def tiles(region: Box, cell: Shape) -> Iterator[Box]:
    """All of `region`, cut into pieces of shape `cell`."""
    return cells(region, cell, region)


def cell_number(box: Box, cell: Shape, shape: Shape) -> int:
    """The C-order position of the cell in which `box` starts."""
    number = 0
    for (start, _), step, size in zip(box, cell, shape, strict=True):
        number = number * -(-size // step) + start // step
    return number


def cell_count(shape: Shape, cell: Shape) -> int:
    return math.prod([-(-size // step) for size, step in zip(shape, cell, strict=True)])


def contiguous_cell(shape: Shape, elements: int, multiple_of: Shape | None = None) -> Shape:
    """The largest `(1, ..., 1, k, rest)` cell of at most `elements`. Such cells are unbroken runs in C order.

    With `multiple_of`, another such cell, the result holds a whole number of those, and at least one.
    """
    cell = []
    room = max(elements, math.prod(multiple_of or ()), 1)
    for size, unit in zip(reversed(shape), reversed(multiple_of or (1,) * len(shape)), strict=True):
        cell.append(max(size, 1) if size <= room else max(room - room % unit, unit))
        room = room // cell[-1] if size <= room else 1
    return tuple(reversed(cell))


def even_cell(shape: Shape, elements: int, at_least: int) -> Shape:
    """A contiguous cell that divides the shape. It exceeds `elements` only to avoid being under `at_least`."""
    cell = contiguous_cell(shape, elements)
    axis = next((axis for axis in reversed(range(len(shape))) if cell[axis] < shape[axis]), None)
    if axis is None:
        return cell
    size, row = shape[axis], math.prod(cell[axis + 1 :])
    divisors = sorted(d for low in range(1, math.isqrt(size) + 1) if size % low == 0 for d in (low, size // low))
    large_enough = [d for d in divisors if d * row >= at_least] or [size]
    rows = max((d for d in large_enough if d <= cell[axis]), default=large_enough[0])
    return (*cell[:axis], rows, *cell[axis + 1 :])


def flat_start(box: Box, shape: Shape) -> int:
    """The C-order position of the first element of `box`."""
    position = 0
    for (start, _), size in zip(box, shape, strict=True):
        position = position * size + start
    return position


def is_contiguous(box: Box, within: Box) -> bool:
    """Whether `box` is one unbroken run of an array that holds `within` in C order."""
    first_wide = next((axis for axis, (start, stop) in enumerate(box) if stop - start > 1), len(box))
    return box[first_wide + 1 :] == within[first_wide + 1 :]
