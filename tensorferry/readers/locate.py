"""Find the step and the item that a path means, and recognise its format."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tensorferry import documents
from tensorferry.errors import CorruptCheckpointError, RequestError, SourceNotFoundError, UsageError, listing
from tensorferry.readers.formats import AGGREGATE, cached_snapshot
from tensorferry.readers.formats import format_of as format_of
from tensorferry.serializer.orbax_index import STEP_METADATA
from tensorferry.storage.paths import AnyPath, children_of

_STEP_NAME = re.compile(r"([a-zA-Z][\w.-]*_|checkpoint-|step-|)([0-9]+)")
_FRACTIONAL_STEP_NAME = re.compile(r"(checkpoint_)([0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)")  # Flax allows these
_FLAX_TEMPORARY = "checkpoint_tmp"
_ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"
_WEIGHT_ITEMS = {"default", "state", "items", "model_params", "params"}


@dataclass(frozen=True)
class Location:
    path: AnyPath
    format: str
    step: int | None
    item: str | None
    step_metadata: dict[str, Any]


def step_number(path: AnyPath) -> int | None:
    match = _match_step(path)
    return int(number) if match and (number := _number(match[2])) % 1 == 0 else None


def _match_step(path: AnyPath) -> re.Match[str] | None:
    return _STEP_NAME.fullmatch(path.name) or _FRACTIONAL_STEP_NAME.fullmatch(path.name)


def _number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def step_metadata(folder: AnyPath) -> dict[str, Any]:
    """The folder's `_CHECKPOINT_METADATA`, which early Orbax releases did not write."""
    path = folder / STEP_METADATA
    if not path.is_file():
        return {}
    return documents.decode_edited(path.read_bytes(), dict[str, Any], path, CorruptCheckpointError)


def items(step_folder: AnyPath) -> list[str]:
    """The items of a step that hold arrays."""
    visible = [child for child in children_of(step_folder) if child.is_dir() and not child.name.startswith(".")]
    return [child.name for child in visible if format_of(child) in ("tensorferry", "orbax") and is_finished(child)]


def finished_steps(root: AnyPath) -> dict[int, AnyPath]:
    """The steps that are whole numbers, in order. Each is a folder, or one of Flax's msgpack files."""
    return {int(number): path for number, path in _steps(root).items() if number % 1 == 0}


def _steps(root: AnyPath) -> dict[float, AnyPath]:
    """Bare numbers are the steps if there are any. Otherwise the checkpoints must share one prefix."""
    series: defaultdict[str, dict[float, AnyPath]] = defaultdict(dict)
    for child in root.iterdir():
        match = _match_step(child)
        if not match or not _is_step(child, prefixed=bool(match[1])):
            continue
        prefix, number = match[1], _number(match[2])
        if (other := series[prefix].setdefault(number, child)) != child:
            raise RequestError(f"Both {other} and {child} are step {number}. Name the one that you mean.")
    if len(series) > 1 and "" not in series:
        raise RequestError(f"{root} holds steps with several prefixes: {listing(series)}. Name the step that you mean.")
    return dict(sorted(series[min(series, default="")].items()))


def _is_step(path: AnyPath, *, prefixed: bool) -> bool:
    if not path.is_dir():  # an empty or damaged step must be refused, not passed over for an older one
        return (
            prefixed
            and path.is_file()
            and (bool(_FRACTIONAL_STEP_NAME.fullmatch(path.name)) or format_of(path) == "flax")
        )
    return any(path.iterdir()) and is_finished(path) and bool(not prefixed or format_of(path) or items(path))


def find(path: AnyPath, step: int | None, item: str | None, *, lenient: bool = False) -> Location:
    if step is not None and not hasattr(step, "__index__"):
        raise UsageError(f"step must be a whole number, not {step!r}.")
    step = None if step is None else int(step)
    if not path.exists():
        raise SourceNotFoundError(f"There is no checkpoint at {path}: it does not exist.")
    if not is_finished(path) or _ORBAX_TEMPORARY in path.parent.name:
        raise SourceNotFoundError(f"{path} is an unfinished save: it is still being written, or its writer died.")

    if path.name == AGGREGATE and path.is_file() and format_of(path.parent) == "orbax":
        path = path.parent  # the file alone would give placeholders for its arrays

    is_named_step, kind = False, format_of(path)
    if not kind and not (path / STEP_METADATA).exists():
        if snapshot := cached_snapshot(path):
            path, kind = snapshot, format_of(snapshot)
        elif steps := _steps(path):
            if step is not None and step not in steps:
                raise SourceNotFoundError(f"{path} has no finished step {step}. It has {listing(list(steps)[::-1])}.")
            path, is_named_step = steps[max(steps) if step is None else step], True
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
        if asked is not None and asked != found and not (lenient and found is None):
            actual = f"has no {what}s" if found is None else f"is {what} {found!r}"
            raise RequestError(f"The {what} {asked!r} was asked for, but {path} {actual}.")
    custom = step_metadata(step_folder).get("custom_metadata")
    return Location(path, kind or "", found_step, found_item, custom if isinstance(custom, dict) else {})


def is_finished(folder: AnyPath) -> bool:
    if _ORBAX_TEMPORARY in folder.name or folder.name == _FLAX_TEMPORARY:
        return False
    return step_metadata(folder).get("commit_timestamp_nsecs", True) is not None


def _choose_item(step_folder: AnyPath, item: str | None) -> str:
    found = items(step_folder)
    if not found:
        names = sorted(child.name for child in step_folder.iterdir())
        if any(_ORBAX_TEMPORARY in name or name.startswith((".tensorferry-", _FLAX_TEMPORARY)) for name in names):
            raise SourceNotFoundError(f"{step_folder} has no finished step, only an unfinished save.")
        holds = f"holds {listing(names)}" if names else "is empty"
        raise SourceNotFoundError(
            f"There is no Tensorferry, Orbax, Flax or safetensors checkpoint at {step_folder}: it {holds}."
        )
    if item is not None:
        if item not in found:
            raise RequestError(f"{step_folder} has no item {item!r}. It has {listing(found)}.")
        return item
    obvious = found if len(found) == 1 else [name for name in found if name in _WEIGHT_ITEMS]
    if len(obvious) != 1:
        raise RequestError(f"{step_folder} holds several items: {listing(found)}. Choose one with --item.")
    return obvious[0]
