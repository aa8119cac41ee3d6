"""Write a plan's safetensors files, and take their checksums on the way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorferry import boxes
from tensorferry.checkpoint import Checkpoint
from tensorferry.dtypes import NDArray
from tensorferry.machine import worker_count
from tensorferry.serializer import manifest
from tensorferry.serializer.executor import execute
from tensorferry.serializer.grouping import Plan, Write
from tensorferry.serializer.uploads import Uploads
from tensorferry.storage import local
from tensorferry.storage.flusher import Flusher
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath
from tensorferry.tensor import Stored
from tensorferry.types import Progress

_Sink = Callable[[Write, list[NDArray]], None]


def write(
    plan: Plan,
    folder: AnyPath,
    names: list[str],
    scratch_folder: Path | None,
    progress: Progress | None,
    *,
    durable: bool = False,
    content: str | None = None,
) -> tuple[list[str], list[int]]:
    """Returns the names that the files got, and the checksums of their blocks.

    The commit syncs only what its own host wrote, so any other host asks for `durable` files. `content` is given when
    the tensors' values follow from it. In a bucket, files that an interrupted try finished for it are then kept.
    """
    sums = [manifest.checksum(b"")] * plan.block_count

    def checksummed(sink: _Sink) -> _Sink:
        def put(write: Write, arrays: list[NDArray]) -> None:
            for number, (entry, array) in enumerate(zip(write.entries, arrays, strict=True)):
                if entry.block is None or write.boxes is None:
                    sums[entry.first_block] = manifest.checksum(array)
                else:
                    first = entry.first_block + boxes.cell_number(write.boxes[number], entry.block, entry.tensor.shape)
                    found = manifest.block_checksums(array, entry.block)
                    sums[first : first + len(found)] = found
            sink(write, arrays)

        return put

    if isinstance(folder, GcsPath):
        uploads = Uploads(plan, folder, names, sums, content)
        execute(uploads.start(), checksummed(uploads.put), scratch_folder, progress)
        return uploads.names, sums
    with _local_files(plan, [folder / name for name in names], durable=durable) as sink:
        execute(plan, checksummed(sink), scratch_folder, progress)
    return names, sums


def content_of(checkpoint: Checkpoint) -> str | None:
    """What decides a conversion's values. A save has nothing of the kind, since its function may give other ones."""
    made = checkpoint.provenance
    return repr((made["recipe"], made["stamps"])) if "recipe" in made else None


@contextmanager
def _local_files(plan: Plan, paths: list[Path], *, durable: bool) -> Iterator[_Sink]:
    for path, file in zip(paths, plan.files, strict=True):
        local.create(path, file.header, file.size)

    def put(write: Write, arrays: list[NDArray]) -> None:
        local.write_range(paths[write.file], arrays, write.offset)
        flusher.wrote(paths[write.file], write.nbytes)

    # What is saved from memory stays cached, since it is often loaded or converted next.
    streaming = not all(isinstance(entry.tensor, Stored) and entry.tensor.random_access for entry in plan.entries)
    with Flusher(worker_count(), evict=streaming) as flusher:
        yield put
    for path in paths if durable else ():
        local.sync(path)
