"""Processes on the Airflow worker's machine. They cannot outlive the task."""

import os
import selectors
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensorferry import __version__
from tensorferry.errors import RequestError
from tensorferry.hooks import keeper
from tensorferry.hooks.pool import VERSION_ARGUMENTS, WORKER_ARGUMENTS, Ending, Launch, Pool, Report, require_worker
from tensorferry.hooks.pool_settings import PoolSettings
from tensorferry.stages.worker import COORDINATOR_VARIABLE, INDEX_VARIABLE

_WAIT_S = 0.05
_EXIT_WAIT_S = 0.002  # a process closes its output just before it can be waited for
_READ_BYTES = 1 << 20  # a full pipe, at Linux's largest size


class LocalPool(Pool):
    is_remote = False

    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        self._python = os.path.expanduser(settings.python) or sys.executable
        self._workers: list[keeper.Worker] = []
        self._pipes = selectors.PollSelector()

    def size(self) -> int:
        return self.settings.processes or 1

    def find(self, prefix: str) -> list[str]:
        return []

    def start(self, name: str, launch: Launch) -> None:
        coordinator = f"127.0.0.1:{keeper.free_port()}" if launch.host_count > 1 else ""
        for index in range(launch.host_count):
            place = {INDEX_VARIABLE: str(index), COORDINATOR_VARIABLE: coordinator}
            if coordinator:
                place["JAX_LOCAL_DEVICE_IDS"] = str(index)  # or each process would claim every GPU
            with self._starting():
                command = [self._python, *WORKER_ARGUMENTS]
                self._workers.append(
                    worker := keeper.Worker(command, launch.order, {**launch.env, **place}, subprocess.PIPE)
                )
            assert worker.process.stdout
            self._pipes.register(worker.process.stdout, selectors.EVENT_READ, index)

    def poll(self, name: str, host_count: int) -> list[Report]:
        """Waits a moment for output."""
        statuses = [worker.process.poll() for worker in self._workers]  # first, or the last output could be missed
        outputs = [b""] * host_count
        for key, _ in self._pipes.select(_WAIT_S if self._pipes.get_map() else _EXIT_WAIT_S):
            outputs[key.data] = os.read(key.fd, _READ_BYTES)
            if not outputs[key.data]:
                self._pipes.unregister(key.fileobj)
        return [
            Report(output, None if status is None else Ending.of_status(status))
            for output, status in zip(outputs, statuses, strict=True)
        ]

    def remove(self, name: str) -> None:
        keeper.stop_workers(self._workers)
        for worker in self._workers:
            assert worker.process.stdout
            worker.process.stdout.close()
        self._workers, self._pipes = [], selectors.PollSelector()

    def check(self) -> str:
        with self._starting():
            require_worker(*keeper.run_python(VERSION_ARGUMENTS, self.settings.env, self._python), self._python)
        return f"{self._python} has Tensorferry {__version__}."

    def close(self) -> None:
        self.remove("")

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RequestError(f"Cannot start the pool's Python, {self._python}: {error.strerror}.") from None
