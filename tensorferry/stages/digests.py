"""The SHA-256 of tensors' C-order bytes, in bounded memory.

A digest takes its bytes in order, so each tensor is one job, and reads a band at a time: the least run of bytes that
is made of whole chunks. A band that does not fit, as when a large tensor is sharded by columns, goes through a scratch
file, so that every chunk is still decompressed once.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from tensorferry import boxes
from tensorferry.copying import contiguous
from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.parallel import Job, Runner, cache_budget
from tensorferry.serializer import scratch
from tensorferry.stages.budget import SMALL_BYTES, counter, scratch_for_reading, small_batches
from tensorferry.tensor import IO_BYTES, Stored, read_many
from tensorferry.types import PathLike, Progress


def sha256(
    tensors: Sequence[Stored], budget_bytes: int, scratch_folder: PathLike | None, progress: Progress | None
) -> list[str]:
    digests: dict[Stored, str] = {}
    advance = counter(progress, sum(tensor.nbytes for tensor in tensors))

    def digest(tensor: Stored, pieces: Iterable[NDArray]) -> None:
        state = hashlib.sha256()
        for values in pieces:
            state.update(as_bytes(contiguous(values)).data)
            del values  # before the next is read
        digests[tensor] = state.hexdigest()

    def digest_small(batch: list[Stored]) -> None:
        for tensor, values in zip(batch, read_many(batch), strict=True):
            digest(tensor, [values])

    jobs = [Job(partial(digest_small, batch), 2 * nbytes, nbytes) for batch, nbytes in small_batches(tensors)]
    too_wide = []
    for tensor in (each for each in tensors if each.nbytes >= SMALL_BYTES):
        band = _band(tensor)
        is_streamed = all(size >= whole for size, whole in zip(tensor.chunk, band, strict=True))
        work_bytes = tensor.bytes_in(boxes.whole(tensor.slab)) * 2
        work_bytes += 0 if is_streamed else tensor.bytes_in(boxes.whole(band))
        if is_streamed or work_bytes <= cache_budget(budget_bytes):
            pieces = _slabs(tensor) if is_streamed else _bands(tensor)
            jobs.append(Job(partial(digest, tensor, pieces), work_bytes, tensor.nbytes))
        else:
            too_wide.append(tensor)
    scratch_bytes = max((tensor.bytes_in(boxes.whole(_band(tensor))) for tensor in too_wide), default=0)
    folder = scratch_for_reading(scratch_folder, scratch_bytes)
    Runner(budget_bytes, advance).run(jobs)
    for tensor in too_wide:
        with scratch.opened(folder) as descriptor:
            digest(tensor, _resorted(tensor, descriptor, budget_bytes))
        advance(tensor.nbytes)
    return [digests[tensor] for tensor in tensors]


def _band(tensor: Stored) -> boxes.Shape:
    first_wide = next((axis for axis, size in enumerate(tensor.chunk) if size > 1), len(tensor.shape))
    return (*tensor.chunk[: first_wide + 1], *(max(size, 1) for size in tensor.shape[first_wide + 1 :]))


def _slabs(tensor: Stored) -> Iterator[NDArray]:
    for chunk in tensor.chunks():
        yield from (values for _, values in tensor.stream(chunk))


def _bands(tensor: Stored) -> Iterator[NDArray]:
    for band in boxes.tiles(boxes.whole(tensor.shape), _band(tensor)):
        yield tensor.read(band)


def _resorted(tensor: Stored, descriptor: int, budget_bytes: int) -> Iterator[NDArray]:
    for band in boxes.tiles(boxes.whole(tensor.shape), _band(tensor)):
        cell = boxes.contiguous_cell(boxes.shape_of(band), IO_BYTES // tensor.dtype.itemsize)
        pieces = list(boxes.tiles(band, cell))
        spill = scratch.Spill(descriptor, [(tensor, piece) for piece in pieces])
        Runner(budget_bytes).run(spill.scatter_jobs())
        yield from (spill.fetch(tensor, piece) for piece in pieces)
