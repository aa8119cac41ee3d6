"""The steps of a training run, on a disk or in a bucket."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tensorferry.errors import storage_errors
from tensorferry.readers import locate, series
from tensorferry.serializer.manifest import COMMIT_MARKER
from tensorferry.storage.paths import AnyPath, children_of, map_over, modified_at, source_path
from tensorferry.types import PathLike


@dataclass(frozen=True)
class Step:
    step: int
    uri: str
    finished_at: datetime | None
    """None for a step that is still being written, or whose writer died."""

    @property
    def is_finished(self) -> bool:
        return self.finished_at is not None


def list_steps(root: PathLike) -> list[Step]:
    """Every step under `root`, finished or not, in rising order. A root that does not exist has none."""

    def describe(path: AnyPath) -> Step:
        return _step(path, is_finished=series.is_finished_step(path))

    with storage_errors():
        paths = [path for path in series.all_steps(source_path(root)) if series.step_number(path) is not None]
        return map_over(describe, paths)


def latest_step(root: PathLike) -> Step | None:
    """The finished step with the highest number. Earlier steps are not looked into."""
    with storage_errors():
        finished = (path for _, path in series.newest_first(source_path(root)))
        return next((_step(path, is_finished=True) for path in finished if series.step_number(path) is not None), None)


def _step(path: AnyPath, *, is_finished: bool) -> Step:
    number = series.step_number(path)
    assert number is not None
    return Step(number, str(path), finished_at(path) if is_finished else None)


def finished_at(path: AnyPath) -> datetime:
    return datetime.fromtimestamp(_finished_at(path), UTC)


def _finished_at(path: AnyPath) -> float:
    if path.is_file():
        return modified_at(path)
    if isinstance(recorded := locate.step_metadata(path).get("commit_timestamp_nsecs"), int):
        return recorded / 1e9
    marker = path / COMMIT_MARKER
    return max(map(modified_at, [marker] if marker.is_file() else children_of(path)))
