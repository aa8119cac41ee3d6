"""What the operators share: build a request from the rendered fields, and run it on a pool."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from airflow.sdk import BaseOperator, Context, conf
from airflow.sdk.exceptions import AirflowFailException

from tensorferry.errors import RequestError, TensorferryError
from tensorferry.hooks.accelerator_pool import AcceleratorPoolHook
from tensorferry.hooks.google_connection import identity_of
from tensorferry.hooks.job import error_named
from tensorferry.operators import lineage
from tensorferry.plugin.reporting import ReportLink, reporting
from tensorferry.stages import requests
from tensorferry.types import PathLike, Result

_POD_FIELDS = ("image", "cpu", "host_memory", "scratch_disk")


def given(value: Any) -> Any:
    """An optional Param that is left empty renders as one of these."""
    return None if value in ("", "None") else value


def path_of(value: Any, name: str) -> Any:
    """A field takes a path, or an upstream result."""
    if not isinstance(value, Mapping):
        return value
    if "uri" not in value:
        raise RequestError(f"{name} must be a path or an upstream result with a 'uri', not {value!r}.")
    return value["uri"]


@contextmanager
def failing_for_good() -> Iterator[None]:
    """Fail the task with no retry, if another try would fail in the same way."""
    try:
        yield
    except TensorferryError as error:
        if error.retryable:
            raise
        raise AirflowFailException(str(error)) from error


class PoolOperator(BaseOperator):
    """Runs a stage. Each field of `request_type` is taken from the template field of that name.

    :param accelerator_conn_id: The pool to run on. None means a fresh process on the Airflow worker.
    :param gcp_conn_id: The identity for ``gs://`` paths. None means the default credentials where the stage runs.
    :param impersonation_chain: A service account to act as, or a chain that ends in one.
    :param env: Environment variables for the stage's processes.
    :param code: Files and folders to ship to the pool, relative to the DAG's file. See docs/pools.md.
    :param deferrable: Free the worker's slot while a remote pool runs the stage. A local pool never defers.
    :param image: On Kubernetes, replaces the connection's. So do `cpu`, `host_memory` and `scratch_disk`.
    """

    request_type: ClassVar[type[Any]]
    result_fields: ClassVar[Sequence[str]] = ("source", "base", "lora")
    """The fields that take an upstream result in place of a path."""
    template_fields: Sequence[str] = (
        *("accelerator_conn_id", "gcp_conn_id", "impersonation_chain", "env", "code"),
        *_POD_FIELDS,
    )
    operator_extra_links = (ReportLink(),)
    ui_color = "#d7ecf5"

    def __init__(
        self,
        *,
        accelerator_conn_id: str | None = None,
        gcp_conn_id: str | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        code: PathLike | Sequence[PathLike] | None = None,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        image: str | None = None,
        cpu: float | str | None = None,
        host_memory: int | str | None = None,
        scratch_disk: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.accelerator_conn_id = accelerator_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain
        self.env = env
        self.code = code
        self.deferrable = deferrable
        self.image = image
        self.cpu = cpu
        self.host_memory = host_memory
        self.scratch_disk = scratch_disk
        self._hook: AcceleratorPoolHook | None = None
        self._result: Result = {}

    def execute(self, context: Context) -> Result:
        deadline = time.time() + self.execution_timeout.total_seconds() if self.execution_timeout else None
        with self._pool() as hook, reporting(context) as report:
            instance, conn_id, chain = context.get("ti"), self._given("gcp_conn_id"), self._given("impersonation_chain")
            job = hook.submit(
                self._request(context),
                env=self._environment(),
                python_path=[str(folder) for folder in self._dag_folders()],
                code=self._code(),
                identity=identity_of(conn_id, chain) if conn_id or chain else None,
                workers=self._workers(),
                owner=self._owner(context),
                generation=instance.max_tries if instance else 0,  # rises when a person clears the task
            )
            if self.deferrable and job.pool.is_remote and not hook.is_cancelled:
                self._defer(job.name, job.host_count, deadline)
            report.details = job.report  # it fills while the job is followed
            report.result = hook.wait(job)
            return self.finish(context, dict(report.result))

    def execute_complete(
        self, context: Context, event: dict[str, Any], job: str, host_count: int, deadline: float | None
    ) -> Result:
        if event["job"] != job:  # SQLite reuses ids, so the trigger of a cleared try can be taken for this try's
            self._defer(job, host_count, deadline)
        with self._pool() as hook, reporting(context) as report:
            report.result, report.details = event.get("result"), event.get("report", ())
            hook.job(job, host_count).remove()
            if "error" in event:
                raise error_named(**event["error"])
            return self.finish(context, dict(event["result"]))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method == "__fail__" and (owner := self._owner(context)):  # the trigger timed out or broke
            with self._pool() as hook:
                hook.remove_jobs(owner)
        return super().resume_execution(next_method, next_kwargs, context)

    def finish(self, context: Context, result: Result) -> Result:
        """Every result passes through here on its way to XCom, whether or not the task was deferred."""
        for note in result.get("notes", ()):
            self.log.info("%s", note)
        self._result = result
        lineage.describe_events(self.outlets, context, result)
        return result

    def get_openlineage_facets_on_start(self) -> Any:
        return self.get_openlineage_facets_on_complete(None)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return lineage.datasets(*self._lineage(self._fields(Context()), self._result))

    def on_kill(self) -> None:
        if self._hook is not None:
            self._hook.cancel()

    def _defer(self, job: str, host_count: int, deadline: float | None) -> NoReturn:
        """Airflow does not apply `execution_timeout` to a deferred task, so the trigger is given what is left of it."""
        from tensorferry.hooks.stage_trigger import StageTrigger

        self.defer(
            trigger=StageTrigger(self.accelerator_conn_id or "", job, host_count),
            method_name="execute_complete",
            kwargs={"job": job, "host_count": host_count, "deadline": deadline},
            timeout=None if deadline is None else timedelta(seconds=max(deadline - time.time(), 1)),
        )

    @contextmanager
    def _pool(self) -> Iterator[AcceleratorPoolHook]:
        overrides = {name: str(value).strip() for name in _POD_FIELDS if (value := self._given(name))}
        self._hook = AcceleratorPoolHook(self._given("accelerator_conn_id"), overrides=overrides)
        try:
            with failing_for_good():
                yield self._hook
        finally:
            self._hook.close()
            self._hook = None

    def _given(self, name: str) -> Any:
        return given(getattr(self, name))

    def _request(self, context: Context) -> Any:
        return requests.build(self.request_type, **self._fields(context))

    def _lineage(self, fields: dict[str, Any], result: Result) -> tuple[list[Any], list[Any]]:
        """The paths that are read, and those that are written. The result, once there is one, names the step."""
        read = [fields.get(name) for name in self.result_fields if name != "source"]
        if "destination" not in fields:
            return [result.get("uri", fields.get("source")), *read], []
        return [result.get("source", fields.get("source")), *read], [result.get("uri", fields["destination"])]

    def _fields(self, context: Context) -> dict[str, Any]:
        required = ("source", "destination", "function")
        fields = {
            name: getattr(self, name) if name in required else self._given(name)
            for name in self.request_type.__struct_fields__
            if name in self.template_fields
        }
        for name in self.result_fields:
            if name in fields:
                fields[name] = path_of(fields[name], name)
        return fields

    def _environment(self) -> dict[str, str]:
        return {name: str(value) for name, value in (self.env or {}).items()}

    def _workers(self) -> int:
        return 1

    def _dag_folders(self) -> list[Path]:
        """Where a function that is not installed may be: beside the DAG's file, or at the root of its bundle."""
        if not (self.has_dag() and self.dag.fileloc):
            return []
        parents = Path(self.dag.fileloc).absolute().parents
        depth = len(Path(self.dag.relative_fileloc or "file").parts)
        return list(dict.fromkeys([parents[0], parents[min(depth, len(parents)) - 1]]))

    def _code(self) -> list[Path] | None:
        if (code := self._given("code")) is None:
            return None
        paths = [code] if isinstance(code, str | os.PathLike) else code
        return [Path(*self._dag_folders()[:1], os.path.expanduser(path)) for path in paths]

    def _owner(self, context: Context) -> str | None:
        """It has the destination, as two Airflows may run one DAG on one pool. Its first line names the job."""
        if (instance := context.get("ti")) is None:
            return None
        place = self._fields(context)
        identity = [instance.dag_id, instance.run_id, instance.map_index, place.get("destination", place.get("source"))]
        return f"{instance.task_id}\n{json.dumps(identity, default=str)}"


class StageOperator(PoolOperator):
    """Runs a stage that writes.

    :param destination: The folder to write.
    :param overwrite: Replace a checkpoint that is already there, once the new one is complete.
    """

    template_fields: Sequence[str] = ("destination", "overwrite", *PoolOperator.template_fields)

    def __init__(self, *, destination: Any, overwrite: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.destination = destination
        self.overwrite = overwrite
