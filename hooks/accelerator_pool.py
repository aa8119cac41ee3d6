"""Run a stage where a connection says."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from airflow.sdk import BaseHook

from tensorferry import errors
from tensorferry.errors import RequestError, StageError
from tensorferry.hooks.local_pool import LocalProcess
from tensorferry.stages.requests import Request
from tensorferry.types import Result
from tensorferry.units import format_size


class _PoolSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The connection's extras."""

    kind: Literal["local"] = "local"
    python: str | None = None
    env: dict[str, str] = {}


class AcceleratorPoolHook(BaseHook):
    """Runs a stage in a fresh process on this machine, and relays its log and progress to the task log.

    :param accelerator_conn_id: An ``accelerator_pool`` connection. None means the Airflow worker's own interpreter.
    """

    conn_name_attr = "accelerator_conn_id"
    default_conn_name = "accelerator_pool_default"
    conn_type = "accelerator_pool"
    hook_name = "Accelerator pool"

    def __init__(self, accelerator_conn_id: str | None = None) -> None:
        super().__init__()
        self.accelerator_conn_id = accelerator_conn_id
        self._process: LocalProcess | None = None

    def run(self, request: Request, *, env: Mapping[str, str] | None = None, python_path: Sequence[str] = ()) -> Result:
        """The stage's result. If it fails, its own error is raised here.

        :param env: Variables to set in the process, over the connection's.
        :param python_path: Folders in which to look for the request's function, after the installed packages.
        """
        settings = self._settings()
        inherited = [] if settings.python else sys.path  # it has the DAG bundle and the plugins folder
        job = msgspec.json.encode({"request": request, "python_path": [*python_path, *inherited]})
        outcome: dict[str, Any] = {}
        with LocalProcess(settings.python or sys.executable, job, settings.env | dict(env or {})) as process:
            self._process = process
            for event in process.events():
                if "log" in event:
                    self.log.info("%s", event["log"])
                elif "progress" in event:
                    done, total = event["progress"]
                    self.log.info("Progress: %d%% of %s", 100 * done // total if total else 100, format_size(total))
                else:
                    outcome = event
        if "result" in outcome:
            return dict(outcome["result"])
        if "error" in outcome:
            raise getattr(errors, outcome["error"]["type"], StageError)(outcome["error"]["message"])
        raise StageError(f"The stage's process {process.ending()} before it gave a result.")

    def cancel(self) -> None:
        """Stop the running stage and everything that it started."""
        if self._process is not None:
            self._process.stop()

    def _settings(self) -> _PoolSettings:
        if self.accelerator_conn_id is None:
            return _PoolSettings()
        connection = self.get_connection(self.accelerator_conn_id)
        where = f"The connection {self.accelerator_conn_id!r}"
        if connection.conn_type != self.conn_type:
            raise RequestError(f"{where} must have the type {self.conn_type}, not {connection.conn_type}.")
        try:
            return msgspec.convert(connection.extra_dejson, _PoolSettings)
        except msgspec.ValidationError as error:
            raise RequestError(f"{where} has invalid extras: {error}.") from None
