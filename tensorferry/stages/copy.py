"""Copy a checkpoint's files as they are, all or nothing, between any two of disk and bucket."""

import time
from collections.abc import Callable
from functools import partial

import google_crc32c

from tensorferry.dtypes import NDArray
from tensorferry.errors import DestinationError, RequestError, storage_errors
from tensorferry.machine import allocate_bytes, memory_budget
from tensorferry.parallel import Job, Runner
from tensorferry.readers import locate, open_checkpoint, series, step_files
from tensorferry.serializer.manifest import COMMIT_MARKER, MANIFEST
from tensorferry.serializer.uploads import MAX_PART_BYTES
from tensorferry.stages.occupancy import is_occupied, require_writable
from tensorferry.stages.publish import MARKER_TEXT
from tensorferry.stages.requests import CopyRequest
from tensorferry.storage import local
from tensorferry.storage.commit import transaction
from tensorferry.storage.gcs.file import GcsFile
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.gcs.upload import Upload
from tensorferry.storage.paths import (
    AnyPath,
    File,
    afresh,
    create_files,
    destination_path,
    files_under,
    inside,
    is_within,
    open_file,
    open_files,
    source_path,
)
from tensorferry.types import PathLike, Progress, Result


def copy(source: PathLike, destination: PathLike, *, step: int | None = None, overwrite: bool = False) -> Result:
    """Make `destination` a copy of one checkpoint: a step with all its items, an item, or a Hugging Face folder.

    Of a root, the latest step or `step` is copied. Returns `uri`, `source`, `step`, `files`, `bytes` and `skipped`.
    """
    started = time.monotonic()
    with storage_errors():
        origin, number = locate.find_step(source_path(source), step)
        target = destination_path(destination)
        if is_within(target, origin.resolve()) or is_within(origin.resolve(), target):
            raise DestinationError(f"The destination {target} overlaps the source {origin}. Choose a separate folder.")
        files, parts = _files_of(origin), _parts(origin)
        # Orbax needs no markers on a disk, but in a bucket it deletes a step that has none.
        marked = [prefix for prefix, kind in parts.items() if kind in ("tensorferry", "orbax") and origin.is_dir()]
        markers = {prefix + COMMIT_MARKER for prefix in marked and ["", *marked]} - files.keys()
        with transaction(target) as current:
            target = current.destination
            if not (skipped := is_occupied(target) and _is_copy(target, files, markers)):
                require_writable(target, overwrite=overwrite)
                manifests = [name for name in files if name.rpartition("/")[2] == MANIFEST]
                staging = current.begin(target, target / manifests[0] if len(manifests) == 1 else None)
                copy_files(files, staging)
                create_files(staging, dict.fromkeys(markers, MARKER_TEXT))
                for prefix in parts:  # a link to a folder, say, has not come along
                    open_checkpoint(afresh(staging / (origin.name if origin.is_file() else prefix)))
                current.commit()
    return {
        "uri": str(target),
        "source": str(origin),
        "step": number,
        "files": len(files),
        "bytes": sum(file.size for file in files.values()),
        "skipped": skipped,
        "seconds": round(time.monotonic() - started, 3),
    }


def run(request: CopyRequest, progress: Progress | None = None) -> Result:
    return copy(request.source, request.destination, step=request.step, overwrite=request.overwrite)


def _files_of(origin: AnyPath) -> dict[str, File]:
    if origin.is_file():
        return {origin.name: open_file(origin)}
    paths = {name: path for name, path in files_under(origin).items() if not series.is_temporary(name)}
    if not step_files.stay_inside(list(paths.values()), origin):
        raise RequestError(f"{origin} holds a link to a file outside it. Replace the link with the file, or remove it.")
    return {name: open_file(path) for name, path in paths.items()}


def _parts(origin: AnyPath) -> dict[str, str]:
    """The format of each checkpoint in it, by the prefix of its files. Opening one finds what is missing or short."""
    if locate.format_of(origin):
        return {"": open_checkpoint(origin).format}
    return {f"{item}/": open_checkpoint(origin / item).format for item in locate.require_items(origin)}


def _is_copy(target: AnyPath, files: dict[str, File], markers: set[str]) -> bool:
    found = open_files(target) if target.is_dir() else {}
    if found.keys() != files.keys() | markers or any(found[name].size != file.size for name, file in files.items()):
        return False
    return all(_crc32c(found[name]) == _crc32c(file) for name, file in files.items())


def _crc32c(file: File) -> int:
    if isinstance(file, GcsFile):
        return file.source.crc32c
    crc = 0
    for offset, length in _ranges(file):
        crc = google_crc32c.extend(crc, file.read(offset, length))
    return crc


def _ranges(file: File) -> list[tuple[int, int]]:
    return [(offset, min(MAX_PART_BYTES, file.size - offset)) for offset in range(0, file.size or 1, MAX_PART_BYTES)]


def copy_files(files: dict[str, File], staging: AnyPath) -> None:
    """Put the files, under their names, into a staging folder or an empty local one."""
    jobs = []
    if not isinstance(staging, GcsPath):
        local.require_space(staging, sum(file.size for file in files.values()), "the copy")
        create_files(staging, dict.fromkeys(files, b""))
    for name, file in files.items():
        path = inside(staging, name)
        if isinstance(path, GcsPath) and isinstance(file, GcsFile):
            jobs.append(Job(partial(file.copy_to, path)))
            continue
        put = (
            Upload(path, file.size, MAX_PART_BYTES).put
            if isinstance(path, GcsPath)
            else partial(local.write_range, path)
        )
        jobs += [Job(partial(_copy_range, file, offset, length, put), length) for offset, length in _ranges(file)]
    Runner(memory_budget()).run(jobs)
    for name, file in files.items():
        if isinstance(file, GcsFile) and not isinstance(staging, GcsPath):
            file.require_crc32c(_crc32c(open_file(staging / name)))


def _copy_range(file: File, offset: int, length: int, put: Callable[[list[NDArray], int], object]) -> None:
    data = allocate_bytes(length)
    file.read_into([data], offset)
    put([data], offset)
