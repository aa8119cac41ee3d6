"""All-or-nothing publication of a folder.

On a file system, a write builds in a hidden sibling of its destination, syncs it, and renames it. To replace a folder
it exchanges the two, so that the destination is never absent. A lock file keeps other writers out, and lets the holder
clear away what a killed writer left. `gcs.commit` does the same job in a bucket.
"""

import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import xxhash

from tensorferry.errors import DestinationError, StorageError
from tensorferry.storage import local
from tensorferry.storage.gcs import commit as gcs_commit
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, inside
from tensorferry.threads import Pool

_libc = ctypes.CDLL(None, use_errno=True)

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # macOS gives RENAME_SWAP the same value
_SYNC_THREADS = 16  # concurrent fsyncs share one journal commit


class Transaction(Protocol):
    """The right to write `destination`."""

    @property
    def destination(self) -> AnyPath:
        """The path through which to see what is there."""

    def begin(self, target: Any, commit_file: Any) -> AnyPath:
        """Set out to replace `target`, which is the destination or a folder in it.

        Returns a staging folder in which to mirror the destination. Files that are put at its top replace their
        namesakes too. In a bucket, the write takes effect at the moment that `commit_file` appears, or with
        None a hidden file of its own.
        """

    def commit(self) -> None: ...


def transaction(destination: AnyPath) -> AbstractContextManager[Transaction]:
    return gcs_commit.transaction(destination) if isinstance(destination, GcsPath) else _transaction(destination)


def recovered(destination: AnyPath) -> AnyPath:
    """`destination`, with any commit finished that a killed writer left half done."""
    return gcs_commit.settled(destination) if isinstance(destination, GcsPath) else destination


def delete(path: AnyPath, *, last: Collection[str] = ()) -> None:
    """Remove a file or a folder, which first stops looking finished. In a bucket, the files named in `last` go last."""
    if isinstance(path, GcsPath):
        gcs_commit.delete(path, last)
    elif path.is_symlink() or path.is_file():
        path.unlink()
    else:
        with locked(path):
            _clear_leftovers(path)
            path.rename(trash := _sibling(path, "trash"))
            local.sync(path.parent)
            shutil.rmtree(trash)


class _LocalTransaction:
    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.staging = _sibling(destination, f"new-{secrets.token_hex(6)}-tmp")

    def begin(self, target: Path, commit_file: Path | None) -> Path:
        self._target, self._replace = target, target.exists() and any(target.iterdir())
        return self.staging

    def commit(self) -> None:
        built = self.staging / self._target.relative_to(self.destination)
        self._publish(built, self._target, replace=self._replace)
        for path in () if built == self.staging else sorted(self.staging.iterdir()):
            if path != built:  # that is now the folder that was replaced
                local.sync(path)
                path.replace(self.destination / path.name)
                local.sync(self.destination)

    def _publish(self, built: Path, target: Path, *, replace: bool) -> None:
        """Sync `built`, which is the staging folder or one inside it, and make it appear at `target`."""
        paths = [path for root, _, names in os.walk(built) for path in (Path(root), *(Path(root, n) for n in names))]
        with Pool(_SYNC_THREADS) as pool:
            list(pool.map(local.sync, paths))
        if not replace:
            _rename_to_free_name(built, target)
        elif not _exchange(built, target):
            # NFS and FUSE have no exchange. If we die between the renames, the next writer puts the old one back.
            aside = _sibling(self.destination, "old")
            aside.mkdir()
            (aside / "origin").write_bytes(os.fsencode(target.relative_to(self.destination)))
            target.rename(aside / "folder")
            built.rename(target)
        local.sync(target.parent)


@contextmanager
def _transaction(destination: Path) -> Iterator[Transaction]:
    if os.path.ismount(destination):
        raise DestinationError(f"{destination} is a mount point, which cannot be renamed. Name a folder inside it.")
    local.make_durable_folders(destination.parent)
    with locked(destination):
        _clear_leftovers(destination)
        current = _LocalTransaction(destination)
        current.staging.mkdir()
        try:
            yield current
        finally:
            _clear_leftovers(destination)


def _sibling(destination: Path, role: str) -> Path:
    # The name is hashed so that it has a fixed length, and so that no reader finds a step number in it.
    return destination.with_name(f".tensorferry-{xxhash.xxh3_64_hexdigest(os.fsencode(destination.name))}-{role}")


@contextmanager
def locked(destination: Path) -> Iterator[None]:
    path = _sibling(destination, "lock")
    while True:
        with open(path, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"Another process is writing {destination}. Wait for it to finish.") from None
            except OSError as error:
                # Some cluster file systems have no locks. A second writer then makes the first fail, and no worse.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    raise
            if not os.fstat(lock.fileno()).st_nlink:  # the last holder removed it after we opened it
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _clear_leftovers(destination: Path) -> None:
    aside, trash = _sibling(destination, "old"), _sibling(destination, "trash")
    if (aside / "folder").exists():
        origin = inside(destination, os.fsdecode((aside / "origin").read_bytes()))
        if not origin.exists():
            (aside / "folder").rename(origin)
    prefix = _sibling(destination, "new-").name
    stale = [destination.with_name(name) for name in os.listdir(destination.parent) if name.startswith(prefix)]
    for folder in (aside, *stale):
        # Renaming first means that a writer whom the lock does not reach fails, and cannot publish half a folder.
        shutil.rmtree(trash, ignore_errors=True)
        with suppress(OSError):
            folder.rename(trash)
    shutil.rmtree(trash, ignore_errors=True)


def _rename_to_free_name(built: Path, target: Path) -> None:
    try:
        built.rename(target)  # takes the place of an empty folder, and of nothing else
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise DestinationError(f"{target} was filled by something else during this write.") from None
        raise


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders atomically. False if the system cannot."""
    first, second = os.fsencode(a), os.fsencode(b)
    if hasattr(_libc, "renameat2"):
        failed = _libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    elif hasattr(_libc, "renamex_np"):
        failed = _libc.renamex_np(first, second, _RENAME_EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(b))
    return not failed
