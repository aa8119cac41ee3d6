"""Write a prepared checkpoint to its destination, all or nothing."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorferry.errors import DestinationError, TensorferryError
from tensorferry.readers import locate, native
from tensorferry.serializer.manifest import COMMIT_MARKER
from tensorferry.serializer.orbax_index import STEP_METADATA, step_metadata
from tensorferry.serializer.writer import Output
from tensorferry.stages.occupancy import is_occupied, is_step, require_writable
from tensorferry.storage import local
from tensorferry.storage.commit import transaction
from tensorferry.types import Progress


def publish(
    output: Output,
    destination: Path,
    *,
    inner: tuple[int, str] | None = None,
    overwrite: bool,
    already_done: Callable[[Path], bool] = lambda _: False,
    before_writing: Callable[[], None] = lambda: None,
    check: Callable[[Path], None] | None = None,
    scratch: Path | None = None,
    progress: Progress | None = None,
) -> bool:
    """Make `destination` the checkpoint, or a root that holds it as the step and item `inner`.

    Returns False, having written nothing, if `already_done` accepts the checkpoint that is there. `check` is given
    the finished checkpoint before the commit, which it prevents by raising.
    """
    relative = Path(*map(str, inner or ()))
    with transaction(destination) as current:
        if replace := is_occupied(destination):
            if already_done(destination / relative):
                return False
            require_writable(destination, inner, overwrite=overwrite)
        before_writing()
        built = current.staging / relative
        _build(output, built, scratch, progress)
        step_folder, item = (built.parent, inner[1]) if inner else (built, None)
        if output.orbax_names is not None:
            _describe_step(output, step_folder, item)
        _mark(built)
        if inner:
            _mark(step_folder)
        if check:
            check(built)
        current.publish(current.staging, destination, replace=replace)
    return True


def publish_item(output: Output, step_folder: Path, item: str, *, overwrite: bool, progress: Progress | None) -> None:
    """Make `item` of a step the checkpoint, and leave the step's other items as they are."""
    with transaction(step_folder) as current:
        target = item_target(step_folder, item, overwrite=overwrite)
        adding, replace = target != step_folder, is_occupied(target)
        built = current.staging / item
        _build(output, built, None, progress)
        _mark(built)
        _describe_step(output, current.staging, item, _kept_metadata(step_folder, item) if adding else None)
        if adding:
            current.publish(built, target, replace=replace)
            current.replace_file(STEP_METADATA)
        else:
            _mark(current.staging)
            current.publish(current.staging, target, replace=replace)


def item_target(step_folder: Path, item: str, *, overwrite: bool) -> Path:
    """The folder that saving `item` would publish: the item if its step exists, else the step. Raises if it may not."""
    if locate.format_of(step_folder.parent) or is_step(step_folder.parent):
        raise DestinationError(f"{step_folder.parent} is itself a checkpoint, so it cannot hold steps.")
    if item != "default" and locate.format_of(step_folder):
        raise DestinationError(f"{step_folder} already exists as a checkpoint with no items, so it cannot gain one.")
    target = step_folder / item if is_step(step_folder) else step_folder
    require_writable(target, overwrite=overwrite)
    return target


def _kept_metadata(step_folder: Path, item: str) -> dict[str, Any]:
    """The step's metadata, less what came with the item that is being replaced."""
    document = locate.step_metadata(step_folder)
    custom = dict(document.get("custom_metadata") or {}) if set(locate.items(step_folder)) - {item} else {}
    with suppress(TensorferryError):
        for key in native.read_manifest(step_folder / item)[0].metadata:
            custom.pop(key, None)
    return document | {"custom_metadata": custom}


def _build(output: Output, folder: Path, scratch: Path | None, progress: Progress | None) -> None:
    local.require_space(folder, output.write_bytes, "the checkpoint")
    folder.mkdir(parents=True, exist_ok=True)
    output.write(folder, scratch, progress)


def _describe_step(output: Output, folder: Path, item: str | None, earlier: dict[str, Any] | None = None) -> None:
    local.create(folder / STEP_METADATA, step_metadata(item, output.checkpoint.metadata, earlier))


def _mark(folder: Path) -> None:
    local.create(folder / COMMIT_MARKER, b"Committed by Tensorferry.\n")
