"""Find the step and the item that a path means, and recognise its format."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from tensorferry.errors import RequestError, SourceNotFoundError, UsageError, listing
from tensorferry.readers import series
from tensorferry.readers.formats import AGGREGATE, cached_snapshot
from tensorferry.readers.formats import format_of as format_of
from tensorferry.readers.series import is_finished, items, step_metadata, step_number
from tensorferry.serializer.orbax_index import STEP_METADATA
from tensorferry.storage.paths import AnyPath

_WEIGHT_ITEMS = {"default", "state", "items", "model_params", "params"}


@dataclass(frozen=True)
class Location:
    path: AnyPath
    format: str
    step: int | None
    item: str | None
    step_metadata: dict[str, Any]


def whole_step(step: Any) -> int:
    if not hasattr(step, "__index__"):
        raise UsageError(f"step must be a whole number, not {step!r}.")
    return int(step)


def find_step(path: AnyPath, step: int | None) -> tuple[AnyPath, int | None]:
    """Like `find`, but a step is not entered, so it may have any items."""
    step = None if step is None else whole_step(step)
    path, is_named_step = _leave_root(path, step)
    found = step_number(path) if is_named_step or path.name.isdigit() or (path / STEP_METADATA).exists() else None
    _require_asked(path, "step", step, found)
    return path, found


def find(path: AnyPath, step: int | None, item: str | None, *, lenient: bool = False) -> Location:
    step = None if step is None else whole_step(step)
    path, is_named_step = _leave_root(path, step)
    kind = format_of(path)
    is_item = not kind
    if is_item:
        path /= _choose_item(path, item)
        kind = format_of(path)
    elif path.is_dir() and not (path / STEP_METADATA).exists():
        is_item = (path.parent / STEP_METADATA).exists() or (path.parent.name.isdigit() and path.name in _WEIGHT_ITEMS)

    step_folder = path.parent if is_item else path
    is_named_step = is_named_step or is_item or step_folder.name.isdigit()  # a model's name may end in a number too
    found_step, found_item = step_number(step_folder) if is_named_step else None, path.name if is_item else None
    for what, asked, found in (("step", step, found_step), ("item", item, found_item)):
        _require_asked(path, what, None if lenient and found is None else asked, found)
    custom = step_metadata(step_folder).get("custom_metadata")
    return Location(path, kind or "", found_step, found_item, custom if isinstance(custom, dict) else {})


def _require_asked(path: AnyPath, what: str, asked: object, found: object) -> None:
    if asked is not None and asked != found:
        actual = f"has no {what}s" if found is None else f"is {what} {found!r}"
        raise RequestError(f"The {what} {asked!r} was asked for, but {path} {actual}.")


def _leave_root(path: AnyPath, step: int | None) -> tuple[AnyPath, bool]:
    """The step or checkpoint that `path` means, and whether it was chosen as a step."""
    if not path.exists():
        raise SourceNotFoundError(f"There is no checkpoint at {path}: it does not exist.")
    if not is_finished(path) or series.ORBAX_TEMPORARY in path.parent.name:
        raise SourceNotFoundError(f"{path} is an unfinished save: it is still being written, or its writer died.")
    if path.name == AGGREGATE and path.is_file() and format_of(path.parent) == "orbax":
        return path.parent, False  # the file alone would give placeholders for its arrays
    if format_of(path) or (path / STEP_METADATA).exists():
        return path, False
    if snapshot := cached_snapshot(path):
        return snapshot, False
    for need_marker in (True, False):  # a run that was uploaded from a disk may have no marker at all
        if chosen := next(series.newest_first(path, need_marker=need_marker, only=step), None):
            return chosen[1], True
        if latest := [number for number, _ in islice(series.newest_first(path, need_marker=need_marker), 9)]:
            earlier = " and earlier ones" if latest[8:] else ""
            raise SourceNotFoundError(f"{path} has no finished step {step}. It has {listing(latest[:8])}{earlier}.")
    return path, False


def require_items(step_folder: AnyPath) -> list[str]:
    if found := items(step_folder):
        return found
    names = sorted(child.name for child in step_folder.iterdir())
    if any(map(series.is_temporary, names)):
        raise SourceNotFoundError(f"{step_folder} has no finished step, only an unfinished save.")
    holds = f"holds {listing(names)}" if names else "is empty"
    raise SourceNotFoundError(
        f"There is no Tensorferry, Orbax, Flax or safetensors checkpoint at {step_folder}: it {holds}."
    )


def _choose_item(step_folder: AnyPath, item: str | None) -> str:
    found = require_items(step_folder)
    if item is not None:
        if item not in found:
            raise RequestError(f"{step_folder} has no item {item!r}. It has {listing(found)}.")
        return item
    obvious = found if len(found) == 1 else [name for name in found if name in _WEIGHT_ITEMS]
    if len(obvious) != 1:
        raise RequestError(f"{step_folder} holds several items: {listing(found)}. Choose one with --item.")
    return obvious[0]
