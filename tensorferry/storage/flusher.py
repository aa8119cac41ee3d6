"""Flush files while they are being written, so that the disk works while we do and the final fsync is short."""

import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Self

from tensorferry.storage import local
from tensorferry.threads import Pool
from tensorferry.units import MiB

_FLUSH_BYTES = 32 * MiB


class Flusher:
    """With `evict`, flushed pages leave the page cache.

    A long conversion then keeps reusing a few pages. That is faster than touching new ones, markedly so in a virtual
    machine, and does not push its own source out of the cache.
    """

    def __init__(self, threads: int, *, evict: bool) -> None:
        self._sync = partial(local.sync, evict=evict)
        self._pool = Pool(threads, thread_name_prefix="tensorferry-flush")
        self._lock = threading.Lock()
        self._running: list[Future[None]] = []
        self._dirty: set[Path] = set()
        self._dirty_bytes = 0

    def wrote(self, path: Path, nbytes: int) -> None:
        with self._lock:
            self._dirty.add(path)
            self._dirty_bytes += nbytes
            if self._dirty_bytes >= _FLUSH_BYTES and all(future.done() for future in self._running):
                self._raise_errors()
                self._running = [self._pool.submit(self._sync, path) for path in self._dirty]
                self._dirty, self._dirty_bytes = set(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._pool.shutdown()
        if error_type is None:
            self._raise_errors()

    def _raise_errors(self) -> None:
        for future in self._running:
            future.result()  # the kernel reports a lost write to one fsync only, so the final one would succeed
