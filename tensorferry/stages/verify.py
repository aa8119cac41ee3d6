"""Read all of a checkpoint, for damage and for values that are not finite.

Chunks are streamed in their stored order, so memory is a few megabytes a thread whatever their size or shape.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorferry import numerics
from tensorferry.boxes import Box
from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.copying import contiguous
from tensorferry.dtypes import NDArray
from tensorferry.errors import CorruptCheckpointError, listing, storage_errors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.parallel import Job, Runner
from tensorferry.readers import open_checkpoint, views_for_other_readers
from tensorferry.stages import requests
from tensorferry.stages.budget import counter
from tensorferry.stages.requests import VerifyRequest
from tensorferry.tensor import IO_BYTES, Stored, read_many
from tensorferry.types import PathLike, Progress, Result

_SMALL_BYTES = IO_BYTES // 8  # tensors below this share a job
_BATCH_TENSORS = 1024


def verify(
    path: PathLike,
    *,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | None = None,
    allow_non_finite: bool = False,
    memory: int | str | None = None,
    progress: Progress | None = None,
) -> Result:
    """Read every tensor and side file. Damage raises. See docs/reading.md.

    The result's `non_finite` counts NaN and infinity by tensor, and `ok` says that there are none or they are allowed.
    """
    options = {"step": step, "item": item, "select": select, "allow_non_finite": allow_non_finite, "memory": memory}
    return run(requests.build(VerifyRequest, source=path, **options), progress)


def run(request: VerifyRequest, progress: Progress | None = None) -> Result:
    started, budget_bytes = time.monotonic(), memory_budget(request.memory)
    found: list[tuple[Stored, int, int]] = []

    def look(tensor: Stored, values: NDArray) -> None:
        if any(counts := numerics.count_non_finite(contiguous(values))):
            found.append((tensor, *counts))

    with storage_errors(), gc_paused():
        checkpoint = open_checkpoint(request.source, step=request.step, item=request.item)
        _check_beside(checkpoint)
        arrays = checkpoint.select(requests.patterns_of(request.select)).arrays()
        names = {leaf.tensor: name_of(at) for at, leaf in arrays.items() if isinstance(leaf.tensor, Stored)}
        total_bytes = sum(tensor.nbytes for tensor in names)
        Runner(budget_bytes, counter(progress, total_bytes)).run(list(_jobs(list(names), look)))

    non_finite: dict[str, dict[str, int]] = {}
    for tensor, nan, infinite in found:
        counts = non_finite.setdefault(names[tensor], {"nan": 0, "inf": 0})
        counts["nan"] += nan
        counts["inf"] += infinite
    return {
        "ok": request.allow_non_finite or not non_finite,
        "uri": checkpoint.uri,
        "step": checkpoint.step,
        "item": checkpoint.item,
        "format": checkpoint.format,
        "tensors": len(names),
        "bytes": total_bytes,
        "checksums": checkpoint.format == "tensorferry",
        "non_finite": dict(sorted(non_finite.items())),
        "seconds": round(time.monotonic() - started, 3),
    }


def _check_beside(checkpoint: Checkpoint) -> None:
    """The side files, and the indexes through which Orbax and safetensors readers find the data that we wrote."""
    for name in checkpoint.side_files:
        checkpoint.side_files[name]
    names = set(map(name_of, checkpoint.arrays()))
    for view in views_for_other_readers(checkpoint):
        if unshared := names ^ set(map(name_of, view.arrays())):
            raise CorruptCheckpointError(
                f"The {view.format} index of {checkpoint.uri} does not agree with its data about "
                f"{listing(sorted(unshared))}. Convert the checkpoint to write a new index."
            )


def _jobs(tensors: list[Stored], look: Callable[[Stored, NDArray], None]) -> Iterator[Job]:
    def read_small(batch: list[Stored]) -> None:
        for tensor, values in zip(batch, read_many(batch), strict=True):
            look(tensor, values)

    def read_chunk(tensor: Stored, chunk: Box) -> None:
        for _, values in tensor.stream(chunk):
            look(tensor, values)

    batch: list[Stored] = []
    batch_bytes = 0
    for tensor in tensors:
        if tensor.nbytes >= _SMALL_BYTES:
            work_bytes = 2 * math.prod(tensor.slab) * tensor.dtype.itemsize
            yield from (Job(partial(read_chunk, tensor, c), work_bytes, tensor.bytes_in(c)) for c in tensor.chunks())
            continue
        batch.append(tensor)
        batch_bytes += tensor.nbytes
        if batch_bytes >= IO_BYTES or len(batch) >= _BATCH_TENSORS:
            yield Job(partial(read_small, batch), batch_bytes, batch_bytes)
            batch, batch_bytes = [], 0
    yield Job(partial(read_small, batch), batch_bytes, batch_bytes)
