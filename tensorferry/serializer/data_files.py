"""Write a plan's safetensors files, and take their checksums on the way."""

from pathlib import Path

from tensorferry import boxes
from tensorferry.dtypes import NDArray
from tensorferry.machine import worker_count
from tensorferry.serializer import manifest
from tensorferry.serializer.executor import execute
from tensorferry.serializer.grouping import Plan, Write
from tensorferry.storage import local
from tensorferry.storage.flusher import Flusher
from tensorferry.tensor import Stored
from tensorferry.types import Progress


def write(
    plan: Plan,
    folder: Path,
    names: list[str],
    scratch_folder: Path | None,
    progress: Progress | None,
    *,
    durable: bool = False,
) -> tuple[list[str], list[int]]:
    """Returns the names that the files got, and the checksums of their blocks.

    The commit syncs only what its own host wrote, so any other host asks for `durable` files.
    """
    paths = [folder / name for name in names]
    for path, file in zip(paths, plan.files, strict=True):
        local.create(path, file.header, file.size)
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
    for path in paths if durable else ():
        local.sync(path)
    return names, sums
