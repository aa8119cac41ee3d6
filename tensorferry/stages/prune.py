"""Remove a root's old steps. A step goes only if nothing speaks for keeping it, and every doubt does."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tensorferry.errors import SourceNotFoundError, listing, storage_errors
from tensorferry.readers import formats, locate, series, step_files
from tensorferry.stages import arrivals, delete, occupancy, pointer
from tensorferry.stages.requests import PruneRequest
from tensorferry.storage import lock
from tensorferry.storage.gcs import journal
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, afresh, children_of, destination_path, relative_name
from tensorferry.types import Progress, Result


def run(request: PruneRequest, progress: Progress | None = None) -> Result:
    """`removed` has the steps' numbers, and `kept` has a reason for each name that stays."""
    with storage_errors():
        root = destination_path(request.root)
        if not root.is_dir():
            raise SourceNotFoundError(f"There is nothing to prune at {root}: it is not a folder.")
        pointers = _pointers(root, request.pointer)
        named, linked = _pointed_at(root, pointers, request.keep_last), _linked(root)
        last: list[int] = []
        removed, kept = [], {}
        for path in reversed(series.all_steps(root)):
            number, reason = series.step_number(path), None
            if number is None:
                reason = "not a whole number"
            elif isinstance(path, Path) and path.is_symlink():
                reason = "a link"
            elif number in last or len(last) < max(request.keep_last, 1):
                # Neither a bad step nor another run with a number for its name may take the place of a good step.
                look = _doubt if path.is_dir() and arrivals.inner_step(path) else arrivals.fault
                if not (reason := look(path)):
                    last += [] if number in last else [number]
                    reason = "the newest" if number == last[0] else "keep_last"
            elif request.keep_every and number % request.keep_every == 0:
                reason = "keep_every"
            reason = reason or named.get(number) or linked.get(path.name) or _doubt(afresh(path))
            if reason := reason or (None if request.dry_run else _remove(root, path, pointers, request.keep_last)):
                kept[path.name] = reason
            else:
                removed.append(number)
        if not request.dry_run:
            _empty_trash(root)
    summary = f"{'Would remove' if request.dry_run else 'Removed'} {len(removed)} of the steps in {root}"
    return {
        "uri": str(root),
        "step": last[0] if last else None,
        "dry_run": request.dry_run,
        "removed": removed[::-1],
        "kept": dict(reversed(kept.items())),
        "notes": [f"{summary}: {listing(removed[::-1], 50) or 'none'}. Kept {len(kept)}."],
    }


def _remove(root: AnyPath, path: AnyPath, pointers: list[AnyPath], keep_last: int) -> str | None:
    """Or say why not, since a pointer may have moved while earlier steps were removed."""
    with ExitStack() as stack:
        for each in pointers:
            stack.enter_context(lock.holding(each))
        if reason := _pointed_at(root, pointers, keep_last).get(series.step_number(path)):
            return reason
        delete.remove(path)
    return None


def _pointers(root: AnyPath, other: str | None) -> list[AnyPath]:
    """In one order for all who lock them."""
    paths = {root / pointer.NAME}
    if other is not None:
        path = destination_path(other)
        path = path / pointer.NAME if path.is_dir() else path
        if not path.is_file():
            raise SourceNotFoundError(f"The pointer {path} does not exist, so nothing was removed.")
        paths.add(path)
    return sorted(paths, key=str)


def _pointed_at(root: AnyPath, pointers: list[AnyPath], keep_last: int) -> dict[int | None, str]:
    """Also the last that were published, or steps that failed verification would push out those to fall back on."""
    named: dict[int | None, str] = {}
    for path in pointers:
        if found := pointer.read(path):
            named = dict.fromkeys(found.previous[: max(keep_last - 1, 0)], "one of the last published") | named
            folders = [pointer.step_folder(root, destination_path(uri)) for uri in (found.uri, found.export) if uri]
            numbers = [found.step, *(series.step_number(folder) for folder in folders if folder)]
            named |= dict.fromkeys(numbers, f"named by {path.name}")
    return named


def _linked(root: AnyPath) -> dict[str, str]:
    """The steps that a link in the root, such as `best`, leads into."""
    links = [child for child in root.iterdir() if isinstance(child, Path) and child.is_symlink()]
    targets = ((pointer.step_folder(root, link.resolve()), link) for link in links)
    return {folder.name: f"the target of {link.name}" for folder, link in targets if folder}


def _doubt(path: AnyPath) -> str | None:
    if path.is_dir() and _has_writer(path):
        return "something is being written into it"
    if fault := arrivals.fault(path):
        return fault
    if path.is_file():
        return None if locate.format_of(path) == "flax" else "not one of Flax's checkpoints"
    strangers = [relative_name(each, path) for each in _strangers(path)]
    return f"it also holds {listing(strangers)}" if strangers else None


def _has_writer(folder: AnyPath) -> bool:
    if isinstance(folder, GcsPath) and any(journal.STAGING.search(each.name) for each in folder.scan()):
        return True
    return any(series.is_temporary(child.name) for child in folder.iterdir())


def _strangers(folder: AnyPath) -> Iterator[AnyPath]:
    """What somebody has put into a step, such as the results of an evaluation."""
    if locate.format_of(folder) or arrivals.inner_step(folder):
        weights = [child for child in children_of(folder) if _is_msgpack_weights(child)]
        yield from (child for child in occupancy.foreign(folder) if child not in weights)
        return
    arrays, declared = series.items(folder), series.step_metadata(folder).get("item_handlers")
    for child in children_of(folder):
        if child.name in arrays:
            yield from _strangers(child)
        elif child.is_dir():
            is_item = child.name in declared if isinstance(declared, dict) else False
            yield from [] if is_item or step_files.is_json_item(child) else [child]
        elif child.name not in occupancy.MARKERS:
            yield child


def _is_msgpack_weights(path: AnyPath) -> bool:
    is_named = path.name == formats.AGGREGATE or formats.is_flax_model(path.name)
    return is_named and path.is_file() and locate.format_of(path) == "flax"


def _empty_trash(root: AnyPath) -> None:
    """A removal that was killed leaves its step under such a name."""
    for folder in children_of(root, ".tensorferry-*-trash"):
        if isinstance(folder, Path):
            shutil.rmtree(folder, ignore_errors=True)
