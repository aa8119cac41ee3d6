"""Write a prepared checkpoint to its destination, all or nothing."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorferry.errors import DestinationError, TensorferryError
from tensorferry.readers import locate, native
from tensorferry.report import record
from tensorferry.serializer.manifest import COMMIT_MARKER, MANIFEST
from tensorferry.serializer.orbax_index import STEP_METADATA, step_metadata
from tensorferry.serializer.writer import Output
from tensorferry.stages.occupancy import is_occupied, is_step, require_writable
from tensorferry.storage import local
from tensorferry.storage.commit import transaction
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, afresh, create_files
from tensorferry.types import Progress

MARKER_TEXT = b"Committed by Tensorferry.\n"


def publish(
    output: Output,
    destination: AnyPath,
    *,
    inner: tuple[int, str] | None = None,
    overwrite: bool,
    already_done: Callable[[AnyPath], bool] = lambda _: False,
    before_writing: Callable[[], None] = lambda: None,
    check: Callable[[AnyPath], None] | None = None,
    scratch: Path | None = None,
    progress: Progress | None = None,
) -> bool:
    """Make `destination` the checkpoint, or a root that holds it as the step and item `inner`.

    Returns False, having written nothing, if `already_done` accepts the checkpoint that is there. `check` is given
    the finished checkpoint before the commit, which it prevents by raising.
    """
    relative = Path(*map(str, inner or ()))
    record.phase("Check what is there")
    with transaction(destination) as current:
        if is_occupied(destination := current.destination):
            if already_done(destination / relative):
                return False
            require_writable(destination, inner, overwrite=overwrite)
        before_writing()
        staging = current.begin(destination, destination / relative / MANIFEST)
        _build(output, staging / relative, scratch, progress)
        files = {(folder / COMMIT_MARKER).as_posix(): MARKER_TEXT for folder in (relative, relative.parent)}
        if output.orbax_names is not None:
            described = step_metadata(inner[1] if inner else None, output.checkpoint.metadata)
            files[(relative.parent / STEP_METADATA).as_posix()] = described
        create_files(staging, files)
        if check:
            record.phase("Validate")
            check(afresh(staging / relative))
            record.phase("Commit")
        current.commit()
    return True


def publish_item(
    output: Output, step_folder: AnyPath, item: str, *, overwrite: bool, progress: Progress | None
) -> None:
    """Make `item` of a step the checkpoint, and leave the step's other items as they are."""
    with transaction(step_folder) as current:
        step_folder = current.destination
        target = item_target(step_folder, item, overwrite=overwrite)
        files = {f"{item}/{COMMIT_MARKER}": MARKER_TEXT}
        if target == step_folder:
            files[COMMIT_MARKER] = MARKER_TEXT
        if isinstance(step_folder, GcsPath) and not is_occupied(step_folder):
            target = step_folder / item  # no lock keeps out the writer of another item, and none is needed
        staging = current.begin(target, step_folder / item / MANIFEST)
        _build(output, staging / item, None, progress)
        earlier = None if target == step_folder else _kept_metadata(afresh(step_folder), item)
        create_files(staging, files | {STEP_METADATA: step_metadata(item, output.checkpoint.metadata, earlier)})
        current.commit()


def item_target(step_folder: AnyPath, item: str, *, overwrite: bool) -> AnyPath:
    """The folder that saving `item` would publish: the item if its step exists, else the step. Raises if it may not."""
    if locate.format_of(step_folder.parent) or is_step(step_folder.parent):
        raise DestinationError(f"{step_folder.parent} is itself a checkpoint, so it cannot hold steps.")
    if item != "default" and locate.format_of(step_folder):
        raise DestinationError(f"{step_folder} already exists as a checkpoint with no items, so it cannot gain one.")
    target = step_folder / item if is_step(step_folder) else step_folder
    require_writable(target, overwrite=overwrite)
    return target


def _kept_metadata(step_folder: AnyPath, item: str) -> dict[str, Any]:
    """The step's metadata, less what came with the item that is being replaced."""
    document = locate.step_metadata(step_folder)
    custom = dict(document.get("custom_metadata") or {}) if set(locate.items(step_folder)) - {item} else {}
    with suppress(TensorferryError):
        for key in native.read_manifest(step_folder / item)[0].metadata:
            custom.pop(key, None)
    return document | {"custom_metadata": custom}


def _build(output: Output, folder: AnyPath, scratch: Path | None, progress: Progress | None) -> None:
    if isinstance(folder, Path):
        local.require_space(folder, output.write_bytes, "the checkpoint")
        folder.mkdir(parents=True, exist_ok=True)
    record.phase("Read and write")
    output.write(folder, scratch, progress)
    record.phase("Commit")
