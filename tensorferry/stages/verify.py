"""Read all of a checkpoint, for damage and for values that are not finite.

Chunks are streamed in their stored order, so memory is a few megabytes a thread whatever their size or shape.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensorferry import numerics
from tensorferry.boxes import Box
from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.copying import contiguous
from tensorferry.dtypes import NDArray
from tensorferry.errors import storage_errors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.parallel import Job, Runner
from tensorferry.readers import indexes, open_checkpoint
from tensorferry.report import record
from tensorferry.stages import requests
from tensorferry.stages.budget import SMALL_BYTES, counter, small_batches
from tensorferry.stages.requests import VerifyRequest
from tensorferry.storage.paths import source_path
from tensorferry.tensor import Stored, read_many
from tensorferry.types import PathLike, Progress, Result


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
    record.phase("Read metadata and plan")
    started, budget_bytes = time.monotonic(), memory_budget(request.memory)
    with storage_errors(), gc_paused():
        checkpoint = open_checkpoint(request.source, step=request.step, item=request.item)
        record.subject(selected := checkpoint.select(requests.patterns_of(request.select)))
        record.phase("Read and check")
        for name in checkpoint.side_files:
            checkpoint.side_files[name]
        read = _read(selected, budget_bytes, progress)
        names = set(map(name_of, checkpoint.arrays()))
        checkpoint = replace(checkpoint, leaves={})  # an index of the same tensors takes as much memory again
        del selected
        if checkpoint.format == "tensorferry":
            indexes.check(source_path(checkpoint.uri), checkpoint.indexes, names)
    record.note(non_finite=read["non_finite"])
    return {
        "ok": request.allow_non_finite or not read["non_finite"],
        "uri": checkpoint.uri,
        "step": checkpoint.step,
        "item": checkpoint.item,
        "format": checkpoint.format,
        "checksums": checkpoint.format == "tensorferry",
        **read,
        "seconds": round(time.monotonic() - started, 3),
    }


def _read(checkpoint: Checkpoint, budget_bytes: int, progress: Progress | None) -> Result:
    found: list[tuple[Stored, int, int]] = []

    def look(tensor: Stored, values: NDArray) -> None:
        if any(counts := numerics.count_non_finite(contiguous(values))):
            found.append((tensor, *counts))

    paths = {leaf.tensor: at for at, leaf in checkpoint.arrays().items() if isinstance(leaf.tensor, Stored)}
    total_bytes = sum(tensor.nbytes for tensor in paths)
    Runner(budget_bytes, counter(progress, total_bytes)).run(list(_jobs(list(paths), look)))
    non_finite: dict[str, dict[str, int]] = {}
    for tensor, nan, infinite in found:
        counts = non_finite.setdefault(name_of(paths[tensor]), {"nan": 0, "inf": 0})
        counts["nan"] += nan
        counts["inf"] += infinite
    return {"tensors": len(paths), "bytes": total_bytes, "non_finite": dict(sorted(non_finite.items()))}


def _jobs(tensors: list[Stored], look: Callable[[Stored, NDArray], None]) -> Iterator[Job]:
    def read_small(batch: list[Stored]) -> None:
        if not numerics.are_finite(arrays := read_many(batch)):
            for tensor, values in zip(batch, arrays, strict=True):
                look(tensor, values)

    def read_chunk(tensor: Stored, chunk: Box) -> None:
        for _, values in tensor.stream(chunk):
            look(tensor, values)

    for tensor in tensors:
        if tensor.nbytes >= SMALL_BYTES:
            work_bytes = 2 * math.prod(tensor.slab) * tensor.dtype.itemsize
            yield from (Job(partial(read_chunk, tensor, c), work_bytes, tensor.bytes_in(c)) for c in tensor.chunks())
    yield from (Job(partial(read_small, batch), 3 * nbytes, nbytes) for batch, nbytes in small_batches(tensors))
