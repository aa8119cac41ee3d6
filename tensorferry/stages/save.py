"""Save a pytree."""

import hashlib
import json
import operator
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorferry.checkpoint import Checkpoint
from tensorferry.errors import RequestError, TensorferryError, storage_errors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import native
from tensorferry.schema import pytree
from tensorferry.serializer import writer
from tensorferry.stages import functions
from tensorferry.stages.occupancy import require_writable
from tensorferry.stages.publish import item_target, publish, publish_item
from tensorferry.stages.requests import SaveRequest
from tensorferry.storage.commit import recovered
from tensorferry.storage.paths import AnyPath, destination_path
from tensorferry.types import PathLike, Progress, Result


def save(
    path: PathLike,
    tree: Any,
    *,
    step: int | None = None,
    item: str = "default",
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Result:
    """Write `tree` to `path`, or to `<path>/<step>/<item>` if `step` is given. On return it is on the disk.

    `metadata` is any JSON object. Returns `uri` (the path to load), `step`, `item`, `tensors` and `bytes`.
    """
    return _save(_target(path, step, item), tree, step, _json_object(metadata), overwrite, {}, None)


def run(request: SaveRequest, progress: Progress | None = None) -> Result:
    """Call the request's function and save what it returns. A bad destination is refused before the call."""
    target, metadata = _target(request.destination, request.step, request.item), _json_object(request.metadata)
    with storage_errors():
        target = recovered(target) if request.step is None else recovered(target.parent) / target.name
        if done := _saved_by_earlier_try(target, request):
            return done
        if request.step is not None:
            item_target(target.parent, target.name, overwrite=request.overwrite)
        else:
            require_writable(target, overwrite=request.overwrite)
    tree = functions.call(request.function, request.arguments)
    if tree is None:
        raise RequestError(f"{request.function} returned None. It must return the pytree to save.")
    provenance = {"function": request.function, "task": _task_digest(request), "attempt": request.attempt}
    return _save(target, tree, request.step, metadata, request.overwrite, provenance, progress)


def _save(
    target: AnyPath,
    tree: Any,
    step: int | None,
    metadata: dict[str, Any],
    overwrite: bool,
    provenance: dict[str, Any],
    progress: Progress | None,
) -> Result:
    with storage_errors(), gc_paused():
        checkpoint = Checkpoint(pytree.flatten(tree), metadata=metadata, provenance=provenance)
        output = writer.prepare(checkpoint, budget_bytes=memory_budget())
        if step is None:
            publish(output, target, overwrite=overwrite, progress=progress)
        else:
            publish_item(output, target.parent, target.name, overwrite=overwrite, progress=progress)
        result = _result(target, step, checkpoint)
        del checkpoint, output  # or the collector would walk them once when it resumes
    return result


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
    if not isinstance(item, str) or not item or "/" in item or "\0" in item or item[0] in "._":
        raise RequestError(f"item must be a folder name that starts with neither '.' nor '_', not {item!r}.")
    return (root / str(int(number))).resolve() / item


def _json_object(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__qualname__}")
        return value.tolist()

    try:
        return json.loads(json.dumps(dict(metadata or {}), allow_nan=False, default=plain))
    except (TypeError, ValueError) as error:
        raise RequestError(f"metadata must be a JSON object: {error}.") from None


def _saved_by_earlier_try(target: AnyPath, request: SaveRequest) -> Result | None:
    try:
        existing = native.read(target)
    except TensorferryError:
        return None
    made_by = existing.provenance
    if request.task is None or made_by.get("task") != _task_digest(request) or made_by["attempt"] >= request.attempt:
        return None
    return _result(target, request.step, existing) | {"skipped": True}


def _task_digest(request: SaveRequest) -> str:
    """What the tries of one save have in common. It is a digest because the arguments may hold secrets."""
    same = msgspec.structs.replace(request, attempt=0, retry_limit=request.retry_limit if request.overwrite else 0)
    return hashlib.sha256(msgspec.json.encode(same, order="sorted")).hexdigest()
