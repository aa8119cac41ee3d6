"""A stage's worker as a child process that cannot outlive its parent."""

import json
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from tensorferry.errors import RequestError

_GRACE_S = 10.0  # for a stopped worker to remove its unfinished write, or a finished one to exit
_POLL_S = 0.1
_MAX_LOG_LINE_BYTES = 1 << 16

# Reads a pipe that only the parent holds. However the parent ends, the read returns and the whole group is killed.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class LocalProcess:
    def __init__(self, python: str, job: bytes, env: Mapping[str, str]) -> None:
        self._stopped = False
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        try:
            with tempfile.TemporaryFile() as job_file:
                job_file.write(job)
                job_file.seek(0)
                self._worker = subprocess.Popen(
                    [python, "-P", "-u", "-m", "tensorferry.stages.worker"],
                    stdin=job_file,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env={**os.environ, **env},
                    process_group=self._watchdog.pid,
                )
        except OSError as error:
            self._watchdog.communicate()
            raise RequestError(f"Cannot start the pool's Python, {python}: {error.strerror}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._worker:  # closes the pipes
            self.stop()
        self._watchdog.communicate()

    def events(self) -> Iterator[dict[str, Any]]:
        """The worker's events, and a `log` event for each line that it prints, until it exits."""
        assert self._worker.stdout and self._worker.stderr
        event_pipe = self._worker.stdout.fileno()
        partial = {event_pipe: b"", self._worker.stderr.fileno(): b""}
        deadline = float("inf")
        with selectors.DefaultSelector() as selector:
            for pipe in partial:
                selector.register(pipe, selectors.EVENT_READ)
            while selector.get_map() and time.monotonic() < deadline:
                # A process that the worker started may keep the pipes open after it.
                exited = self._worker.poll() is not None
                if not (ready := selector.select(0 if exited else _POLL_S)) and exited:
                    break
                if exited:
                    deadline = min(deadline, time.monotonic() + _GRACE_S)
                for key, _ in ready:
                    if not (data := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fd)
                    *lines, partial[key.fd] = (partial[key.fd] + data).replace(b"\r", b"\n").split(b"\n")
                    if key.fd != event_pipe and len(partial[key.fd]) > _MAX_LOG_LINE_BYTES:
                        lines.append(partial[key.fd])
                        partial[key.fd] = b""
                    for event in (_event(line, is_log=key.fd != event_pipe) for line in lines if line):
                        if event.keys() & {"result", "error"}:
                            deadline = time.monotonic() + _GRACE_S
                        yield event
        yield from (_event(rest, is_log=True) for rest in partial.values() if rest)
        with suppress(subprocess.TimeoutExpired):
            self._worker.wait(_POLL_S * 10)

    def stop(self) -> None:
        if self._worker.poll() is None:
            self._stopped = True
            self._worker.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._worker.wait(_GRACE_S)
        if self._watchdog.returncode is None:  # until it is waited for, the group's number cannot be reused
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)

    def ending(self) -> str:
        code = self._worker.returncode
        if self._stopped:
            return "was stopped"
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), most likely for running out of memory,"
        return f"died of {signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exited with status {code}"


def _event(line: bytes, *, is_log: bool) -> dict[str, Any]:
    if not is_log:
        with suppress(ValueError):  # an interpreter's start-up can print before the worker takes the stream over
            if isinstance(event := json.loads(line), dict):
                return event
    return {"log": line.decode(errors="replace")}
