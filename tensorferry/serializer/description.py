"""The files that describe written data: the manifest, the checksums, and the indexes for other readers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import msgspec

from tensorferry import boxes
from tensorferry.checkpoint import Array, Checkpoint, Sharding
from tensorferry.dtypes import NAMES
from tensorferry.serializer import header, manifest, orbax_index
from tensorferry.serializer.grouping import Plan
from tensorferry.serializer.manifest import DataFile, Record
from tensorferry.serializer.schedule import Entry


@dataclass(frozen=True)
class Written:
    files: list[DataFile]
    header_sums: list[int]
    entries: list[Entry]
    """In the order of the leaves. A tensor has one, or else one for each of its shards, in C order."""
    block_sums: list[int]

    @classmethod
    def of(cls, plan: Plan, names: list[str], block_sums: list[int]) -> Self:
        files = [DataFile(name, file.size, len(file.header)) for name, file in zip(names, plan.files, strict=True)]
        return cls(files, [manifest.checksum(file.header) for file in plan.files], plan.entries, block_sums)


def files(checkpoint: Checkpoint, orbax_names: list[str] | None, written: Written) -> dict[str, bytes]:
    """Everything in a checkpoint's folder but its data files and its marker, by relative path."""
    side_files, names = dict(checkpoint.side_files), [file.name for file in written.files]
    shardings: dict[Sharding, int] = {}
    records = list(_records(checkpoint, written.entries, shardings))
    has_shards = any(record.shard for record in records)
    block_sums = manifest.pack_checksums(written.block_sums)
    indexes = {} if orbax_names is None else orbax_index.encode(checkpoint, orbax_names, records, names, block_sums)
    if not has_shards and (orbax_names is not None or len(names) > 1):
        weight_map = {entry.name: names[entry.file] for entry in written.entries}
        indexes[header.INDEX] = header.encode_index(weight_map, sum(f.size - f.header_size for f in written.files))
    described = msgspec.json.encode(
        manifest.Manifest(
            format="tensorferry",
            version=manifest.SHARDED_VERSION if has_shards else manifest.WHOLE_VERSION,
            metadata=checkpoint.metadata,
            provenance=checkpoint.provenance,
            files=written.files,
            side_files=list(side_files),
            shardings=list(shardings),
            leaves=records,
            indexes={name: manifest.checksum(data) for name, data in indexes.items()},
        )
    )
    sums = [manifest.checksum(described), *written.header_sums, *map(manifest.checksum, side_files.values())]
    own = {manifest.CHECKSUMS: manifest.pack_checksums(sums) + block_sums, manifest.MANIFEST: described}
    return side_files | own | indexes


def _records(checkpoint: Checkpoint, entries: list[Entry], shardings: dict[Sharding, int]) -> Iterator[Record]:
    next_entry = iter(entries).__next__
    for path, leaf in checkpoint.leaves.items():
        if not isinstance(leaf, Array):
            yield Record(path, leaf)
            continue
        entry, tensor = next_entry(), leaf.tensor
        sharding = None if leaf.sharding is None else shardings.setdefault(leaf.sharding, len(shardings))
        stored = (NAMES[tensor.dtype], tensor.shape, entry.file, entry.offset, entry.block)
        record = Record(path, None, *stored, leaf.kind, sharding, leaf.key_impl, leaf.composite)
        if (shard := entry.tensor.shape) != tensor.shape:
            others = [next_entry() for _ in range(boxes.cell_count(tensor.shape, shard) - 1)]
            record.shard, record.other_shards = shard, [(each.file, each.offset) for each in others]
        yield record
