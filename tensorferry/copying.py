"""Copy between arrays whose axes run in different orders, at close to memory speed.

NumPy's own transposing copy misses the cache on every element. Here each tile is first copied, row by row, into a
small padded buffer; the padding keeps rows whose stride is a power of two from competing for the same cache sets.
"""

import itertools
import math

import numpy as np

from tensorferry import boxes
from tensorferry.dtypes import NDArray

_TILE_ELEMENTS = 256 * 512  # stays in the L2 cache, and is worth a trip through the interpreter
_ROW_ELEMENTS = 512
_PADDING_BYTES = 64
_PLAIN_RUN_ELEMENTS = 16  # a shared innermost axis this long is copied well as it is


def copy_into(out: NDArray, source: NDArray) -> None:
    """`out[...] = source`, for arrays of one shape and dtype."""
    if out.itemsize <= 8:  # extended dtypes copy through slow loops; their bits do not
        out, source = out.view(f"u{out.itemsize}"), source.view(f"u{out.itemsize}")
    if out.size < 4096:
        out[...] = source
        return
    out, source = out.squeeze(), source.squeeze()
    out_axes, source_axes = _fastest_first(out), _fastest_first(source)
    if out_axes == source_axes or (out_axes[0] == source_axes[0] and out.shape[out_axes[0]] >= _PLAIN_RUN_ELEMENTS):
        out[...] = source
        return

    along, across = _divide_axes(out.shape, source_axes, out_axes)
    row = _leading_extents(out.shape, along, _ROW_ELEMENTS)
    column = _leading_extents(out.shape, across, _TILE_ELEMENTS // math.prod(row.values()))
    order = [*reversed(across), *reversed(along)]
    out, source = out.transpose(order), source.transpose(order)
    tile = tuple((column | row).get(axis, 1) for axis in order)
    width = math.prod(row.values())
    padded = np.empty((math.prod(column.values()), width + _PADDING_BYTES // out.itemsize), out.dtype)
    buffer = padded[:, :width].reshape(tile)
    cuts = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(out.shape, tile, strict=True)
    ]
    for where in itertools.product(*cuts):
        rows = source[where]
        part = buffer if rows.shape == tile else buffer[tuple(map(slice, rows.shape))]
        part[...] = rows
        out[where] = part


def contiguous(array: NDArray) -> NDArray:
    """`array` in C order: itself, or a copy."""
    if array.flags.c_contiguous:
        return array
    out = np.empty(array.shape, array.dtype)
    copy_into(out, array)
    return out


def _fastest_first(array: NDArray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: abs(array.strides[axis]))


def _divide_axes(shape: boxes.Shape, source_axes: list[int], out_axes: list[int]) -> tuple[list[int], list[int]]:
    """The axes along a buffer row, and the rest. Each side takes its fastest free axis while its run is the shorter."""
    along: list[int] = []
    across: list[int] = []
    while len(along) + len(across) < len(shape):
        along_size, across_size = (math.prod(shape[axis] for axis in side) for side in (along, across))
        side, preferred = (
            (along, source_axes) if along_size <= min(across_size, _ROW_ELEMENTS - 1) else (across, out_axes)
        )
        side.append(next(axis for axis in preferred if axis not in along and axis not in across))
    return along, across


def _leading_extents(shape: boxes.Shape, axes: list[int], elements: int) -> dict[int, int]:
    """How much of each of `axes`, taken in turn, makes up about `elements`."""
    extents = {}
    for axis in axes:
        if elements <= 1:
            break
        extents[axis] = min(shape[axis], elements)
        elements //= extents[axis]
    return extents
