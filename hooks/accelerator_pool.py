"""Run a stage where a connection says."""

import hashlib
import importlib
import re
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
from airflow.sdk import BaseHook

from tensorferry.errors import RequestError, StageError, TensorferryError
from tensorferry.hooks import pool_settings, shipping
from tensorferry.hooks.job import Job
from tensorferry.hooks.pool import Launch, Pool
from tensorferry.stages.worker import STAGES, Order, is_pathways
from tensorferry.storage.identity import Identity
from tensorferry.types import PathLike, Result

_POOLS = {"local": "LocalPool", "ssh": "SSHPool", "kubernetes": "KubernetesPool"}
_NAP_S = 0.1  # how soon a wait notices `cancel`


class AcceleratorPoolHook(BaseHook):
    """Runs a stage on a pool, and relays its log and progress to the task log. See docs/pools.md.

    :param accelerator_conn_id: An ``accelerator_pool`` connection. None means the Airflow worker's own interpreter.
    :param overrides: Values to use in place of the connection's extras of the same names.
    """

    conn_name_attr = "accelerator_conn_id"
    default_conn_name = "accelerator_pool_default"
    conn_type = "accelerator_pool"
    hook_name = "Accelerator pool"

    def __init__(self, accelerator_conn_id: str | None = None, *, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.accelerator_conn_id = accelerator_conn_id
        self.overrides = dict(overrides or {})
        self.is_cancelled = False

    @cached_property
    def pool(self) -> Pool:
        settings = pool_settings.PoolSettings()
        if self.accelerator_conn_id is not None:
            connection = self.get_connection(self.accelerator_conn_id)
            where = f"The connection {self.accelerator_conn_id!r}"
            if (connection.conn_type or "").replace("-", "_") != self.conn_type:
                raise RequestError(f"{where} must have the type {self.conn_type}, not {connection.conn_type}.")
            # Not `extra_dejson`, which takes damaged extras for none, and so for this machine.
            settings = pool_settings.parse(connection.extra, where)
        try:
            module = importlib.import_module(f"tensorferry.hooks.{settings.kind}_pool")
        except ModuleNotFoundError as error:
            raise RequestError(f"{error}. Install tensorferry[{settings.kind}] in Airflow.") from None
        return getattr(module, _POOLS[settings.kind])(msgspec.structs.replace(settings, **self.overrides))

    def run(self, request: msgspec.Struct, **options: Any) -> Result:
        """The stage's result. If it fails, its own error is raised here. The options are those of `submit`."""
        try:
            return self.wait(self.submit(request, **options))
        finally:
            self.close()

    def submit(
        self,
        request: msgspec.Struct,
        *,
        env: Mapping[str, str] | None = None,
        python_path: Sequence[str] = (),
        code: Sequence[PathLike] | None = None,
        identity: Identity | None = None,
        workers: int = 1,
        owner: str | None = None,
        generation: int = 0,
    ) -> Job:
        """Start the stage, or find it running.

        :param env: Variables to set in the stage's processes, over the connection's.
        :param python_path: Folders on this machine in which to look for the request's function.
        :param code: Files and folders to ship. Default: for a remote pool, what the functions need of `python_path`.
        :param identity: Who the stage is to Google. Default: each host's own credentials.
        :param workers: How many hosts share a conversion.
        :param owner: Names the caller across its tries. Its job for the same request and `generation` is taken up
            again unless it has failed, and its other jobs are removed.
        """
        pool, fields = self.pool, msgspec.to_builtins(request)
        stage = STAGES[fields["stage"]]
        if workers < 1 or (workers > 1 and stage.hosts != "split"):
            raise RequestError(f"workers must be 1, or more for a conversion, not {workers}.")
        env = pool.settings.env | dict(env or {})
        if is_pathways(env):
            stage = stage._replace(accelerator=False, hosts="one")
        host_count = pool.size() if stage.hosts == "all" else workers
        if unfit := [name for name, value in env.items() if not name or "=" in name or "\0" in name + value]:
            raise RequestError(f"The environment variable {unfit[0].partition('=')[0]!r} has a bad name or value.")

        prefix = _prefix(owner or secrets.token_hex(8))
        same_work = f"{prefix}-{_digest([fields | {'attempt': 0}, host_count, generation, self.overrides], 6)}"
        if found := self._take_up(prefix, same_work, host_count):
            return found

        is_implied = code is None and pool.is_remote
        inherited = [] if pool.settings.python else sys.path  # it has the DAG bundle and the plugins folder
        order = Order(
            stage=fields["stage"],
            fields=fields,
            identity=identity,
            python_path=[] if pool.is_remote else [*python_path, *inherited],
            code=shipping.pack_needed(fields, python_path) if is_implied else shipping.pack(code or []),
            code_comes_first=not is_implied,
            host_count=host_count,
            token=secrets.token_hex(16),
        )
        job = self.job(same_work + secrets.token_hex(2), host_count)
        if pool.is_remote:
            self.log.info("Starting the job %s on %d host(s)", job.name, host_count)
        try:
            pool.start(job.name, Launch(stage, host_count, msgspec.json.encode(order), env))
        except BaseException:
            job.remove()
            raise
        return job

    def wait(self, job: Job) -> Result:
        """Follow the job to its end. However this returns or raises, the job is removed."""
        try:
            while (result := job.poll()) is None:
                next_look = time.monotonic() + (self.pool.settings.poll_interval if self.pool.is_remote else 0)
                while not self.is_cancelled and time.monotonic() < next_look:
                    time.sleep(_NAP_S)
                if self.is_cancelled:
                    raise StageError("The stage was stopped before it gave a result.")
            return result
        finally:
            job.remove()

    def cancel(self) -> None:
        """Make `wait` remove the job and raise. It only sets a flag, so a signal handler may call it."""
        self.is_cancelled = True

    def job(self, name: str, host_count: int) -> Job:
        return Job(self.pool, name, host_count, self.log)

    def remove_jobs(self, owner: str) -> None:
        for name in self.pool.find(_prefix(owner)):
            self.pool.remove(name)

    def close(self) -> None:
        if "pool" in self.__dict__:
            self.pool.close()

    def test_connection(self) -> tuple[bool, str]:
        try:
            return True, self.pool.check()
        except Exception as error:
            return False, str(error)
        finally:
            self.close()

    def _take_up(self, prefix: str, same_work: str, host_count: int) -> Job | None:
        kept = None
        for name in self.pool.find(prefix):
            if kept is None and name.startswith(same_work):
                try:
                    (job := self.job(name, host_count)).poll()
                except TensorferryError as error:
                    self.log.info("An earlier try's job has failed. %s", error)
                else:
                    self.log.info("Re-attached to the job %s", name)
                    kept = job
                    continue
            self.log.info("Removing the earlier job %s", name)
            self.pool.remove(name)
        return kept


def _prefix(owner: str) -> str:
    """With the rest of a job's name and a pod's index, it fits a DNS label."""
    words = re.sub(r"[^a-z0-9]+", "-", owner.partition("\n")[0].lower())[:24].strip("-")
    return "-".join(filter(None, ["tf", words, _digest(owner, 12)]))


def _digest(value: Any, length: int) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:length]
