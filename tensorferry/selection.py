"""Take some positions from each dimension of a stored tensor, reading only the grains that hold them."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.dtypes import NDArray
from tensorferry.errors import RequestError, UsageError
from tensorferry.tensor import Change, Stored

Pick: TypeAlias = range | NDArray
"""Positions along one axis, all in bounds."""

_Move: TypeAlias = tuple[NDArray, tuple[Pick, ...], tuple[Pick, ...]]
"""An array to fill, the positions in the source, and where in the array they go."""


def per_dimension(given: Any) -> tuple[Any, ...]:
    """A lone slice or list of indices is for the first dimension."""
    if isinstance(given, tuple) or (isinstance(given, list) and any(map(_is_selector, given))):
        return tuple(given)
    return () if given is None else (given,)


def _is_selector(item: Any) -> bool:
    return isinstance(item, slice | list | tuple) or bool(np.ndim(item))


def resolve(selectors: Sequence[Any], shape: Shape, name: str) -> tuple[Pick, ...]:
    """Dimensions that have no selector are taken whole."""
    if len(selectors) > len(shape):
        raise RequestError(f"{name!r} has {len(shape)} dimensions, and its selection has {len(selectors)}.")
    padded = itertools.zip_longest(selectors, shape, fillvalue=None)
    return tuple(pick(selector, size or 0, f"dimension {n} of {name!r}") for n, (selector, size) in enumerate(padded))


def pick(selector: Any, size: int, where: str) -> Pick:
    try:
        if selector is None or isinstance(selector, slice):
            return range(size)[selector or slice(None)]
        indices = np.asarray(selector)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError
    except (TypeError, ValueError):
        raise UsageError(f"The selector for {where} must be a slice or a list of indices, not {selector!r}.") from None
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise RequestError(f"Index {outside[0]} is outside {where}, which has {size} positions.")
    return indices.astype(np.int64) % max(size, 1)


def positions(picked: Pick) -> NDArray:
    return np.arange(picked.start, picked.stop, picked.step) if isinstance(picked, range) else picked


def runs(starts: NDArray, counts: NDArray, step: int = 1) -> NDArray:
    """`counts[i]` positions from each `starts[i]`, end to end."""
    before = np.cumsum(counts) - counts
    joined: NDArray = np.repeat(starts - before * step, counts) + np.arange(counts.sum()) * step
    return joined


def read_whole(tensor: Stored) -> NDArray:
    return tensor.read(boxes.whole(tensor.shape))


def take_rows(tensor: Stored, rows: Pick) -> NDArray:
    return read_whole(Selected(tensor, (rows, *map(range, tensor.shape[1:]))))


def row_extents(splits: Stored, rows: NDArray) -> tuple[NDArray, NDArray]:
    """Where each of `rows` starts and how long it is, given the positions at which all rows split."""
    starts, stops = take_rows(splits, np.concatenate([rows, rows + 1])).astype(np.int64).reshape(2, -1)
    return starts, stops - starts


class Selected(Stored):
    """Each dimension is indexed by itself, as with `np.ix_`."""

    __slots__ = ("_picks", "_source")
    random_access = True

    def __init__(self, source: Stored, picks: tuple[Pick, ...]) -> None:
        super().__init__(source.dtype, tuple(map(len, picks)))
        self._source, self._picks = source, picks

    @property
    def chunk(self) -> Shape:
        return tuple(max(size, 1) for size in self.shape)

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        self.read_into(chunk, out)

    def readers(self, targets: dict[Box, NDArray], change: Change = None) -> Iterator[Callable[[], None]]:
        wanted = [(_within(self._picks, box), out) for box, out in targets.items() if out.size]
        if all(isinstance(each, range) and each.step == 1 for each in self._picks):
            return self._source.readers({tuple(map(_hull, picks)): out for picks, out in wanted}, change)
        by_grain: defaultdict[tuple[int, ...], list[_Move]] = defaultdict(list)
        for picks, out in wanted:
            for groups in itertools.product(*map(_by_cell, picks, self._source.grain)):
                cell, source, place = zip(*groups, strict=True)
                by_grain[cell].append((out, source, place))
        return (partial(self._move, moves, change) for moves in by_grain.values())

    def _move(self, moves: list[_Move], change: Change) -> None:
        hulls = np.array([list(map(_hull, source)) for _, source, _ in moves])
        box = tuple(zip(hulls[..., 0].min(0).tolist(), hulls[..., 1].max(0).tolist(), strict=True))
        for piece, stored in self._pieces(box):
            for out, source, place in moves:
                if boxes.volume(spans := tuple(map(_span, source, piece))):
                    values = stored[_index(_within(source, spans), [start for start, _ in piece])]
                    out[_index(_within(place, spans), [0] * len(box))] = change(values) if change else values

    def _pieces(self, box: Box) -> Iterator[tuple[Box, NDArray]]:
        """Values that cover `box`. A compressed chunk may be gigabytes, so it comes in slabs."""
        if self._source.slab == self._source.chunk:
            yield box, self._source.read(box)
            return
        for chunk in self._source.chunks(box):
            yield from self._source.stream(chunk)


def _within(picks: Sequence[Pick], box: Box) -> list[Pick]:
    return [each[start:stop] for each, (start, stop) in zip(picks, box, strict=True)]


def _span(picked: Pick, extent: tuple[int, int]) -> tuple[int, int]:
    """Which of the picks in one cell, which rise or fall, lie in `extent`."""
    if isinstance(picked, range) and picked.step < 0:
        first, stop = _span(picked[::-1], extent)
        return len(picked) - stop, len(picked) - first
    return bisect_left(picked, extent[0]), bisect_left(picked, extent[1])


def _hull(picked: Pick) -> tuple[int, int]:
    ends = np.array([picked[0], picked[-1]]) if isinstance(picked, range) else picked
    return int(ends.min()), int(ends.max()) + 1


def _by_cell(picked: Pick, size: int) -> Iterator[tuple[int, Pick, Pick]]:
    """For each cell of `size` positions: its number, the picks in it, and their places among all picks."""
    if isinstance(picked, range):
        done = 0
        while rest := picked[done:]:
            cell = rest[0] // size
            part = range(rest[0], (cell + 1) * size if rest.step > 0 else cell * size - 1, rest.step)[: len(rest)]
            yield cell, part, range(done, done := done + len(part))
    else:
        order = np.argsort(picked, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(picked[order] // size)) + 1):
            yield int(picked[places[0]]) // size, picked[places], places


def _index(picks: Sequence[Pick], origin: Sequence[int]) -> tuple[Any, ...]:
    """The NumPy index of `picks` in an array that starts at `origin`."""
    if sum(not isinstance(each, range) for each in picks) > 1:
        return np.ix_(*[positions(each) - base for each, base in zip(picks, origin, strict=True)])
    return tuple(
        slice(each.start - base, None if each.stop < base else each.stop - base, each.step)
        if isinstance(each, range)
        else each - base
        for each, base in zip(picks, origin, strict=True)
    )
