"""The leaves of a msgpack file that Flax or an early Orbax wrote, with arrays that are read when asked for."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.checkpoint import Array, Constant, Key, Leaves, NumberKey, TreePath, by_name, name_of
from tensorferry.dtypes import BY_NAME, DType, NDArray, as_bytes
from tensorferry.errors import CorruptCheckpointError, MappingError
from tensorferry.host_tensor import HostTensor
from tensorferry.limits import shape_fault
from tensorferry.readers.kvstore import Extent
from tensorferry.readers.msgpack_parser import Packed, parse
from tensorferry.storage.paths import File
from tensorferry.tensor import IO_BYTES, Stored
from tensorferry.types import TensorKind

_CHUNKED = "__msgpack_chunked_array__"  # marks an array over 1 GiB, which is stored flat and in parts


def read(file: File) -> Leaves:
    leaves: Leaves = {}
    try:
        _flatten(parse(file), (), leaves)
        by_name(leaves)
    except (ValueError, LookupError, TypeError, MappingError) as error:
        raise CorruptCheckpointError(f"{file.path} cannot be read as a msgpack checkpoint: {error}") from None
    return leaves


def _flatten(node: Any, path: TreePath, leaves: Leaves) -> None:
    if isinstance(node, Packed):
        leaves[path] = _array(path, node.shape, [node])
    elif isinstance(node, Extent):
        leaves[path] = Array(_RangesTensor(BY_NAME["uint8"], (node.length,), [node]), TensorKind.NUMPY)
    elif isinstance(node, dict) and _CHUNKED in node:
        shape, chunks = ([node[field][str(n)] for n in range(len(node[field]))] for field in ("shape", "chunks"))
        leaves[path] = _array(path, tuple(shape), chunks)
    elif isinstance(node, dict) and node.get("driver") == "zarr" and "kvstore" in node:
        raise ValueError(f"{name_of(path)!r} refers to its data as T5X does, and that layout is not supported")
    elif isinstance(node, dict | list | tuple):
        if not node:
            leaves[path] = Constant(type(node).__name__)  # type: ignore[arg-type]
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            _flatten(child, (*path, _key(node, key)), leaves)
    elif node is None or isinstance(node, str):
        leaves[path] = Constant("none") if node is None else Constant("string", node)
    else:
        leaves[path] = Array(HostTensor(np.asarray(node)), TensorKind.SCALAR)


def _key(parent: Any, key: Any) -> Key:
    if isinstance(key, str) or isinstance(parent, list):
        return key
    if type(key) is not int:
        raise ValueError(f"a key is of the type {type(key).__name__}, and not text or an integer")
    return NumberKey("tuple" if isinstance(parent, tuple) else "dict", key)


def _array(path: TreePath, shape: Shape, parts: list[Any]) -> Array:
    damaged = ValueError(f"the data of {name_of(path)!r} does not fit its shape {shape}")
    if not all(isinstance(part, Packed) and isinstance(part.data, Extent) for part in parts):
        raise damaged
    if (dtype := BY_NAME.get(parts[0].dtype)) is None or any(part.dtype != parts[0].dtype for part in parts):
        raise ValueError(f"{name_of(path)!r} has the unsupported dtype {parts[0].dtype!r}")
    if not all(type(size) is int for size in shape):
        raise damaged
    if fault := shape_fault(shape):
        raise ValueError(f"{name_of(path)!r} {fault}")
    if sum(part.data.length for part in parts) != math.prod(shape) * dtype.itemsize:
        raise damaged
    return Array(_RangesTensor(dtype, shape, [part.data for part in parts]), parts[0].kind)


class _RangesTensor(Stored):
    """A tensor in C order over several ranges of a file, which may be cut anywhere."""

    __slots__ = ("_ends", "_ranges")

    def __init__(self, dtype: DType, shape: Shape, ranges: list[Extent]) -> None:
        super().__init__(dtype, shape)
        self._ranges, self._ends = ranges, list(accumulate(each.length for each in ranges))

    @property
    def chunk(self) -> Shape:
        return boxes.contiguous_cell(self.shape, IO_BYTES // self.dtype.itemsize)

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        remaining, position = as_bytes(out), boxes.flat_start(chunk, self.shape) * self.dtype.itemsize
        while remaining.size:
            number = bisect_right(self._ends, position)
            (file, offset, length), available = self._ranges[number], self._ends[number] - position
            file.read_into([remaining[:available]], offset + length - available)
            remaining, position = remaining[available:], position + available
