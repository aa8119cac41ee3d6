"""Parse msgpack with Flax's extension types, leaving each array in the file as a range of it.

The msgpack library cannot pass over a value without holding it, and a value may be a gigabyte. So the framing is read
here, through a window that skips the arrays' data.
"""

import struct
from typing import Any, NamedTuple

from tensorferry.boxes import Shape
from tensorferry.errors import CorruptCheckpointError
from tensorferry.limits import MAX_DEPTH, MAX_TENSORS
from tensorferry.readers.kvstore import Extent
from tensorferry.storage.paths import File
from tensorferry.tensor import IO_BYTES
from tensorferry.types import TensorKind

_NDARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4  # the extension types
_WINDOW_BYTES = 16384  # doubles, up to IO_BYTES, for as long as little is skipped

_LITERALS = {0xC0: None, 0xC2: False, 0xC3: True}
_FIXED = {  # a first byte that also holds the number or the length
    **{tag: ("number", tag) for tag in range(0x80)},
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    **{tag: ("number", tag - 256) for tag in range(0xE0, 0x100)},
}
_PREFIXED = {  # a first byte that says how the number or the length follows
    first + offset: (kind, struct.Struct(f">{code}"))
    for first, kind, codes in [
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xCA, "number", "fdBHIQbhiq"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ]
    for offset, code in enumerate(codes)
}


def is_tree(start: bytes) -> bool:
    """Whether a file that starts with these bytes may be a container or a single array."""
    kind = (_FIXED.get(start[0]) or _PREFIXED.get(start[0]) or "-")[0] if start else None
    is_pickle = len(start) > 1 and start[0] == 0x80  # as msgpack, that is an empty map and so the whole file
    return kind in ("map", "list", "extension") and not is_pickle


def parse(file: File) -> Any:
    """Containers of scalars, text, `Packed` arrays and `Extent`s of bytes. Damage raises ValueError or TypeError."""
    parser = _Parser(file)
    tree = parser.value(0)
    if parser.position != file.size:
        raise ValueError(f"its tree ends at byte {parser.position} of {file.size}")
    return tree


class Packed(NamedTuple):
    """An array as the file describes it. It is checked once its name is known."""

    shape: Shape
    dtype: str
    data: Extent
    kind: TensorKind


class _Parser:
    def __init__(self, file: File) -> None:
        self._file, self._window, self._window_start = file, b"", 0
        self.position = 0

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is more than {MAX_DEPTH} levels deep")
        tag = self._take(1)[0]
        if tag in _LITERALS:
            return _LITERALS[tag]
        if tag in _FIXED:
            kind, number = _FIXED[tag]
        elif tag in _PREFIXED:
            kind, layout = _PREFIXED[tag]
            (number,) = layout.unpack(self._take(layout.size))
        else:
            raise ValueError(f"byte {self.position - 1} starts no value")
        if kind in ("list", "map") and number > MAX_TENSORS:
            raise ValueError(f"a {kind} has {number:,} items, and the limit is {MAX_TENSORS:,}")
        match kind:
            case "text":
                return self._take(number).decode()
            case "bytes":
                return Extent(self._file, self._skip(number), number)
            case "list":
                return [self.value(depth + 1) for _ in range(number)]
            case "map":
                children = {self.value(depth + 1): self.value(depth + 1) for _ in range(number)}
                if len(children) != number:
                    raise ValueError(f"the map that ends at byte {self.position} has a key twice")
                return children
            case "extension":
                return self._extension(number, depth)
        return number

    def _extension(self, size: int, depth: int) -> Any:
        code, end = self._take(1)[0], self.position + size
        if code not in (_NDARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE):
            raise ValueError(f"the extension type {code} is not one of Flax's or Orbax's")
        fields = self.value(depth + 1)
        if self.position != end or not isinstance(fields, list):
            raise ValueError(f"the value that should end at byte {end} is damaged")
        if code in (_COMPLEX, _TUPLE):
            return complex(*fields) if code == _COMPLEX else tuple(fields)
        shape, dtype, data = fields
        return Packed(tuple(shape), dtype, data, TensorKind.DENSE if code == _NDARRAY else TensorKind.NUMPY_SCALAR)

    def _skip(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > self._file.size:
            raise CorruptCheckpointError(
                f"{self._file.path} is truncated: a value ends at byte {self.position}, and the file has "
                f"{self._file.size}. Copy it again."
            )
        return start

    def _take(self, size: int) -> bytes:
        start = self._skip(size)
        if self.position > (end := self._window_start + len(self._window)):
            ahead = min(2 * len(self._window), IO_BYTES) if start - end < _WINDOW_BYTES else 0
            self._window = self._file.read(start, min(max(size, ahead, _WINDOW_BYTES), self._file.size - start))
            self._window_start = start
        return self._window[start - self._window_start : self.position - self._window_start]
