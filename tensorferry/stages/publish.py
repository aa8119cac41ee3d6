"""Write a prepared checkpoint to its destination, all or nothing."""

from collections.abc import Callable
from pathlib import Path

from tensorferry.errors import DestinationError
from tensorferry.readers import locate
from tensorferry.serializer import writer
from tensorferry.serializer.manifest import COMMIT_MARKER
from tensorferry.serializer.orbax_index import STEP_METADATA, step_metadata
from tensorferry.serializer.writer import Output
from tensorferry.stages.occupancy import is_occupied, is_step, require_replaceable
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
    scratch: Path | None = None,
    progress: Progress | None = None,
) -> bool:
    """Make `destination` the checkpoint, or a root that holds it as the step and item `inner`.

    Returns False, having written nothing, if `already_done` accepts the checkpoint that is there.
    """
    relative = Path(*map(str, inner or ()))
    with transaction(destination) as current:
        if replace := is_occupied(destination):
            if already_done(destination / relative):
                return False
            require_replaceable(destination, overwrite=overwrite)
        before_writing()
        built = current.staging / relative
        _build(output, built, scratch, progress)
        if output.orbax_names is not None:
            _describe_step(output, built.parent if inner else built, inner[1] if inner else None)
        for folder in dict.fromkeys([built, built.parent if inner else built]):
            _mark(folder)
        current.publish(current.staging, destination, replace=replace)
    return True


def publish_item(output: Output, step_folder: Path, item: str, *, overwrite: bool, progress: Progress | None) -> None:
    """Make `item` of a step the checkpoint, and leave the step's other items as they are."""
    if locate.format_of(step_folder.parent) or is_step(step_folder.parent):
        raise DestinationError(f"{step_folder.parent} is itself a checkpoint, so it cannot hold steps.")
    with transaction(step_folder) as current:
        adding = is_step(step_folder)
        target = step_folder / item if adding else step_folder
        if replace := is_occupied(target):
            require_replaceable(target, overwrite=overwrite)
        built = current.staging / item
        _build(output, built, None, progress)
        _mark(built)
        _describe_step(output, current.staging, item, step_folder if adding else None)
        if adding:
            current.publish(built, target, replace=replace)
            current.replace_file(STEP_METADATA)
        else:
            _mark(current.staging)
            current.publish(current.staging, target, replace=replace)


def _build(output: Output, folder: Path, scratch: Path | None, progress: Progress | None) -> None:
    local.require_space(folder, output.plan.write_bytes, "the checkpoint")
    folder.mkdir(parents=True, exist_ok=True)
    writer.write(output, folder, scratch, progress)


def _describe_step(output: Output, folder: Path, item: str | None, earlier: Path | None = None) -> None:
    existing = locate.step_metadata(earlier) if earlier else None
    local.create(folder / STEP_METADATA, step_metadata(item, output.checkpoint.metadata, existing))


def _mark(folder: Path) -> None:
    local.create(folder / COMMIT_MARKER, b"Committed by Tensorferry.\n")
