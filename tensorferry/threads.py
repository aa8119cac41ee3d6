"""Work goes on in the calling thread when Python will start no other.

Python 3.12.0 to 3.12.2 refuse new threads as soon as the main one ends, while a `save_async` may still be writing.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


class Pool(ThreadPoolExecutor):
    def submit(self, call: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        taken = threading.Lock()  # a refused call stays in the queue, where an older thread may find it

        def run() -> None:
            if taken.acquire(blocking=False) and future.set_running_or_notify_cancel():
                settle(future, partial(call, *arguments, **options))

        try:
            super().submit(run)
        except RuntimeError:
            run()
        return future
