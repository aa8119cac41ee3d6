"""Vectored reads and writes on a local file system.

No descriptor outlives a call, so a checkpoint may have any number of files.
"""

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.errors import CorruptCheckpointError, RequestError, StorageError
from tensorferry.types import PathLike
from tensorferry.units import format_size

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes that are not UTF-8


def local_path(path: PathLike) -> Path:
    """The absolute path that the user means."""
    text = os.fspath(path)
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif re.match(r"[a-zA-Z][a-zA-Z0-9]+://|(gs|s3|hf):/", text):  # pathlib folds the second slash
        raise RequestError(f"{text} is not a local path. A checkpoint may be local, mounted or at gs://bucket/path.")
    if not text.strip() or _NOT_IN_A_PATH.search(text):
        raise RequestError(f"{text!r} is not a path.")
    return Path(os.path.abspath(os.path.expanduser(text)))


class File:
    """A file to read. Reading fails if it is no longer the file that was first seen."""

    __slots__ = ("_modified_ns", "path", "size", "stamp")

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise CorruptCheckpointError(f"{path} is missing. Copy the whole checkpoint again.") from None
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise CorruptCheckpointError(f"{path} is not a regular file.")
        self.size = status.st_size
        self._modified_ns = status.st_mtime_ns
        self.stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        """Changes with the content, even if a copy keeps the modification time."""

    def read_into(self, arrays: Sequence[NDArray], offset: int) -> None:
        """Fill C-contiguous arrays with consecutive bytes."""
        with self._opened() as descriptor:
            if not read_at(descriptor, arrays, offset):
                raise CorruptCheckpointError(f"{self.path} is truncated: it ends at byte {self.size}.")

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        length = self.size - offset if length is None else length
        with self._opened() as descriptor:
            data = os.pread(descriptor, length, offset)
        if len(data) != length:
            raise CorruptCheckpointError(f"{self.path} is truncated: it ends at byte {self.size}.")
        return data

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with _descriptor(self.path, os.O_RDONLY) as descriptor:
                yield descriptor
                status = os.fstat(descriptor)
        except FileNotFoundError:
            raise StorageError(f"{self.path} was deleted while it was being read.") from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified_ns):
            raise StorageError(f"{self.path} changed while it was being read.")


@contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(descriptor)


def _transfer(call: Callable[[int, Any, int], int], descriptor: int, arrays: Sequence[NDArray], offset: int) -> bool:
    """Repeat a vectored call, which takes few buffers and may stop short, until all is moved or it moves nothing."""
    pending = [array for array in arrays if array.size]
    position = 0
    while position < len(pending):
        moved = call(descriptor, pending[position : position + _IOV_MAX], offset)
        if not moved:
            return False
        offset += moved
        while moved and moved >= (size := pending[position].nbytes):
            moved -= size
            position += 1
        if moved:
            pending[position] = as_bytes(pending[position])[moved:]
    return True


def read_at(descriptor: int, arrays: Sequence[NDArray], offset: int) -> bool:
    """Whether the file was long enough to fill `arrays`."""
    return _transfer(os.preadv, descriptor, arrays, offset)


def write_at(descriptor: int, arrays: Sequence[NDArray], offset: int) -> None:
    if not _transfer(os.pwritev, descriptor, arrays, offset):
        raise StorageError("The file system accepted no bytes.")


def create(path: Path, data: bytes, size: int | None = None) -> None:
    """Make a file that starts with `data`, and is `size` bytes long if that is given."""
    with _descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        if size is not None:
            os.ftruncate(descriptor, size)


def write_range(path: Path, arrays: Sequence[NDArray], offset: int) -> None:
    with _descriptor(path, os.O_WRONLY) as descriptor:
        write_at(descriptor, arrays, offset)


def sync(path: Path, *, evict: bool = False) -> None:
    """Flush a file or a folder to the disk. `evict` then frees the pages that cache it."""
    with _descriptor(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def existing_parent(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def make_durable_folders(folder: Path) -> None:
    existing = existing_parent(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for parent in folder.parents[: len(folder.parts) - len(existing.parts)]:
        sync(parent)


def require_space(folder: Path, needed_bytes: int, purpose: str) -> None:
    usage = shutil.disk_usage(existing_parent(folder))
    if usage.total and usage.free < needed_bytes:  # some FUSE mounts report no size at all
        raise StorageError(
            f"{folder} has {format_size(usage.free)} free, but {purpose} needs {format_size(needed_bytes)}."
        )


def is_in_memory(folder: Path) -> bool:
    """Whether files in `folder` are held in RAM."""
    device = existing_parent(folder).stat().st_dev
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text().splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs")
    return False
