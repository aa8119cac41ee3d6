"""Lazy tensors: a dtype, a shape, and a way to get any box of the values."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Self, TypeAlias

import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.copying import contiguous, copy_into
from tensorferry.dtypes import DType, NDArray
from tensorferry.machine import allocate_small
from tensorferry.units import MiB

IO_BYTES = 4 * MiB
"""The usual size of one read or write: large enough to hide the interpreter, small enough to stay in cache."""

Change: TypeAlias = Callable[[NDArray], NDArray] | None
"""What to do to each value between reading it and placing it."""


class Tensor:
    """Either `Stored` or `Derived`."""

    __slots__ = ("dtype", "nbytes", "shape")

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize

    def bytes_in(self, box: Box) -> int:
        return boxes.volume(box) * self.dtype.itemsize


class Stored(Tensor, ABC):
    """Values that exist somewhere, as a regular grid of chunks. Reading any part of a chunk costs all of it."""

    __slots__ = ()

    random_access = False
    """Whether any box is read at the cost of its own size, so that nothing is gained by keeping a chunk."""
    piece_scale = 1
    """How many times `IO_BYTES` it is best read in."""

    @property
    @abstractmethod
    def chunk(self) -> Shape: ...

    @property
    def slab(self) -> Shape:
        """The pieces in which `stream` delivers a chunk."""
        return self.chunk

    @property
    def grain(self) -> Shape:
        """The smallest part of a chunk that can be read without the rest."""
        return self.chunk

    @property
    def stored_bytes(self) -> int:
        return self.nbytes

    @abstractmethod
    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        """Fill the C-contiguous `out` with one whole chunk, or one grain of it."""

    def stream(self, chunk: Box) -> Iterator[tuple[Box, NDArray]]:
        """One chunk, slab by slab. A slab's array is valid until the next is asked for."""
        out = np.empty(boxes.shape_of(chunk), self.dtype)
        self.read_chunk(chunk, out)
        yield chunk, out

    def chunks(self, region: Box | None = None) -> Iterator[Box]:
        everything = boxes.whole(self.shape)
        return boxes.cells(everything if region is None else region, self.chunk, everything)

    def read(self, box: Box) -> NDArray:
        """Any box. The result may be a view that must not be written to."""
        out = np.empty(boxes.shape_of(box), self.dtype)
        self.read_into(box, out)
        return out

    def read_into(self, box: Box, out: NDArray) -> None:
        for read in self.readers({box: out}):
            read()

    def readers(self, targets: dict[Box, NDArray], change: Change = None) -> Iterator[Callable[[], None]]:
        """Independent calls that together fill `targets`. They read only the grains that those touch, once each."""
        parts: defaultdict[Box, dict[Box, NDArray]] = defaultdict(dict)
        for box, out in targets.items():
            for chunk in self.chunks(box):
                parts[chunk][box] = out
        for chunk, served in parts.items():
            commons = [boxes.intersect(box, chunk) or () for box in served]
            pieces = [chunk]
            if sum(map(boxes.volume, commons)) < boxes.volume(chunk):
                grains = dict.fromkeys(cell for common in commons for cell in boxes.cells(common, self.grain, chunk))
                pieces = list(grains) if sum(map(boxes.volume, grains)) < boxes.volume(chunk) else pieces
            for piece in pieces:
                yield partial(self.deliver, piece, served, change)

    def deliver(self, chunk: Box, targets: dict[Box, NDArray], change: Change = None) -> None:
        """Read a chunk once, and copy its parts, through `change`, into each array of `targets` that it overlaps."""
        overlapping = {box: out for box, out in targets.items() if boxes.intersect(box, chunk) is not None}
        if len(overlapping) == 1 and change is None:
            [(box, out)] = overlapping.items()
            if boxes.intersect(box, chunk) == chunk and (view := out[boxes.index(chunk, box)]).flags.c_contiguous:
                self.read_chunk(chunk, view)
                return
        for slab, values in self.stream(chunk) if overlapping else ():
            changed = change(values) if change else values
            for box, out in overlapping.items():
                if (common := boxes.intersect(box, slab)) is not None:
                    copy_into(out[boxes.index(common, box)], changed[boxes.index(common, slab)])

    @classmethod
    def read_many(cls, tensors: Sequence[Self]) -> list[NDArray]:
        """The whole of each small tensor, in C order. Subclasses coalesce."""
        arrays = allocate_small([(tensor.shape, tensor.dtype, tensor.nbytes) for tensor in tensors])
        for tensor, out in zip(tensors, arrays, strict=True):
            tensor.read_into(boxes.whole(tensor.shape), out)
        return arrays


class Derived(Tensor, ABC):
    """Values computed from other tensors, one box at a time."""

    __slots__ = ()

    @abstractmethod
    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        """What `box` is computed from."""

    @abstractmethod
    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        """The values of `box`, given those of its inputs, which it must not change. The result may be a view."""


Need: TypeAlias = tuple[Stored, Box]
Fetch: TypeAlias = Callable[[Stored, Box], NDArray]


def read_directly(tensor: Stored, box: Box) -> NDArray:
    return tensor.read(box)


def evaluate(tensor: Tensor, box: Box, fetch: Fetch = read_directly) -> NDArray:
    """The values of `box` in C order, with stored values coming from `fetch`."""
    return contiguous(_values(tensor, box, fetch))


def _values(tensor: Tensor, box: Box, fetch: Fetch) -> NDArray:
    if isinstance(tensor, Derived):
        return tensor.compute(box, [_values(*part, fetch) for part in tensor.inputs(box)])
    assert isinstance(tensor, Stored)
    return fetch(tensor, box)


def trace(tensor: Tensor, box: Box) -> tuple[list[Need], int]:
    """The stored boxes that `evaluate` will fetch, and an upper bound on the bytes it allocates."""
    needs: list[Need] = []
    work_bytes = tensor.bytes_in(box)
    pending = [(tensor, box)]
    while pending:
        tensor, box = pending.pop()
        work_bytes += tensor.bytes_in(box)
        if isinstance(tensor, Derived):
            pending.extend(reversed(tensor.inputs(box)))
        else:
            assert isinstance(tensor, Stored)
            needs.append((tensor, box))
    return needs, work_bytes


def sources(tensor: Tensor) -> list[Stored]:
    """The stored tensors behind `tensor`, its main one first."""
    return [stored for stored, _ in trace(tensor, boxes.whole(tensor.shape))[0]]


def read_many(tensors: Sequence[Stored]) -> list[NDArray]:
    runs = (list(run) for _, run in groupby(tensors, type))
    return [array for run in runs for array in run[0].read_many(run)]
