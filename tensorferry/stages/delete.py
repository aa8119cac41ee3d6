"""Delete one checkpoint, so that no reader ever takes what is left of it for a finished one."""

from tensorferry.errors import RequestError, listing, storage_errors
from tensorferry.readers import locate, series
from tensorferry.serializer.manifest import MANIFEST
from tensorferry.serializer.orbax_index import STEP_METADATA
from tensorferry.stages.occupancy import foreign_names, is_occupied
from tensorferry.storage import commit
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, source_path
from tensorferry.types import PathLike


def delete(path: PathLike, *, step: int | None = None) -> bool:
    """Delete the checkpoint `path`, or the step `step` of the root `path`, finished or not. False if it is not there.

    Anything else, such as a whole root, is refused. A deletion that was interrupted can be run again.
    """
    with storage_errors():
        target = source_path(path)
        if step is None:
            targets = [target] if target.exists() or (isinstance(target, GcsPath) and target.scan()) else []
        else:
            number = locate.whole_step(step)
            targets = [each for each in series.all_steps(target) if series.step_number(each) == number]
        if len(targets) > 1:
            raise RequestError(f"{listing([str(each) for each in targets])} are all step {step}. Name one of them.")
        for each in targets:
            _require_checkpoint(each, is_step=step is not None)
            remove(each)
        return bool(targets)


def remove(path: AnyPath) -> None:
    """With no check of what `path` is."""
    is_file = path.is_file()
    commit.delete(path, last=(MANIFEST, STEP_METADATA))
    if is_file and (arrays := path.parent / f"{path.name}_gda").is_dir():  # where Flax keeps sharded arrays
        commit.delete(arrays)


def _require_checkpoint(path: AnyPath, *, is_step: bool) -> None:
    if path.is_file():
        if not (is_step or path.name.endswith(".safetensors") or locate.format_of(path) == "flax"):
            raise RequestError(f"{path} is not a checkpoint, so it is not deleted.")
    elif not is_occupied(path):  # it is empty, or holds only what a killed writer left
        return
    elif next(series.newest_first(path, need_marker=False), None) and not (path / STEP_METADATA).exists():
        raise RequestError(f"{path} holds steps. Delete them one at a time.")
    elif is_step or any((path / name).exists() for name in (MANIFEST, STEP_METADATA)):
        return
    elif names := foreign_names(path):
        raise RequestError(f"{path} is not deleted, since it is more than a checkpoint: it holds {names}.")
