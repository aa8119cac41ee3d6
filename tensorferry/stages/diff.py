"""Compare two checkpoints by name, in bounded memory.

Each pair of tensors is scheduled as a conversion's output would be, so every chunk of either side is read once, and two
that are chunked differently and are larger than the budget meet through a scratch file.
"""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorferry import numerics
from tensorferry.boxes import Box
from tensorferry.checkpoint import Array, Checkpoint, Leaf, name_of
from tensorferry.copying import contiguous
from tensorferry.dtypes import NAMES, NDArray
from tensorferry.errors import RequestError, UsageError, storage_errors
from tensorferry.machine import gc_paused, memory_budget, reuse_freed_memory
from tensorferry.numerics import Gap
from tensorferry.parallel import Job, Runner
from tensorferry.readers import open_checkpoint
from tensorferry.report import record
from tensorferry.serializer import grouping
from tensorferry.serializer.executor import execute
from tensorferry.stages import requests
from tensorferry.stages.budget import SMALL_BYTES, scratch_for_reading, small_batches, working_budget
from tensorferry.stages.requests import DiffRequest
from tensorferry.tensor import IO_BYTES, Derived, Tensor, read_many
from tensorferry.types import PathLike, Progress, Result


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float | None = None,
    step: int | None = None,
    item: str | None = None,
    step_b: int | None = None,
    item_b: str | None = None,
    select: str | Sequence[str] | None = None,
    memory: int | str | None = None,
    scratch: PathLike | None = None,
    progress: Progress | None = None,
) -> Result:
    """Whether `a` and `b` hold the same names, shapes, dtypes and bits. See docs/reading.md.

    With `atol`, values may be that far apart and dtypes may differ. `step` and `item` choose in whichever has steps or
    items, unless `step_b` and `item_b` choose in `b`.
    """
    fields = dict(locals())
    del fields["a"], fields["b"], fields["progress"]
    return run(requests.build(DiffRequest, source=a, other=b, **fields), progress)


def run(request: DiffRequest, progress: Progress | None = None) -> Result:
    record.phase("Read metadata and plan")
    started, atol, requested_bytes = time.monotonic(), request.atol, memory_budget(request.memory)
    if atol is not None and not 0 <= atol < math.inf:
        raise UsageError(f"atol must be a finite number from 0 up, not {atol!r}.")
    with storage_errors(), gc_paused():
        sides = _open(request)
        first, second = _named(sides, requests.patterns_of(request.select))
        different: dict[str, dict[str, Any]] = {}
        pairs: dict[str, _Compared] = {}
        shared = [name for name in first if name in second]
        for name in shared:
            x, y = first[name], second[name]
            if not isinstance(x, Array) or not isinstance(y, Array):
                if x != y:
                    different[name] = {"reason": "string", "a": _describe(x), "b": _describe(y)}
            elif _meaning(x) and _meaning(y) and _meaning(x) != _meaning(y):
                different[name] = {"reason": "kind", "a": _describe(x), "b": _describe(y)}
            elif x.tensor.shape != y.tensor.shape:
                different[name] = {"reason": "shape", "a": _describe(x), "b": _describe(y)}
            else:
                pairs[name] = _Compared(x.tensor, y.tensor, atol)
        budget_bytes, _ = working_budget(requested_bytes, len(first) + len(second))
        Runner(budget_bytes).run([Job(partial(_compare_small, b), 4 * n) for b, n in small_batches(pairs.values())])
        numbered = ((str(n), pair) for n, pair in enumerate(pairs.values()) if pair.nbytes >= SMALL_BYTES)
        plan = grouping.plan(numbered, budget_bytes=budget_bytes, max_file_bytes=grouping.ONE_FILE_BYTES)
        record.subject(sides[0])
        record.phase("Read and compare")
        reuse_freed_memory(3 * IO_BYTES)  # a piece of each side, and their comparison
        execute(plan, lambda write, arrays: None, scratch_for_reading(request.scratch, plan.scratch_bytes), progress)

    largest, no_gap = 0.0, Gap()
    for name, pair in pairs.items():
        gap = sum(pair.gaps, no_gap)
        largest = max(largest, gap.largest)
        retyped = atol is None and pair.sides[0].dtype != pair.sides[1].dtype
        if gap.count or retyped:
            described = {"a": _describe(first[name]), "b": _describe(second[name])}
            found = {"count": gap.count, "max_difference": gap.largest}
            different[name] = {"reason": "dtype" if retyped else "values", **described, **found}
    only_a, only_b = [name for name in first if name not in second], [name for name in second if name not in first]
    where_a, where_b = ({"uri": side.uri, "step": side.step, "item": side.item} for side in sides)
    result = {
        "same": not (different or only_a or only_b),
        "a": where_a,
        "b": where_b,
        "atol": atol,
        "compared": len(shared),
        "max_difference": largest,
        "different": {name: different[name] for name in shared if name in different},
        "only_in_a": only_a,
        "only_in_b": only_b,
        "seconds": round(time.monotonic() - started, 3),
    }
    record.note(diff=result)
    return result


class _Compared(Derived):
    """The wider of two tensors. Reading it records how far the other is from it."""

    __slots__ = ("_atol", "gaps", "sides")

    def __init__(self, a: Tensor, b: Tensor, atol: float | None) -> None:
        self.sides = (a, b) if a.dtype.itemsize >= b.dtype.itemsize else (b, a)
        super().__init__(self.sides[0].dtype, a.shape)
        self._atol = atol
        self.gaps: list[Gap] = []

    def inputs(self, box: Box) -> list[tuple[Tensor, Box]]:
        return [(side, box) for side in self.sides]

    def compute(self, box: Box, arrays: list[NDArray]) -> NDArray:
        wider, other = map(contiguous, arrays)
        if (gap := numerics.compare(wider, other, self._atol)).count or gap.largest:
            self.gaps.append(gap)
        return wider


def _compare_small(pairs: list[_Compared]) -> None:
    """Planning would cost far more than these take to read."""
    wider, other = (read_many([pair.sides[side] for pair in pairs]) for side in (0, 1))  # type: ignore[misc]
    for pair, a, b in zip(pairs, wider, other, strict=True):
        if a.dtype != b.dtype or a.tobytes() != b.tobytes():
            pair.compute((), [a, b])


def _open(request: DiffRequest) -> tuple[Checkpoint, Checkpoint]:
    step, item, step_b, item_b = request.step, request.item, request.step_b, request.item_b
    first = open_checkpoint(request.source, step=step, item=item, lenient=True)
    second = open_checkpoint(request.other, step=step if step_b is None else step_b, item=item_b or item, lenient=True)
    for what, shared, own in (("step", step, step_b), ("item", item, item_b)):
        for asked, sides in ((shared, [first, second] if own is None else [first]), (own, [second])):
            if asked is not None and all(getattr(side, what) is None for side in sides):
                where = " or ".join(side.uri for side in sides)
                raise RequestError(f"The {what} {asked!r} was asked for, but there are no {what}s in {where}.")
    return first, second


def _named(sides: Sequence[Checkpoint], patterns: Sequence[str]) -> list[dict[str, Leaf]]:
    """Each side's tensors and strings. None and empty nodes are not compared, since formats do not all keep them.

    A pattern need match on only one side: what the other lacks is a difference.
    """
    both = Checkpoint(sides[0].leaves | sides[1].leaves, uri=f"{sides[0].uri} or {sides[1].uri}")
    wanted = both.select(patterns).leaves
    return [
        {
            name_of(path): leaf
            for path, leaf in side.leaves.items()
            if path in wanted and (isinstance(leaf, Array) or leaf.kind == "string")
        }
        for side in sides
    ]


def _meaning(leaf: Array) -> str:
    """What makes the same numbers another value. Not every format records it."""
    return f"part of a {leaf.composite.kind} {leaf.composite.shape}" if leaf.composite else leaf.key_impl or ""


def _describe(leaf: Leaf) -> dict[str, Any]:
    if isinstance(leaf, Array):
        kind = {"kind": _meaning(leaf)} if _meaning(leaf) else {}
        return {"dtype": NAMES[leaf.tensor.dtype], "shape": list(leaf.tensor.shape), **kind}
    return {"text": leaf.text}
