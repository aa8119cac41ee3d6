"""Save a pytree."""

import hashlib
import json
import operator
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from tensorferry.checkpoint import Checkpoint
from tensorferry.documents import require_plain
from tensorferry.errors import RequestError, TensorferryError, UsageError, storage_errors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import native
from tensorferry.report import record
from tensorferry.schema import pytree, replicas, snapshot
from tensorferry.serializer import writer
from tensorferry.serializer.joint import Share
from tensorferry.serializer.writer import Output
from tensorferry.stages import functions, pending
from tensorferry.stages.occupancy import require_writable
from tensorferry.stages.pending import PendingSave
from tensorferry.stages.publish import item_target, publish, publish_item
from tensorferry.stages.requests import SaveRequest
from tensorferry.storage.commit import recovered
from tensorferry.storage.paths import AnyPath, destination_path
from tensorferry.team import jax_board
from tensorferry.types import PathLike, Progress, Result

_TIMEOUT_S = 600.0
_FUNCTION_TIMEOUT_S = 24 * 3600.0  # the function may end much later on one host, and the pool notices any that dies


def save(
    path: PathLike,
    tree: Any,
    *,
    step: int | None = None,
    item: str = "default",
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    all_processes: bool = False,
    timeout: float = _TIMEOUT_S,
) -> Result:
    """Write `tree` to `path`, or to `<path>/<step>/<item>` if `step` is given. On return it is on the disk.

    `metadata` is any JSON object. Returns `uri` (the path to load), `step`, `item`, `tensors` and `bytes`.

    If an array spans several processes, or with `all_processes`, every process of `jax.distributed` must make the same
    call within `timeout` seconds.
    """
    with gc_paused():
        return _Saving(path, tree, step, item, metadata, overwrite, all_processes, timeout).write()


def save_async(
    path: PathLike,
    tree: Any,
    *,
    step: int | None = None,
    item: str = "default",
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    all_processes: bool = False,
    timeout: float = _TIMEOUT_S,
) -> PendingSave:
    """Like `save`, but returns as soon as the arrays may be donated or overwritten. It first waits for the last one."""
    with gc_paused():
        saving = _Saving(path, tree, step, item, metadata, overwrite, all_processes, timeout)
        is_copied = saving.copy()
    handle = PendingSave(saving.write)
    if not is_copied:
        handle.wait()
    return handle


def run(request: SaveRequest, progress: Progress | None = None) -> Result:
    """Call the request's function and save what it returns. A bad destination is refused before the call."""
    record.phase("Check what is there")
    _json_object(request.metadata)
    if together := jax_board.process_count() > 1:
        with jax_board.next_team(_TIMEOUT_S) as team:
            done = team.lead(partial(_check_destination, request))
    else:
        done = _check_destination(request)
    if done:
        return done
    record.phase("Run the function")
    tree = functions.call(request.function, request.arguments)
    record.phase("Read metadata and plan")
    if tree is None:
        raise RequestError(f"{request.function} returned None. It must return the pytree to save.")
    provenance = {"function": request.function, "task": _task_digest(request), "attempt": request.attempt}
    what = (request.destination, tree, request.step, request.item, request.metadata, request.overwrite)
    with gc_paused():
        return _Saving(*what, together, _FUNCTION_TIMEOUT_S).write(provenance, progress)


class _Saving:
    """A save whose arguments are checked. Its team is joined first, so that an error in one process reaches all."""

    def __init__(
        self,
        path: PathLike,
        tree: Any,
        step: int | None,
        item: str,
        metadata: Mapping[str, Any] | None,
        overwrite: bool,
        all_processes: bool,
        timeout_s: float,
    ) -> None:
        if not isinstance(timeout_s, int | float) or not timeout_s > 0:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout_s!r}.")
        together = jax_board.process_count() > 1 and (all_processes or replicas.spans_processes(tree))
        with ExitStack() as stack, storage_errors():
            self._team = stack.enter_context(jax_board.next_team(timeout_s)) if together else None
            pending.finish()
            self._target, self._step, self._overwrite = _target(path, step, item), step, overwrite
            self._checkpoint = Checkpoint(pytree.flatten(tree), metadata=_json_object(metadata))
            self._stack = stack.pop_all()

    def copy(self) -> bool:
        with self._stack:
            is_copied = snapshot.take(self._checkpoint.leaves)
            self._stack = self._stack.pop_all()
        return is_copied

    def write(self, provenance: dict[str, Any] | None = None, progress: Progress | None = None) -> Result:
        checkpoint = replace(self._checkpoint, provenance=provenance or {})
        del self._checkpoint  # an error's traceback would keep the arrays alive
        record.subject(checkpoint)

        def commit(output: Output) -> Result:
            if self._step is None:
                publish(output, self._target, overwrite=self._overwrite, progress=progress)
            else:
                publish_item(
                    output, self._target.parent, self._target.name, overwrite=self._overwrite, progress=progress
                )
            return _result(self._target, self._step, output.checkpoint)

        with self._stack, storage_errors():
            if self._team is None:
                return commit(writer.prepare(checkpoint, budget_bytes=memory_budget()))
            parts = replicas.own_parts(self._team, checkpoint, str(self._target))
            share = Share(self._team, checkpoint, parts, budget_bytes=memory_budget())
            return share.write(commit, None, progress)


def _check_destination(request: SaveRequest) -> Result | None:
    """Raise if the save would be refused. If an earlier try has made it, return its result."""
    target = _target(request.destination, request.step, request.item)
    with storage_errors():
        target = recovered(target) if request.step is None else recovered(target.parent) / target.name
        if done := _saved_by_earlier_try(target, request):
            return done
        if request.step is not None:
            item_target(target.parent, target.name, overwrite=request.overwrite)
        else:
            require_writable(target, overwrite=request.overwrite)
    return None


def _result(target: AnyPath, step: int | None, checkpoint: Checkpoint) -> Result:
    sizes = [leaf.tensor.nbytes for leaf in checkpoint.arrays().values()]
    where = {"step": None, "item": None} if step is None else {"step": int(target.parent.name), "item": target.name}
    return {"uri": str(target), **where, "tensors": len(sizes), "bytes": sum(sizes), "skipped": False}


def _target(path: PathLike, step: int | None, item: str) -> AnyPath:
    root = destination_path(path)
    if step is None:
        if item != "default":
            raise RequestError(f"The item {item!r} needs a step: items are the parts of a step.")
        return root
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        raise RequestError(f"step must be a whole number from 0 up, not {step!r}.")
    if not isinstance(item, str) or not re.fullmatch("(?![._])[^/\0\ud800-\udfff]+", item):
        raise RequestError(f"item must be a folder name that starts with neither '.' nor '_', not {item!r}.")
    return (root / str(int(number))).resolve() / item


def _json_object(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__qualname__}")
        return value.tolist()

    try:
        document = json.loads(json.dumps(dict(metadata or {}), allow_nan=False, default=plain))
        require_plain([document])  # it is stored a level down
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"metadata must be a JSON object: {error}.") from None
    return document


def _saved_by_earlier_try(target: AnyPath, request: SaveRequest) -> Result | None:
    try:
        existing = native.read(target)
    except TensorferryError:
        return None
    made_by = existing.provenance
    if request.task is None or made_by.get("task") != _task_digest(request) or made_by["attempt"] >= request.attempt:
        return None
    record.subject(existing)
    return _result(target, request.step, existing) | {"skipped": True}


def _task_digest(request: SaveRequest) -> str:
    """What the tries of one save have in common. It is a digest because the arguments may hold secrets."""
    same = msgspec.structs.replace(request, attempt=0, retry_limit=request.retry_limit if request.overwrite else 0)
    return hashlib.sha256(msgspec.json.encode(same, order="sorted")).hexdigest()
