"""Carry out a plan: write the data files, then the files that describe them."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from tensorferry import boxes
from tensorferry.checkpoint import Array, Checkpoint, Sharding, by_name
from tensorferry.dtypes import NAMES, NDArray
from tensorferry.machine import worker_count
from tensorferry.serializer import grouping, header, manifest, orbax_index
from tensorferry.serializer.executor import execute
from tensorferry.serializer.grouping import Plan, Write
from tensorferry.storage import local
from tensorferry.storage.flusher import Flusher
from tensorferry.tensor import Stored
from tensorferry.types import Progress
from tensorferry.units import MiB

_MAX_FILE_BYTES = 5_000_000_000
_MIN_FILE_BYTES = 64 * MiB


@dataclass(frozen=True)
class Output:
    """A checkpoint, checked and planned from metadata, that is ready to be written."""

    checkpoint: Checkpoint
    plan: Plan
    file_names: list[str]
    orbax_names: list[str] | None
    """None for a plain safetensors folder, which has no Orbax index."""


def prepare(
    checkpoint: Checkpoint, *, budget_bytes: int, max_file_bytes: int | None = None, plain_file: str | None = None
) -> Output:
    """Plan a write. `plain_file` asks for a folder with no Orbax index, and names its data file if it has only one."""
    leaves = checkpoint.leaves
    tensors = [
        (name, leaf.tensor)
        for name, leaf in zip(by_name(leaves), leaves.values(), strict=True)
        if isinstance(leaf, Array)
    ]
    if max_file_bytes is None:
        # Writes to one file take turns in the kernel, so each thread gets a file. More would only add flushes.
        sizes = [tensor.nbytes for _, tensor in tensors]
        share = sum(sizes) // worker_count() + max(sizes, default=0) // 2
        max_file_bytes = _MAX_FILE_BYTES if plain_file else min(max(share, _MIN_FILE_BYTES), _MAX_FILE_BYTES)
    orbax_names = None if plain_file else orbax_index.storage_names(list(leaves))
    plan = grouping.plan(tensors, budget_bytes=budget_bytes, max_file_bytes=max_file_bytes)
    count = len(plan.files)
    numbered = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    return Output(checkpoint, plan, [plain_file] if plain_file and count == 1 else numbered, orbax_names)


def write(output: Output, folder: Path, scratch_folder: Path | None = None, progress: Progress | None = None) -> None:
    """Fill the empty `folder`. Only the commit makes all of it durable."""
    plan, checkpoint = output.plan, output.checkpoint
    paths = [folder / name for name in output.file_names]
    for path, file in zip(paths, plan.files, strict=True):
        local.create(path, file.header, file.size)
    sums = _write_data(plan, paths, scratch_folder, progress)

    side_files = dict(checkpoint.side_files)
    described = msgspec.json.encode(_manifest(output))
    covered = [described, *(file.header for file in plan.files), *side_files.values()]
    files = side_files | {
        manifest.CHECKSUMS: manifest.pack_checksums([*map(manifest.checksum, covered), *sums]),
        manifest.MANIFEST: described,
    }
    if output.orbax_names is not None:
        files |= orbax_index.encode(checkpoint, output.orbax_names, plan.entries, output.file_names)
    if output.orbax_names is not None or len(paths) > 1:
        weight_map = {entry.name: output.file_names[entry.file] for entry in plan.entries}
        files[header.INDEX] = header.encode_index(weight_map, plan.write_bytes)
    local.create_files(folder, files)


def _write_data(plan: Plan, paths: list[Path], scratch_folder: Path | None, progress: Progress | None) -> list[int]:
    sums = [0] * plan.block_count
    streaming = not all(isinstance(entry.tensor, Stored) and entry.tensor.random_access for entry in plan.entries)

    def put(write: Write, arrays: list[NDArray]) -> None:
        for number, (entry, array) in enumerate(zip(write.entries, arrays, strict=True)):
            if entry.block is None or write.boxes is None:
                sums[entry.first_block] = manifest.checksum(array)
            else:
                first = entry.first_block + boxes.cell_number(write.boxes[number], entry.block, entry.tensor.shape)
                found = manifest.block_checksums(array, entry.block)
                sums[first : first + len(found)] = found
        local.write_range(paths[write.file], arrays, write.offset)
        flusher.wrote(paths[write.file], write.nbytes)

    # What is saved from memory stays cached, since it is often loaded or converted next.
    with Flusher(worker_count(), evict=streaming) as flusher:
        execute(plan, put, scratch_folder, progress)
    return sums


def _manifest(output: Output) -> manifest.Manifest:
    checkpoint, plan = output.checkpoint, output.plan
    shardings: dict[Sharding, int] = {}
    records = []
    next_entry = iter(plan.entries).__next__
    for path, leaf in checkpoint.leaves.items():
        if isinstance(leaf, Array):
            entry, tensor = next_entry(), leaf.tensor
            sharding = None if leaf.sharding is None else shardings.setdefault(leaf.sharding, len(shardings))
            stored = (NAMES[tensor.dtype], tensor.shape, entry.file, entry.offset, entry.block)
            records.append(manifest.Record(path, None, *stored, leaf.kind, sharding, leaf.key_impl))
        else:
            records.append(manifest.Record(path, leaf))
    return manifest.Manifest(
        format="tensorferry",
        version=manifest.FORMAT_VERSION,
        metadata=checkpoint.metadata,
        provenance=checkpoint.provenance,
        files=[
            manifest.DataFile(name, file.size, len(file.header))
            for name, file in zip(output.file_names, plan.files, strict=True)
        ],
        side_files=list(checkpoint.side_files),
        shardings=list(shardings),
        leaves=records,
    )
