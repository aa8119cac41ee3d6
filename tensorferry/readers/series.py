"""The steps under a root. They are looked into newest first and only as far as needed: a look may be a request."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from tensorferry import documents
from tensorferry.errors import CorruptCheckpointError, RequestError, listing
from tensorferry.readers.formats import format_of
from tensorferry.serializer.manifest import COMMIT_MARKER
from tensorferry.serializer.orbax_index import STEP_METADATA
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, children_of, read_metadata

ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"

_STEP_NAME = re.compile(r"([a-zA-Z][\w.-]*_|checkpoint-|step-|)([0-9]+)")
_FRACTIONAL_STEP_NAME = re.compile(r"(checkpoint_)([0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)")  # Flax allows these
_FLAX_TEMPORARY = "checkpoint_tmp"

_Series: TypeAlias = dict[float, list[AnyPath]]


def step_number(path: AnyPath) -> int | None:
    match = _match_step(path)
    return int(number) if match and (number := _number(match[2])) % 1 == 0 else None


def step_metadata(folder: AnyPath) -> dict[str, Any]:
    """The folder's `_CHECKPOINT_METADATA`, which early Orbax releases did not write."""
    path = folder / STEP_METADATA
    if not path.is_file():
        return {}
    return documents.decode_edited(read_metadata(path), dict[str, Any], path, CorruptCheckpointError)


def items(step_folder: AnyPath) -> list[str]:
    """The items of a step that hold arrays."""
    visible = [child for child in children_of(step_folder) if child.is_dir() and not child.name.startswith(".")]
    return [child.name for child in visible if format_of(child) in ("tensorferry", "orbax") and is_finished(child)]


def is_temporary(name: str) -> bool:
    """Whether the name, or a folder in it, is one under which a writer builds."""
    ours = (part.startswith(".tensorferry-") or part == _FLAX_TEMPORARY for part in name.split("/"))
    return ORBAX_TEMPORARY in name or any(ours)


def is_finished(folder: AnyPath) -> bool:
    if ORBAX_TEMPORARY in folder.name or folder.name == _FLAX_TEMPORARY:
        return False
    return step_metadata(folder).get("commit_timestamp_nsecs", True) is not None


def is_finished_step(path: AnyPath, *, need_marker: bool = True) -> bool:
    """A bucket has no rename, so steps are written in place there, and only a marker says that one is whole."""
    prefixed = not path.name.isdigit()
    if not path.is_dir():  # an empty or damaged step must be refused, not passed over for an older one
        is_flax = _FRACTIONAL_STEP_NAME.fullmatch(path.name)
        return prefixed and path.is_file() and (bool(is_flax) or format_of(path) == "flax")
    if isinstance(path, GcsPath) and not (path / COMMIT_MARKER).is_file():
        if need_marker and not _is_written_without_marker(path):
            return False
        return is_finished(path) and bool(format_of(path) or items(path))
    return any(path.iterdir()) and is_finished(path) and bool(not prefixed or format_of(path) or items(path))


def newest_first(
    root: AnyPath, *, need_marker: bool = True, only: int | None = None
) -> Iterator[tuple[float, AnyPath]]:
    """The finished steps. Bare numbers are the steps if there are any. Otherwise they must share one prefix."""
    named = _named_like_steps(root)
    series = named[_prefix(root, named, need_marker)]
    return _finished({n: paths for n, paths in series.items() if only is None or n == only}, need_marker)


def all_steps(root: AnyPath) -> list[AnyPath]:
    """The steps, finished or not, in rising order."""
    named = _named_like_steps(root)
    series = named[_prefix(root, named, need_marker=False)]
    return [path for number in sorted(series) for path in series[number] if path.is_dir() or is_finished_step(path)]


def _is_written_without_marker(folder: AnyPath) -> bool:
    return format_of(folder) in ("safetensors", "flax") and not (folder / STEP_METADATA).exists()


def _named_like_steps(root: AnyPath) -> defaultdict[str, _Series]:
    named: defaultdict[str, _Series] = defaultdict(dict)
    for child in children_of(root) if root.is_dir() else ():
        if match := _match_step(child):
            named[match[1]].setdefault(_number(match[2]), []).append(child)
    return named


def _prefix(root: AnyPath, named: dict[str, _Series], need_marker: bool) -> str:
    if named.keys() <= {""} or any(_finished(named.get("", {}), need_marker)):
        return ""
    prefixes = [prefix for prefix, series in named.items() if any(_finished(series, need_marker))]
    if len(prefixes) > 1:
        raise RequestError(
            f"{root} holds steps with several prefixes: {listing(prefixes)}. Name the step that you mean."
        )
    return prefixes[0] if prefixes else ""


def _finished(series: _Series, need_marker: bool) -> Iterator[tuple[float, AnyPath]]:
    for number in sorted(series, reverse=True):
        paths = [path for path in series[number] if is_finished_step(path, need_marker=need_marker)]
        if len(paths) > 1:
            raise RequestError(f"Both {paths[0]} and {paths[1]} are step {number}. Name the one that you mean.")
        yield from ((number, path) for path in paths)


def _match_step(path: AnyPath) -> re.Match[str] | None:
    return _STEP_NAME.fullmatch(path.name) or _FRACTIONAL_STEP_NAME.fullmatch(path.name)


def _number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)
