"""Keep a worker's processes together, and on an SSH host keep them running after the connection has gone.

The SSH pool sends this file's text to the host and calls its functions there, so that it can report a missing or
mismatched Tensorferry. It may import only the standard library.

One host's part of a job is a folder. `log` has the output and `status` the exit status. The keeper holds a lock on
`lease` while it lives, and ends the job when `stop` appears or `lease` has not been touched for too long.
"""

from __future__ import annotations

import base64
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import IO, Any

GRACE_S = 10.0  # for a stopped worker to remove its unfinished write
_TICK_S = 0.1
_FORGET_S = 30 * 24 * 3600
_MAX_READ_BYTES = 16 << 20  # of a longer backlog, only the end is relayed

# Reads a pipe that only the parent holds. However the parent ends, the read returns and the whole group is killed.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class Worker:
    """A child process that, with all that it starts, cannot outlive this one."""

    def __init__(self, command: Sequence[str], order: bytes, env: Mapping[str, str], output: int | IO[bytes]) -> None:
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **env},
                process_group=self._watchdog.pid,
            )
        except (OSError, ValueError):
            self._watchdog.communicate()
            raise
        Thread(target=self._send, args=[order], daemon=True).start()  # a pipe, so that secrets touch no disk

    def _send(self, order: bytes) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(order)


def stop_workers(workers: Sequence[Worker]) -> None:
    deadline = time.monotonic() + GRACE_S
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(deadline - time.monotonic(), 0))
        worker.process.kill()
        worker.process.wait()
        if worker._watchdog.returncode is None:  # until it is waited for, the group's number cannot be reused
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker._watchdog.pid, signal.SIGKILL)
            worker._watchdog.communicate()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def run_python(arguments: Sequence[str], env: Mapping[str, str], python: str = sys.executable) -> tuple[int, str]:
    """The exit status, and the last line printed."""
    done = subprocess.run([python, *arguments], env={**os.environ, **env}, capture_output=True, text=True, timeout=50)
    return done.returncode, (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]


def find(root: str) -> list[str]:
    """It also clears away the logs of jobs that nothing came back for."""
    for folder in _folders(root):
        with suppress(FileNotFoundError):
            if time.time() - (folder / "lease").stat().st_mtime > _FORGET_S and not _is_kept(folder):
                shutil.rmtree(folder, ignore_errors=True)
    return [folder.stem for folder in _folders(root)]


def start(root: str, part: str, arguments: list[str], order: str, env: dict[str, str], lease_s: float) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the host's Python)
        sys.exit(f"{sys.executable} is Python {sys.version.split()[0]}, and Tensorferry needs 3.11 or later")
    folder = Path(root).expanduser() / part
    folder.mkdir(mode=0o700, parents=True)
    with open(folder / "lease", "wb") as lease, open(folder / "log", "ab") as log:
        fcntl.flock(lease, fcntl.LOCK_EX)
        if os.fork():
            return
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            _keep(folder, Worker([sys.executable, *arguments], order.encode(), env, log), lease_s)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(0)


def _keep(folder: Path, worker: Worker, lease_s: float) -> None:
    status = None
    while status is None and not (folder / "stop").exists():
        with suppress(subprocess.TimeoutExpired):
            status = str(worker.process.wait(_TICK_S))
        if status is None and time.time() - (folder / "lease").stat().st_mtime > lease_s:
            status = "abandoned"
    stop_workers([worker])
    (folder / "status").write_text(status or "")
    if (folder / "stop").exists():
        shutil.rmtree(folder, ignore_errors=True)


def poll(root: str, part: str, offset: int) -> dict[str, Any]:
    """`status` is None while the worker runs."""
    folder, status = Path(root).expanduser() / part, None
    try:
        os.utime(folder / "lease")
        if not _is_kept(folder):  # before the log is read, or its end could be missed
            status = (folder / "status").read_text() if (folder / "status").exists() else "lost"
        with open(folder / "log", "rb") as log:
            log.seek(max(offset, os.fstat(log.fileno()).st_size - _MAX_READ_BYTES))
            return {"status": status, "output": base64.b64encode(log.read()).decode(), "offset": log.tell()}
    except FileNotFoundError:
        return {"status": "", "output": "", "offset": offset}


def remove(root: str, name: str) -> None:
    folders = [folder for folder in _folders(root) if folder.stem == name]
    for folder in folders:
        with suppress(FileNotFoundError):
            (folder / "stop").touch()
    deadline = time.monotonic() + 2 * GRACE_S
    for folder in folders:
        while _is_kept(folder):
            if time.monotonic() > deadline:
                sys.exit("its processes do not stop")
            time.sleep(_TICK_S)
        shutil.rmtree(folder, ignore_errors=True)


def _folders(root: str) -> list[Path]:
    return list(Path(root).expanduser().glob("tf-*.[0-9]*"))


def _is_kept(folder: Path) -> bool:
    try:
        with open(folder / "lease", "rb") as lease:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
