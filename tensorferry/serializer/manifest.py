"""`tensorferry.json` and its checksum sidecar."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from tensorferry import boxes
from tensorferry.boxes import Shape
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
    size: int
    header_size: int


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """One leaf: a constant, or a tensor that is one entry of a data file or one for each of its shards."""

    path: TreePath
    constant: Constant | None = None
    dtype: str = ""
    shape: Shape = ()
    file: int = 0
    offset: int = 0
    block: Shape | None = None
    kind: TensorKind = TensorKind.DENSE
    sharding: int | None = None
    key_impl: str | None = None
    composite: Composite | None = None
    shard: Shape | None = None
    other_shards: list[tuple[int, int]] | None = None
    """The file and offset of each shard after the first."""

    def block_count(self) -> int:
        """In each of its entries."""
        return block_count(self.shard or self.shape, self.block)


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
