"""Re-sort a source that is too large for memory through a file.

Every box that the output needs has its own range of the file. One pass reads each source chunk once and writes its
overlap with each box into that range. After it, a box is one sequential read. Within a range the overlaps lie one
after another, each in C order, so every position follows from the boxes alone and no table is kept.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box
from tensorferry.copying import contiguous, copy_into
from tensorferry.dtypes import NDArray
from tensorferry.errors import RequestError, StorageError
from tensorferry.parallel import Job
from tensorferry.storage import local
from tensorferry.storage.paths import AnyPath
from tensorferry.tensor import Need, Stored
from tensorferry.units import format_size

_DISK_BACKED_TMP = Path("/var/tmp")


def choose_folder(requested: Path | None, destination: AnyPath, scratch_bytes: int, write_bytes: int) -> Path:
    """A folder on a disk with room for `scratch_bytes`. By default it is beside the destination."""
    if not isinstance(destination, Path):
        destination, write_bytes = Path(tempfile.gettempdir(), "scratch"), 0
    beside = local.existing_parent(destination.parent)
    folder = requested or (_DISK_BACKED_TMP if local.is_in_memory(beside) else beside)
    if local.is_in_memory(folder):
        raise RequestError(
            f"This conversion needs {format_size(scratch_bytes)} of scratch space, and {folder} is held in memory, "
            "which would break the memory budget. Name a scratch folder on a disk, or raise the budget."
        )
    shared = local.existing_parent(folder).stat().st_dev == beside.stat().st_dev
    purpose = "the scratch file with the output" if shared else "the scratch file"
    local.require_space(folder, scratch_bytes + write_bytes * shared, purpose)
    return folder


@contextmanager
def opened(folder: Path | None) -> Iterator[int]:
    """A descriptor of a file with no name, which therefore cannot be left behind."""
    folder = folder or _DISK_BACKED_TMP
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        yield file.fileno()


class Spill:
    def __init__(self, descriptor: int, needs: list[Need]) -> None:
        self._descriptor = descriptor
        self._offsets: dict[Need, int] = {}
        offset = 0
        for tensor, box in needs:
            self._offsets[tensor, box] = offset
            offset += tensor.bytes_in(box)

    def scatter_jobs(self) -> list[Job]:
        by_chunk: defaultdict[Need, list[Box]] = defaultdict(list)
        for tensor, box in self._offsets:
            for chunk in tensor.chunks(box):
                by_chunk[tensor, chunk].append(box)
        return [
            Job(
                partial(self._scatter, tensor, chunk, wanted),
                work_bytes=2 * math.prod(tensor.slab) * tensor.dtype.itemsize,
                progress_bytes=sum(tensor.bytes_in(boxes.intersect(box, chunk) or ()) for box in wanted),
            )
            for (tensor, chunk), wanted in by_chunk.items()
        ]

    def _scatter(self, tensor: Stored, chunk: Box, wanted: list[Box]) -> None:
        bounds = np.array(wanted, np.int64).reshape(len(wanted), len(chunk), 2)
        for slab, values in tensor.stream(chunk):
            edges = np.array(slab, np.int64).reshape(len(chunk), 2)
            for number in np.flatnonzero(((bounds[..., 0] < edges[:, 1]) & (bounds[..., 1] > edges[:, 0])).all(1)):
                box = wanted[number]
                common = boxes.intersect(box, slab) or ()
                offset = self._offsets[tensor, box] + _position(common, box) * values.itemsize
                local.write_at(self._descriptor, [contiguous(values[boxes.index(common, slab)])], offset)

    def fetch(self, tensor: Stored, box: Box) -> NDArray:
        if tensor.random_access:
            return tensor.read(box)
        stored = np.empty(boxes.volume(box), tensor.dtype)
        if not local.read_at(self._descriptor, [stored], self._offsets[tensor, box]):
            raise StorageError("The scratch file is shorter than what was written to it.")
        overlaps = [
            boxes.intersect(box, slab) or ()
            for chunk in tensor.chunks(box)
            for slab in boxes.cells(boxes.intersect(box, chunk) or (), tensor.slab, chunk)
        ]
        if all(boxes.is_contiguous(overlap, box) for overlap in overlaps):
            return stored.reshape(boxes.shape_of(box))
        out = np.empty(boxes.shape_of(box), tensor.dtype)
        for overlap in overlaps:
            part = stored[_position(overlap, box) :][: boxes.volume(overlap)]
            copy_into(out[boxes.index(overlap, box)], part.reshape(boxes.shape_of(overlap)))
        return out


def _position(cell: Box, box: Box) -> int:
    """The elements that come before `cell` when a grid cuts `box` and its cells are stored in C order."""
    position, earlier_axes = 0, 1
    for (start, stop), (base, end) in zip(cell, box, strict=True):
        position = position * (end - base) + (start - base) * earlier_axes
        earlier_axes *= stop - start
    return position
