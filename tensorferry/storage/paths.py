"""Paths and files of either kind: local, or `gs://`."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TypeAlias, TypeVar

from tensorferry.errors import CorruptCheckpointError
from tensorferry.limits import MAX_METADATA_BYTES
from tensorferry.storage import local, network
from tensorferry.storage.gcs.file import GcsFile
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.types import PathLike
from tensorferry.units import format_size

AnyPath: TypeAlias = Path | GcsPath
File: TypeAlias = local.File | GcsFile
P = TypeVar("P", bound=AnyPath)
S = TypeVar("S", bound=AnyPath | File)
R = TypeVar("R")


def source_path(path: PathLike | GcsPath) -> AnyPath:
    """The absolute path that the user means. A `gs://` one remembers what it lists: see `afresh`."""
    if isinstance(path, GcsPath):
        return path
    text = os.fspath(path)
    return GcsPath.parse(text) if text.lstrip().lower().startswith("gs:/") else local.local_path(text)


def destination_path(path: PathLike | GcsPath) -> AnyPath:
    """Links are followed, since a commit renames the folder itself."""
    return source_path(path).resolve()


def afresh(path: AnyPath) -> AnyPath:
    """The same path, to see what is there now."""
    return path.fresh() if isinstance(path, GcsPath) else path


def is_within(path: AnyPath, folder: AnyPath) -> bool:
    if isinstance(path, GcsPath):
        return path.is_relative_to(folder)
    return isinstance(folder, Path) and path.is_relative_to(folder)


def relative_name(path: AnyPath, folder: AnyPath) -> str:
    """`path` as seen from `folder`, which holds it."""
    return str(path)[len(str(folder)) :].lstrip("/")


def children_of(folder: AnyPath, pattern: str = "*") -> list[AnyPath]:
    """In the order of their names."""
    found: list[AnyPath] = [child for child in folder.iterdir() if fnmatchcase(child.name, pattern)]
    return sorted(found, key=str)


def files_under(folder: AnyPath) -> dict[str, AnyPath]:
    """Every file at any depth, by its name within `folder`."""
    found: list[AnyPath] = []
    if isinstance(folder, GcsPath):
        folder.scan()
        pending = [folder]
        while pending:
            for child in pending.pop().iterdir():
                found += [child] * child.is_file()
                pending += [child] * child.is_dir()
    else:
        found += [path for path in folder.glob("**/*") if path.is_file()]
    return {relative_name(path, folder): path for path in found}


def modified_at(path: AnyPath) -> float:
    """Seconds since 1970. A folder in a bucket has no time, and gives 0."""
    if isinstance(path, GcsPath):
        return stored.created_at if (stored := path.stored()) else 0.0
    return path.stat().st_mtime


def map_over(call: Callable[[S], R], sources: Sequence[S]) -> list[R]:
    """Call for each path or file: side by side if they are in a bucket, where each call waits for a round trip."""
    if len(sources) > 1 and isinstance(sources[0], GcsPath | GcsFile):
        return network.each(call, sources)
    return list(map(call, sources))


def inside(folder: P, name: str) -> P:
    """`folder / name`, for a name that a checkpoint supplies."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise CorruptCheckpointError(f"{folder} names the file {name!r}, which is outside it.")
    return folder / relative  # type: ignore[return-value]


def create_files(folder: AnyPath, files: Mapping[str, bytes]) -> None:
    """Add files to a staging folder. Subfolders are made as needed, but never `folder`: without it, data is lost."""
    paths = {inside(folder, name): data for name, data in files.items()}
    if isinstance(folder, GcsPath):
        network.each(lambda name: folder.bucket.put((folder / name).key, files[name]), files)
        return
    for path, data in paths.items():
        assert isinstance(path, Path)
        for parent in reversed(path.relative_to(folder).parents[:-1]):
            (folder / parent).mkdir(exist_ok=True)
        local.create(path, data)


def replace_file(path: AnyPath, data: bytes) -> None:
    """Write one small file, durably. A reader sees all of the old content or all of the new."""
    if isinstance(path, GcsPath):
        path.bucket.put(path.key, data)
        return
    local.make_durable_folders(path.parent)
    temporary = path.with_name(f".tensorferry-{secrets.token_hex(6)}-tmp")
    try:
        local.create(temporary, data)
        local.sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    local.sync(path.parent)


def open_file(path: AnyPath) -> File:
    return path.file() if isinstance(path, GcsPath) else local.File(path)


def read_metadata(path: AnyPath) -> bytes:
    """All of a file that describes a checkpoint."""
    if (file := open_file(path)).size > MAX_METADATA_BYTES:
        raise CorruptCheckpointError(
            f"{path} has {format_size(file.size)}, and the limit for metadata is {format_size(MAX_METADATA_BYTES)}."
        )
    return file.read()


def open_files(folder: AnyPath) -> dict[str, File]:
    return {name: open_file(path) for name, path in files_under(folder).items()}
