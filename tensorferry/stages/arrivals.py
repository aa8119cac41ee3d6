"""Tell when a checkpoint has arrived, whoever writes it.

Orbax and Tensorferry mark a finished step, but `cp`, `rsync` and transformers fill a folder in place. So a step counts
only once it is marked finished and all of its items open, which finds a file that is absent or short.
"""

from collections.abc import Collection
from typing import NamedTuple

from tensorferry.errors import CorruptCheckpointError, RequestError, SourceNotFoundError, storage_errors
from tensorferry.readers import formats, locate, open_checkpoint, series
from tensorferry.serializer.orbax_index import STEP_METADATA
from tensorferry.stages.steps import finished_at
from tensorferry.storage.paths import AnyPath, children_of, source_path
from tensorferry.types import PathLike, Result


def find(source: PathLike, *, step: int | None = None, min_step: int | None = None) -> Result:
    """The checkpoint `source`, or the newest fitting step of that root. Until then, SourceNotFoundError."""
    with storage_errors():
        path = source_path(source)
        path = (path.is_dir() and formats.cached_snapshot(path)) or path
        is_root = not locate.format_of(path) and not (path / STEP_METADATA).exists()
        if not (steps := _numbered(path) if is_root else []):
            require_whole(path)
            if _fits(number := number_of(path), step, min_step):
                return describe(path, number)
        reason = None
        for number, each in reversed(steps):
            try:
                if _fits(number, step, min_step):
                    require_whole(each)
                    return describe(each, number)
            except SourceNotFoundError as error:
                reason = reason or error
        wanted = f"step {step}" if step is not None else f"step from {min_step} up"
        raise reason or SourceNotFoundError(f"{path} has no {wanted}.")


class Survey(NamedTuple):
    present: set[int]
    new: list[Result]
    """The whole steps, in rising order."""
    held_back: dict[int, str]
    """Why the others are not whole."""


def survey(root: PathLike, seen: Collection[int], *, newest_only: bool = False) -> Survey:
    """Look into the steps that are not in `seen`. With `newest_only`, only down to the first that is whole."""
    with storage_errors():
        steps = dict(_numbered(source_path(root)))
        found = Survey(set(steps), [], {})
        for number in sorted(steps.keys() - seen, reverse=True):
            if reason := fault(steps[number]):
                found.held_back[number] = reason
                continue
            found.new.append(describe(steps[number], number))
            if newest_only:
                break
        found.new.reverse()
        return found


def describe(path: AnyPath, number: int | None) -> Result:
    return {"uri": str(path), "step": number, "finished_at": finished_at(path).isoformat()}


def number_of(path: AnyPath) -> int | None:
    """The step that a step's folder or an item belongs to."""
    return locate.find(path, None, None).step if locate.format_of(path) else locate.find_step(path, None)[1]


def fault(path: AnyPath) -> str | None:
    """Why `path` cannot be taken for a whole checkpoint."""
    try:
        require_whole(path)
    except (SourceNotFoundError, RequestError) as error:
        return str(error)
    return None


def require_whole(path: AnyPath) -> None:
    if not path.exists():
        raise SourceNotFoundError(f"{path} does not exist.")
    try:
        if path.is_dir() and not series.is_temporary(path.name) and (inner := inner_step(path)):
            return require_whole(inner)
        folders = [] if path.is_file() else [path]
        folders += [path.parent] if (path.parent / STEP_METADATA).is_file() else []
        if any(not series.is_finished_step(each) for each in folders) or series.is_temporary(path.name):
            raise SourceNotFoundError(f"{path} holds no finished checkpoint.")
        if locate.format_of(path):
            open_checkpoint(path)
        else:
            for item in locate.require_items(path):
                open_checkpoint(path / item)
    except (CorruptCheckpointError, FileNotFoundError) as error:
        raise SourceNotFoundError(f"{path} is incomplete: {error}") from None


def inner_step(path: AnyPath) -> AnyPath | None:
    """A conversion to MaxText or Tunix puts a step of its own inside its destination."""
    steps = [child for child in children_of(path) if child.name.isdigit() and (child / STEP_METADATA).is_file()]
    is_wrapper = len(steps) == 1 and not (path / STEP_METADATA).exists() and not locate.format_of(path)
    return steps[0] if is_wrapper else None


def _numbered(root: AnyPath) -> list[tuple[int, AnyPath]]:
    return [(number, path) for path in series.all_steps(root) if (number := series.step_number(path)) is not None]


def _fits(number: int | None, step: int | None, min_step: int | None) -> bool:
    return step in (None, number) and (min_step is None or (number is not None and number >= min_step))
