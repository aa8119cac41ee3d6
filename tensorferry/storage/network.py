"""Work that waits on a network wants many more threads than there are cores."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensorferry.threads import Pool

T = TypeVar("T")
R = TypeVar("R")

THREADS = 32

_thread = threading.local()


def listen(callback: Callable[[], None]) -> None:
    """Have `callback` called when this thread first waits on the network."""
    _thread.callback = callback


def announce() -> None:
    if callback := vars(_thread).pop("callback", None):
        callback()


def each(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Make the calls side by side. After an error, those that have not started are dropped."""
    announce()
    with Pool(THREADS, thread_name_prefix="tensorferry-request") as pool:
        return list(pool.map(call, items))
