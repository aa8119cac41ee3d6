"""The one save that may be running in the background. Its error is raised somewhere, whatever the caller does."""

import atexit
import concurrent.futures.thread  # registers its exit hook first, so that ours runs while pools still take work
import contextlib
import contextvars
import os
import sys
import threading
import traceback
from collections.abc import Callable

from tensorferry.types import Result

_pending: list["PendingSave"] = []


class PendingSave:
    """What `save_async` returns."""

    def __init__(self, write: Callable[[], Result]) -> None:
        self._future: concurrent.futures.Future[Result] = concurrent.futures.Future()
        _pending.append(self)
        threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, write), name="tensorferry-save"
        ).start()

    def done(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float | None = None) -> None:
        """Like `result`, but leaves an error to be raised later."""
        self._future.exception(timeout)

    def result(self, timeout: float | None = None) -> Result:
        """What `save` would have returned or raised. Raises TimeoutError if it is not done in `timeout` seconds."""
        self.wait(timeout)
        with contextlib.suppress(ValueError):
            _pending.remove(self)
        return self._future.result()

    def _run(self, write: Callable[[], Result]) -> None:
        try:
            self._future.set_result(write())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the copy of the arrays
            self._future.set_exception(error)


def finish() -> None:
    """Wait for the save before this one, and raise its error if nobody has seen it."""
    for save in list(_pending):
        try:
            save.result()
        except Exception as error:
            error.add_note("This comes from an earlier save_async.")
            raise


def _finish_before_exit() -> None:
    try:
        finish()
    except Exception:
        traceback.print_exc()
        atexit.register(_exit_as_failed)


def _exit_as_failed() -> None:
    """An exit handler cannot set the status, except by ending the process. So first run those that would follow."""
    atexit.unregister(_exit_as_failed)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


threading._register_atexit(_finish_before_exit)  # type: ignore[attr-defined]  # atexit's own hooks run too late
os.register_at_fork(after_in_child=_pending.clear)
