"""How a stage that streams tensors divides its memory, and where it puts what does not fit."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tensorferry.machine import MIN_BUDGET_BYTES
from tensorferry.serializer import scratch
from tensorferry.storage.local import local_path
from tensorferry.tensor import IO_BYTES, Tensor
from tensorferry.types import PathLike, Progress

T = TypeVar("T", bound=Tensor)

SMALL_BYTES = IO_BYTES // 8

_BATCH_TENSORS = 1024
_PROCESS_BYTES = 250_000_000  # the interpreter, its libraries and the plan
_TENSOR_BYTES = 2500  # the plan's records for one tensor, as measured
_ALLOWANCE_BYTES = 190_000_000  # the part of the process's bytes that is free for those records and for side files


def working_budget(requested_bytes: int, tensor_count: int, held_bytes: int = 0) -> tuple[int, int]:
    """The bytes for tensor data, and the bytes that the process needs beside them.

    The allowance for the process covers about 75,000 tensors. The records of any more come out of the budget.
    """
    surplus_bytes = max(0, _TENSOR_BYTES * tensor_count + held_bytes - _ALLOWANCE_BYTES)
    return max(requested_bytes - surplus_bytes, min(requested_bytes, MIN_BUDGET_BYTES)), _PROCESS_BYTES + surplus_bytes


def room_for_side_files(requested_bytes: int) -> int:
    """Side files are held whole, and twice when a rerun compares them."""
    return (_ALLOWANCE_BYTES // 2 + requested_bytes - MIN_BUDGET_BYTES) // 2


def counter(progress: Progress | None, total_bytes: int) -> Callable[[int], None]:
    """A function that adds bytes to those done, and reports the sum."""
    done_bytes = 0

    def advance(nbytes: int) -> None:
        nonlocal done_bytes
        done_bytes += nbytes
        if progress:
            progress(done_bytes, total_bytes)

    advance(0)
    return advance


def small_batches(tensors: Iterable[T]) -> Iterator[tuple[list[T], int]]:
    """The tensors below `SMALL_BYTES`, in groups that share a job and its reads, with each group's bytes."""
    batch: list[T] = []
    batch_bytes = 0
    for tensor in tensors:
        if tensor.nbytes < SMALL_BYTES:
            batch.append(tensor)
            batch_bytes += tensor.nbytes
        if batch_bytes >= IO_BYTES or len(batch) >= _BATCH_TENSORS:
            yield batch, batch_bytes
            batch, batch_bytes = [], 0
    if batch:
        yield batch, batch_bytes


def scratch_for_reading(requested: PathLike | None, scratch_bytes: int) -> Path | None:
    """A scratch folder for a stage with no destination: by default the system's temporary one, if it is on a disk."""
    if not scratch_bytes:
        return None
    folder = None if requested is None else local_path(requested)
    return scratch.choose_folder(folder, Path(tempfile.gettempdir(), "scratch"), scratch_bytes, 0)
