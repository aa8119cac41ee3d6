"""A short-lived lock on a name, on a disk or in a bucket."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensorferry.errors import StorageError
from tensorferry.storage import commit
from tensorferry.storage.gcs.objects import ConflictError
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath

LEASE_S = 60.0
"""A bucket cannot tell that a holder died, so a lock there is taken over once it has been seen for this long."""
_WAIT_S = 600.0
_NAP_S = 0.25


@contextmanager
def holding(path: AnyPath) -> Iterator[None]:
    """Wait until nobody else holds `path`. The lock is a hidden file beside it."""
    deadline = time.monotonic() + _WAIT_S
    with ExitStack() as stack:
        if isinstance(path, GcsPath):
            stack.enter_context(_lease(path, deadline))
        else:
            while True:
                try:
                    stack.enter_context(commit.locked(path))
                    break
                except StorageError:
                    _nap(path, deadline)
        yield


@contextmanager
def _lease(path: GcsPath, deadline: float) -> Iterator[None]:
    name, generation, first_seen = (path.parent / f".tensorferry-{path.name}-lock").key, 0, dict[int, float]()
    while True:
        try:
            held = path.bucket.put(name, secrets.token_bytes(16), generation=generation)
            break
        except ConflictError:
            _nap(path, deadline)
            found, now = path.bucket.stat(name), time.monotonic()
            generation = 0
            if found and now - first_seen.setdefault(found.generation, now) > LEASE_S:
                generation = found.generation
    try:
        yield
    finally:
        path.bucket.delete(held)


def _nap(path: AnyPath, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise StorageError(f"Another process has held the lock on {path} for {_WAIT_S:.0f} s.")
    time.sleep(_NAP_S)
