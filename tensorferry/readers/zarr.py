"""The zarr 2 and zarr 3 arrays that Orbax writes.

Chunks are decompressed as streams, straight into their destination, so no chunk has to fit in memory twice or at all.
"""

import copy
import gzip
import io
import math
import operator
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import google_crc32c
import msgspec
import numpy as np
import zstandard

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.dtypes import BY_NAME, NAMES, DType, NDArray, as_bytes
from tensorferry.errors import CorruptCheckpointError
from tensorferry.limits import MAX_CHUNKS, MAX_HEADER_BYTES, MAX_PADDED_ELEMENTS, shape_fault
from tensorferry.machine import allocate_small, worker_count
from tensorferry.readers.gathering import gather
from tensorferry.readers.kvstore import Extent, Value, bytes_of, part_of, size_of
from tensorferry.storage.gcs.file import GcsFile
from tensorferry.tensor import IO_BYTES, Stored
from tensorferry.units import MiB

_READ_BYTES = 1 * MiB
# zstd is a tenth faster when it is given a whole frame. Every worker may hold one, outside the memory budget.
_WHOLE_FRAME_BYTES = 32 * MiB // worker_count()
_ABSENT = 2**64 - 1  # in the index of a zarr 3 shard
# zarr 2 spells NumPy's own types by their codes.
_DTYPES = BY_NAME | {dtype.str: dtype for dtype in NAMES if dtype.type.__module__ == "numpy"}


@dataclass(frozen=True)
class _Encoding:
    dtype: DType
    shape: Shape
    chunk: Shape
    slab: Shape
    compression: str | None
    shard: Shape | None
    """With zarr 3's sharding codec, the cell that one key holds."""
    key_prefix: tuple[str, ...]
    separator: str
    zero_fill: bool

    def keys(self) -> Iterator[tuple[Shape, str]]:
        """Each stored cell's position in the grid, and its key."""
        cell = self.shard or self.chunk
        for box in boxes.tiles(boxes.whole(self.shape), cell):
            position = _grid_position(box, cell)
            yield position, self.separator.join([*self.key_prefix, *map(str, position)]) or "0"

    @cached_property
    def only_key(self) -> list[tuple[Shape, str]] | None:
        """Thousands of small tensors share an encoding."""
        return list(self.keys()) if boxes.cell_count(self.shape, self.shard or self.chunk) == 1 else None


@lru_cache(maxsize=4096)
def _parse(document: bytes) -> _Encoding:
    spec = msgspec.json.decode(document, type=dict[str, Any])
    shard = None
    if spec["zarr_format"] == 2:
        dtype, chunk, key_prefix, separator = spec["dtype"], spec["chunks"], (), spec.get("dimension_separator", ".")
        codecs = [codec["id"] for codec in [*(spec.get("filters") or ()), spec["compressor"]] if codec]
        codecs += [] if spec["order"] == "C" else ["Fortran order"]
    else:
        dtype, chunk, chain = spec["data_type"], spec["chunk_grid"]["configuration"]["chunk_shape"], spec["codecs"]
        keys = spec["chunk_key_encoding"]
        key_prefix = ("c",) if keys["name"] == "default" else ()  # type: ignore[assignment]
        options = msgspec.convert(keys.get("configuration", {}), dict[str, Any])
        separator = options.get("separator", "/" if key_prefix else ".")
        if [codec["name"] for codec in chain] == ["sharding_indexed"]:
            inner = chain[0]["configuration"]
            shard, chunk, chain = msgspec.convert(chunk, Shape), inner["chunk_shape"], inner["codecs"]
        little = [{"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}}]
        codecs = [codec["name"] for codec in chain if codec not in little]
    if codecs not in ([], ["zstd"], ["gzip"]):
        raise ValueError(f"the encoding {codecs} is not supported")
    if dtype not in _DTYPES:
        raise ValueError(f"the dtype {dtype} is not supported")
    if separator not in (".", "/"):
        raise ValueError(f"the separator {separator!r} is not supported")
    dtype = _DTYPES[dtype]
    shape, chunk = msgspec.convert((spec["shape"], chunk), tuple[Shape, Shape])
    _check_grid(shape, chunk, shard)
    slab = boxes.contiguous_cell(chunk, IO_BYTES // dtype.itemsize)
    compression = codecs[0] if codecs else None
    # With no fill value, as in Orbax's zarr 2, TensorStore writes every chunk, so one that is absent has been lost.
    zero_fill = spec.get("fill_value") in (0, [0, 0], "0x00", "0x0000")
    return _Encoding(dtype, shape, chunk, slab, compression, shard, key_prefix, separator, zero_fill)


def _check_grid(shape: Shape, chunk: Shape, shard: Shape | None) -> None:
    if fault := shape_fault(shape):
        raise ValueError(f"it {fault}")
    for cell in (chunk,) if shard is None else (chunk, shard):
        is_oversized = math.prod(cell) > max(math.prod(filter(None, shape)), MAX_PADDED_ELEMENTS)
        if len(cell) != len(shape) or min(cell, default=1) < 1 or is_oversized or any(map(operator.mod, cell, chunk)):
            raise ValueError(f"chunks of {cell} do not fit the shape {shape}")
    if (count := boxes.cell_count(shape, chunk)) > MAX_CHUNKS:
        raise ValueError(f"it has {count:,} chunks, and the limit is {MAX_CHUNKS:,}")


def has_array(store: Mapping[str, Value], prefix: str) -> bool:
    return prefix + ".zarray" in store or prefix + "zarr.json" in store


class ZarrTensor(Stored):
    __slots__ = ("_encoding", "_name", "_sparse", "_values")

    def __init__(self, name: str, prefix: str, store: Mapping[str, Value], *, sparse: bool) -> None:
        """`name` is for errors. `sparse` says that the writer left out chunks of zeros."""
        self._name = name
        document = store.get(prefix + ".zarray") or store.get(prefix + "zarr.json")
        if document is None:
            raise self._damaged("its zarr metadata is missing")
        if size_of(document) > MAX_HEADER_BYTES:
            raise self._damaged(f"its zarr metadata is over the limit of {MAX_HEADER_BYTES:,} bytes")
        try:
            self._encoding = encoding = _parse(bytes_of(document))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise CorruptCheckpointError(f"Tensor {name} cannot be read: {error}.") from None
        super().__init__(encoding.dtype, encoding.shape)
        self._sparse = sparse and encoding.zero_fill
        self._values: dict[Shape, Value] = {}
        for position, suffix in encoding.only_key or encoding.keys():
            key = prefix + suffix
            if (value := store.get(key)) is None:
                if not self._sparse:
                    raise self._damaged(f"its chunk {key} is missing")
            elif isinstance(value, Extent) and value.offset + value.length > value.file.size:
                raise self._damaged(f"{value.file.path} is truncated")
            else:
                self._values[position] = value

    @property
    def chunk(self) -> Shape:
        return self._encoding.chunk

    @property
    def slab(self) -> Shape:
        return self._encoding.slab

    @property
    def stored_bytes(self) -> int:
        return sum(map(size_of, self._values.values()))

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        if out.shape == self.chunk:
            with self._decoded(self._find(chunk)) as reader:
                self._fill(reader, out)
        else:
            for slab, values in self.stream(chunk):
                out[boxes.index(slab, chunk)] = values

    def stream(self, chunk: Box) -> Iterator[tuple[Box, NDArray]]:
        # A chunk at the edge is stored at full size.
        padded = tuple((start, start + size) for (start, _), size in zip(chunk, self.chunk, strict=True))
        buffer = np.empty(math.prod(self.slab), self.dtype)
        with self._decoded(self._find(chunk)) as reader:
            for slab in boxes.tiles(padded, self.slab):
                values = buffer[: boxes.volume(slab)].reshape(boxes.shape_of(slab))
                self._fill(reader, values)
                if (common := boxes.intersect(slab, chunk)) is not None:
                    yield common, values[boxes.index(common, slab)]

    @classmethod
    def read_many(cls, tensors: Sequence[Self]) -> list[NDArray]:
        arrays = allocate_small([(tensor.shape, tensor.dtype, tensor.nbytes) for tensor in tensors])
        values = (value for tensor in tensors for value in tensor._values.values())
        gathered = gather(value for value in values if isinstance(value, Extent) and value.length <= _READ_BYTES)
        decompressor = zstandard.ZstdDecompressor()
        for tensor, out in zip(tensors, arrays, strict=True):
            held = {at: gathered.get(v, v) if isinstance(v, Extent) else v for at, v in tensor._values.items()}
            if tensor.shape == tensor.chunk and tensor._encoding.shard in (None, tensor.shape):
                with tensor._decoded(tensor._within(next(iter(held.values()), None), 0), decompressor) as reader:
                    tensor._fill(reader, out)
            else:
                twin = copy.copy(tensor)
                twin._values = held
                twin.read_into(boxes.whole(tensor.shape), out)
        return arrays

    @contextmanager
    def _decoded(self, value: Value | None, decompressor: zstandard.ZstdDecompressor | None = None) -> Iterator[Any]:
        """A reader of the chunk's bytes, or None for a chunk of zeros. On leaving, it must be used up."""
        if value is None:
            yield None
            return
        reader: Any = _reader_of(value)
        if self._encoding.compression == "zstd":
            whole_bytes = _READ_BYTES if _is_remote(value) else _WHOLE_FRAME_BYTES  # many more threads read a bucket
            source = bytes_of(value) if size_of(value) <= whole_bytes else reader
            decompressor = decompressor or zstandard.ZstdDecompressor()
            reader = decompressor.stream_reader(source, _READ_BYTES, read_across_frames=True)
        elif self._encoding.compression == "gzip":
            reader = gzip.GzipFile(fileobj=reader)
        try:
            yield reader
            if reader.read(1):
                raise self._damaged("a chunk is longer than its shape")
        except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise self._damaged(f"a chunk does not decompress ({error})") from None

    def _fill(self, reader: Any, out: NDArray) -> None:
        remaining = as_bytes(out)
        if reader is None:
            remaining[...] = 0
            return
        while remaining.size:
            if not (count := reader.readinto(remaining[: 8 * IO_BYTES].data)):
                raise self._damaged("a chunk is truncated")
            remaining = remaining[count:]

    def _find(self, chunk: Box) -> Value | None:
        cell = self._encoding.shard or self.chunk
        within = tuple((start % size, 0) for (start, _), size in zip(chunk, cell, strict=True))
        return self._within(self._values.get(_grid_position(chunk, cell)), boxes.cell_number(within, self.chunk, cell))

    def _within(self, value: Value | None, number: int) -> Value | None:
        """One of the chunks that a key's value holds."""
        if value is None or (shard := self._encoding.shard) is None:
            return value
        # A shard ends with an offset and a length for each of its chunks, and their CRC32C.
        index_bytes = 16 * boxes.cell_count(shard, self.chunk)
        data_bytes = size_of(value) - index_bytes - 4
        index = bytes_of(part_of(value, data_bytes, index_bytes + 4)) if data_bytes >= 0 else b""
        if index[index_bytes:] != struct.pack("<I", google_crc32c.value(index[:index_bytes])):
            raise self._damaged("the index of a shard is damaged or truncated")
        offset, length = struct.unpack_from("<QQ", index, 16 * number)
        if offset == _ABSENT and self._sparse:
            return None
        if offset + length > data_bytes:
            raise self._damaged("a chunk is missing from its shard")
        return part_of(value, offset, length)

    def _damaged(self, reason: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"Tensor {self._name} is damaged: {reason}. Copy the checkpoint again.")


def _grid_position(box: Box, cell: Shape) -> Shape:
    return tuple([start // size for (start, _), size in zip(box, cell, strict=True)])


def _is_remote(value: Value) -> bool:
    return isinstance(value, Extent) and isinstance(value.file, GcsFile)


def _reader_of(value: Value) -> io.IOBase:
    if isinstance(value, bytes):
        return io.BytesIO(value)
    if isinstance(value.file, GcsFile) and value.length > _READ_BYTES:
        return value.file.stream(value.offset, value.length)
    return _ExtentReader(value)


class _ExtentReader(io.RawIOBase):
    def __init__(self, extent: Extent) -> None:
        self._file, self._offset, self._end = extent.file, extent.offset, extent.offset + extent.length

    def _take(self, size: int) -> tuple[int, int]:
        offset, size = self._offset, min(size, self._end - self._offset)
        self._offset += size
        return offset, size

    def read(self, size: int = -1) -> bytes:
        offset, size = self._take(size if size >= 0 else self._end)
        return self._file.read(offset, size) if size else b""

    def readinto(self, buffer: Any) -> int:
        offset, size = self._take(len(buffer))
        self._file.read_into([np.frombuffer(buffer, np.uint8, size)], offset)
        return size
