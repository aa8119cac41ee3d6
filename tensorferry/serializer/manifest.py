"""`tensorferry.json` and its checksum sidecar."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from tensorferry import boxes
from tensorferry.boxes import Count, Shape, StoredShape
from tensorferry.checkpoint import Composite, Constant, Sharding, TreePath
from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.types import TensorKind
from tensorferry.units import MiB

WHOLE_VERSION, SHARDED_VERSION = 1, 2
MANIFEST = "tensorferry.json"
CHECKSUMS = "tensorferry.checksums"
COMMIT_MARKER = "commit_success.txt"

BLOCK_BYTES = 1 * MiB

checksum: Callable[[Any], int] = xxh3_64_intdigest


class DataFile(msgspec.Struct):
    name: str
    size: Count
    header_size: Count


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """One leaf: a constant, or a tensor that is one entry of a data file or one for each of its shards."""

    path: TreePath
    constant: Constant | None = None
    dtype: str = ""
    shape: StoredShape = ()
    file: Count = 0
    offset: Count = 0
    block: StoredShape | None = None
    kind: TensorKind = TensorKind.DENSE
    sharding: Count | None = None
    key_impl: str | None = None
    composite: Composite | None = None
    shard: StoredShape | None = None
    other_shards: list[tuple[Count, Count]] | None = None
    """The file and offset of each shard after the first."""

    def block_count(self) -> int:
        """In each of its entries."""
        return block_count(self.shard or self.shape, self.block)

    def is_tiled(self) -> bool:
        """Whether its shards make up its shape, and its blocks are unbroken runs."""
        shape, shard, block = self.shape, self.shard, self.block
        if shard is not None:
            if len(shard) != len(shape) or 0 in shard or any(map(operator.mod, shape, shard)):
                return False
            if boxes.cell_count(shape, shard) != 1 + len(self.other_shards or ()):
                return False
        return block is None or block == boxes.contiguous_cell(shard or shape, math.prod(block))


class Version(msgspec.Struct):
    """The part of the manifest that every version of the format has."""

    format: str
    version: int


class Manifest(Version):
    metadata: dict[str, Any]
    provenance: dict[str, Any]
    files: list[DataFile]
    side_files: list[str]
    shardings: list[Sharding]
    leaves: list[Record]
    indexes: dict[str, int] = {}
    """The checksum of each file through which another library finds the data."""


def block_shape(shape: Shape, itemsize: int, nbytes: int) -> Shape | None:
    """The cell that one checksum covers, or None if one covers the whole tensor."""
    return None if nbytes <= BLOCK_BYTES else boxes.contiguous_cell(shape, BLOCK_BYTES // itemsize)


def block_count(shape: Shape, block: Shape | None) -> int:
    return 1 if block is None else boxes.cell_count(shape, block)


def block_checksums(values: NDArray, block: Shape | None) -> list[int]:
    """The checksums of a C-contiguous run of whole blocks."""
    if block is None:
        return [checksum(values)]
    data, start, sums = as_bytes(values), 0, []
    for cell in boxes.tiles(boxes.whole(values.shape), block):
        stop = start + boxes.volume(cell) * values.itemsize
        sums.append(checksum(data[start:stop]))
        start = stop
    return sums


def pack_checksums(sums: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(sums)}Q", *sums)
