"""What the sparse kinds share. Each can list its entries, and selecting and densifying work on those."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec
import numpy as np

from tensorferry import boxes, selection
from tensorferry.boxes import Box, Shape
from tensorferry.checkpoint import Array, Composite, Key
from tensorferry.dtypes import NDArray
from tensorferry.errors import RequestError
from tensorferry.host_tensor import HostTensor
from tensorferry.limits import shape_fault
from tensorferry.schema.base import CompositeSchema, Parts, stored
from tensorferry.selection import Pick, Selected
from tensorferry.tensor import Change, Stored
from tensorferry.types import TensorKind

_JAX, _SCIPY = "jax.experimental.sparse", "scipy.sparse"


class SparseSchema(CompositeSchema):
    kind: ClassVar[TensorKind]
    jax_forms: ClassVar[dict[str, tuple[int, tuple[str, ...]]]]
    """For each class: how many arrays it has, and its options."""
    scipy_forms: ClassVar[tuple[str, ...]]

    @abstractmethod
    def scipy_arrays(self, value: Any) -> Sequence[NDArray]: ...

    @abstractmethod
    def scipy_keys(self, ndim: int) -> Sequence[str]: ...

    @abstractmethod
    def scipy_argument(self, arrays: Sequence[NDArray]) -> tuple[Any, ...]: ...

    @abstractmethod
    def locate(self, leaf: Parts, rows: Pick) -> tuple[list[NDArray], NDArray]:
        """The coordinates of at least the entries in `rows`, and their positions among the values."""

    @abstractmethod
    def build(self, composite: Composite, coordinates: list[NDArray], values: NDArray) -> list[NDArray]:
        """The arrays of a tensor with these entries, which are in C order."""

    def accepts(self, value: object) -> bool:
        return self._form(value) is not None

    def _form(self, value: object) -> str | None:
        # A value cannot be of a class whose module was never imported.
        for module, forms in ((_JAX, self.jax_forms), (_SCIPY, self.scipy_forms)):
            for form in forms:
                if isinstance(value, getattr(sys.modules.get(module), form, ())):
                    return form
        return None

    def split(self, value: Any) -> tuple[Composite, Sequence[Any]]:
        form, shape = self._form(value) or "", tuple(map(int, value.shape))
        if form in self.scipy_forms:
            return Composite(self.kind, form, shape), self.scipy_arrays(value)
        arrays, options = value.tree_flatten()
        return Composite(self.kind, form, shape, tuple(f for f in self.jax_forms[form][1] if options[f])), arrays

    def keys(self, composite: Composite) -> Sequence[Key]:
        if composite.form in self.jax_forms:
            return range(self.jax_forms[composite.form][0])  # as Orbax names the children of these pytrees
        return self.scipy_keys(len(composite.shape)) if composite.form in self.scipy_forms else ()

    def decode(self, leaf: Parts, data: Any) -> Any:
        form, shape = leaf.composite.form, leaf.composite.shape
        if form in self.jax_forms:
            from jax.experimental import sparse

            options = {flag: flag in leaf.composite.flags for flag in self.jax_forms[form][1]}
            return getattr(sparse, form).tree_unflatten({"shape": shape, **options}, tuple(data))
        import scipy.sparse

        if data[0].dtype.type.__module__ != "numpy" or data[0].dtype == np.float16:
            raise ValueError(f"SciPy has no {data[0].dtype}.")
        return getattr(scipy.sparse, form)(self.scipy_argument(data), shape=shape)

    def select(self, leaf: Parts, selectors: Sequence[Any], name: str) -> Parts:
        if not _is_plain(leaf):
            raise RequestError(f"{name!r} has batch or dense dimensions, so a selection of it needs dense=True.")
        shape, coordinates, values = self._entries(leaf, selectors, name)
        order = np.lexsort(coordinates[::-1])
        flags = tuple(flag for flag in leaf.composite.flags if flag == "unique_indices")
        composite = Composite(self.kind, leaf.composite.form, shape, flags)
        arrays = self.build(composite, [axis[order] for axis in coordinates], values[order])
        parts = []
        for number, (old, array) in enumerate(zip(leaf.arrays, arrays, strict=True)):
            fits = number and array.max(initial=0) <= np.iinfo(old.tensor.dtype).max
            parts.append(
                Array(HostTensor(array.astype(old.tensor.dtype) if fits else array), old.kind, composite=composite)
            )
        return Parts(composite, parts)

    def as_dense(self, leaf: Parts, selectors: Sequence[Any], name: str) -> Array:
        """A JAX array for a JAX tensor and a NumPy array for a SciPy one. Entries at one position add up."""
        shape = leaf.composite.shape
        dense_shape = tuple(map(len, selection.resolve(selectors, shape, name))) if _is_plain(leaf) else shape
        if fault := shape_fault(dense_shape):
            raise RequestError(f"As a dense array, {name!r} {fault}.")
        if _is_plain(leaf):
            tensor: Stored = _Scattered(*self._entries(leaf, selectors, name))
        else:
            whole = self.decode(leaf, [selection.read_whole(stored(part)) for part in leaf.arrays]).todense()
            if whole.dtype != leaf.arrays[0].tensor.dtype:
                raise RequestError(f"Making {name!r} dense would narrow it. Turn on jax_enable_x64.")
            tensor = Selected(HostTensor(np.asarray(whole)), selection.resolve(selectors, whole.shape, name))
        return msgspec.structs.replace(leaf.arrays[0], tensor=tensor, sharding=None, composite=None)

    def _entries(self, leaf: Parts, selectors: Sequence[Any], name: str) -> tuple[Shape, list[NDArray], NDArray]:
        """The selection's shape, and the coordinates in it and the values of its entries."""
        if leaf.arrays[0].composite is None:
            raise RequestError(f"The checkpoint does not record the shape of {name!r}, so it can only be loaded whole.")
        shape = leaf.composite.shape
        picks = selection.resolve(selectors, shape, name)
        coordinates, places = self.locate(leaf, picks[0])
        coordinates = [axis.astype(np.int64) for axis in coordinates]
        for number, (picked, size) in enumerate(zip(picks, shape, strict=True)):
            axis = coordinates[number]
            kept, moved = _find(np.where(axis < 0, axis + size, axis), picked)
            coordinates, places = [each[kept] for each in coordinates], places[kept]
            coordinates[number] = moved
        return tuple(map(len, picks)), coordinates, selection.take_rows(stored(leaf.arrays[0]), places)


def fits_batched(shape: Shape, sparse_axes: int, values: Shape, entries: Shape) -> bool:
    """`shape` has batch, sparse and dense axes. `entries` is the batch axes, which may be 1, and the entries' count."""
    batch = len(entries) - 1
    return (
        0 <= batch <= len(shape) - sparse_axes
        and values[batch:] == (entries[-1], *shape[batch + sparse_axes :])
        and all(each[axis] in (1, shape[axis]) for each in (values, entries) for axis in range(batch))
    )


def _is_plain(leaf: Parts) -> bool:
    """Whether every dimension is a sparse one."""
    return len(leaf.arrays[0].tensor.shape) == 1 and bool(leaf.composite.shape)


def _find(axis: NDArray, picked: Pick) -> tuple[NDArray, NDArray]:
    """Which of the coordinates `axis` were picked, once for each time, and their places among the picks.

    JAX pads with entries that are out of bounds, and no pick is.
    """
    if isinstance(picked, range):
        moved, remainder = np.divmod(axis - picked.start, picked.step)
        kept = np.flatnonzero((remainder == 0) & (moved >= 0) & (moved < len(picked)))
        return kept, moved[kept]
    order = np.argsort(picked, kind="stable")
    first, stop = (np.searchsorted(picked[order], axis, side) for side in ("left", "right"))
    return np.repeat(np.arange(len(axis)), stop - first), order[selection.runs(first, stop - first)]


class _Scattered(Stored):
    """Zero but for some entries. Only the boxes that are asked for are ever made."""

    __slots__ = ("_coordinates", "_values")
    random_access = True

    def __init__(self, shape: Shape, coordinates: list[NDArray], values: NDArray) -> None:
        super().__init__(values.dtype, shape)
        self._coordinates, self._values = coordinates, values

    @property
    def chunk(self) -> Shape:
        return tuple(max(size, 1) for size in self.shape)

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        self._fill(chunk, out, None)

    def readers(self, targets: dict[Box, NDArray], change: Change = None) -> Iterator[Callable[[], None]]:
        return (partial(self._fill, box, out, change) for box, out in targets.items())

    def _fill(self, box: Box, out: NDArray, change: Change) -> None:
        pairs = list(zip(self._coordinates, box, strict=True))
        inside = np.logical_and.reduce([(axis >= start) & (axis < stop) for axis, (start, stop) in pairs])
        flat = np.ravel_multi_index([axis[inside] - start for axis, (start, _) in pairs], boxes.shape_of(box))
        places, which = np.unique(flat, return_inverse=True)
        sums = np.zeros(len(places), self.dtype)
        np.add.at(sums, which, self._values[inside])
        out[...] = 0
        out.reshape(-1, copy=False)[places] = change(sums) if change else sums
