"""Produce the values of a plan's writes, in parallel and within its budget."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tensorferry import boxes
from tensorferry.boxes import Box
from tensorferry.dtypes import NDArray
from tensorferry.machine import worker_count
from tensorferry.parallel import Job, Runner
from tensorferry.serializer import grouping, scratch
from tensorferry.serializer.grouping import Plan, Write
from tensorferry.tensor import Fetch, Stored, Tensor, evaluate, read_many
from tensorferry.types import Progress


def execute(
    plan: Plan, sink: Callable[[Write, list[NDArray]], None], scratch_folder: Path | None, progress: Progress | None
) -> None:
    """Call `sink`, from several threads, with each write and one C-contiguous array for each of its entries."""
    done_bytes, total_bytes = 0, plan.write_bytes + sum(phase.scratch_bytes for phase in plan.phases)

    def advance(nbytes: int) -> None:
        nonlocal done_bytes
        done_bytes += nbytes
        if progress:
            progress(done_bytes, total_bytes)

    def produce(write: Write, fetch: Fetch) -> None:
        tensors = [entry.tensor for entry in write.entries]
        if write.boxes is None:
            sink(write, read_many(tensors))  # type: ignore[arg-type]
            return
        small = dict(zip(write.small_sources, read_many(write.small_sources), strict=True))

        def fetch_any(tensor: Stored, box: Box) -> NDArray:
            return small[tensor][boxes.index(box)] if tensor in small else fetch(tensor, box)

        sink(write, [evaluate(tensor, box, fetch_any) for tensor, box in zip(tensors, write.boxes, strict=True)])

    advance(0)
    runner = Runner(plan.budget_bytes, advance)
    with scratch.opened(scratch_folder) if plan.scratch_bytes else nullcontext(-1) as descriptor:
        for phase in plan.phases:
            fetch: Fetch = runner.fetch
            if phase.spilled:
                spill = scratch.Spill(descriptor, phase.spilled)
                runner.run(spill.scatter_jobs())
                fetch = spill.fetch
            runner.run(
                [Job(partial(produce, w, fetch), w.work_bytes, w.nbytes, w.chunks) for w in _spread(phase.writes)]
            )


def drain(tensors: Iterable[Tensor], budget_bytes: int, scratch_folder: Path | None) -> None:
    """Compute every value and keep none, for the errors that this raises."""
    named = ((str(number), tensor) for number, tensor in enumerate(tensors))
    plan = grouping.plan(named, budget_bytes=budget_bytes, max_file_bytes=grouping.ONE_FILE_BYTES)
    execute(plan, lambda write, arrays: None, scratch_folder, None)


def _spread(writes: list[Write]) -> list[Write]:
    """Take the files in turn, so that threads seldom meet in one. Writes that share chunks keep their order."""
    if any(write.chunks for write in writes):
        return writes
    workers = worker_count()
    return sorted(writes, key=lambda write: (write.file // workers, write.offset))
