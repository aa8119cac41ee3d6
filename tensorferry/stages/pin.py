"""Choose the step that a pipeline works on, once, so that no later task or retry takes another."""

from datetime import UTC, datetime, timedelta

from tensorferry.errors import DestinationError, RequestError, StaleCheckpointError, storage_errors
from tensorferry.readers import locate
from tensorferry.stages import arrivals, pointer
from tensorferry.stages.requests import PinRequest
from tensorferry.storage.paths import AnyPath, destination_path, is_within, source_path
from tensorferry.types import Progress, Result
from tensorferry.units import parse_duration


def run(request: PinRequest, progress: Progress | None = None) -> Result:
    """The step's `uri`, `step` and `finished_at`, and whether the destination has `published` it."""
    max_age_s = None if request.max_age is None else parse_duration(request.max_age, "max_age")
    with storage_errors():
        source = source_path(request.source)
        if locate.format_of(source):
            path, number = source, locate.find(source, request.step, None).step
        else:
            path, number = locate.find_step(source, request.step)
        if not locate.format_of(path):
            locate.require_items(path)
        if number is None:
            raise RequestError(f"{path} has no step number. Give a training run's folder, or one of its steps.")
        found = arrivals.describe(path, number)
        age = datetime.now(UTC) - datetime.fromisoformat(found["finished_at"])
        if max_age_s is not None and age.total_seconds() > max_age_s:
            raise StaleCheckpointError(
                f"{path} was finished {timedelta(seconds=int(age.total_seconds()))} ago, and max_age is "
                f"{timedelta(seconds=max_age_s)}. See whether the trainer is still running."
            )
        if request.destination is None:
            return found | {"published": False}
        root = destination_path(request.destination)
        if is_within(root, path.resolve()) or pointer.step_folder(root, path.resolve()) == root / str(number):
            raise DestinationError(f"The destination {root} overlaps the source {path}. Choose a separate folder.")
        is_latest = path != source and request.step is None
        return found | {"published": _is_published(root, found, is_latest=is_latest)}


def _is_published(root: AnyPath, found: Result, *, is_latest: bool) -> bool:
    """A step that was trained again, or is another run's, has the number of a published one but is not it."""
    if (current := pointer.read(root / pointer.NAME)) is None:
        return False
    if is_latest and current.step > found["step"]:
        raise DestinationError(
            f"The newest step is {found['uri']}, but {root / pointer.NAME} is already at step {current.step}. "
            "If the run was started again, give it a destination of its own, or delete that file."
        )
    is_there = (root / str(current.step)).exists()
    return current.step == found["step"] and current.origin in (None, found) and is_there
