"""What the operators share: build a request from the rendered fields, and run it on a pool."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from tensorferry.errors import RequestError, TensorferryError
from tensorferry.hooks import AcceleratorPoolHook
from tensorferry.stages import requests
from tensorferry.types import Result


class StageOperator(BaseOperator):
    """Each field of `request_type` is taken from the attribute of that name.

    :param destination: The folder to write.
    :param overwrite: Replace a checkpoint that is already there, once the new one is complete.
    :param accelerator_conn_id: The pool to run on. None means a fresh process on the Airflow worker.
    :param gcp_conn_id: The identity for ``gs://`` paths. This version refuses such paths, and does not read it.
    :param env: Environment variables for the stage's process.
    """

    request_type: ClassVar[type[requests.Request]]
    template_fields: Sequence[str] = ("destination", "overwrite", "accelerator_conn_id", "env")
    ui_color = "#d7ecf5"

    def __init__(
        self,
        *,
        destination: Any,
        overwrite: bool | str = False,
        accelerator_conn_id: str | None = None,
        gcp_conn_id: str | None = None,
        env: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.destination = destination
        self.overwrite = overwrite
        self.accelerator_conn_id = accelerator_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.env = env
        self._hook: AcceleratorPoolHook | None = None

    def execute(self, context: Context) -> Result:
        self._hook = AcceleratorPoolHook(self.accelerator_conn_id or None)
        dag_folder = [str(Path(self.dag.fileloc).parent)] if self.has_dag() and self.dag.fileloc else []
        try:
            request = requests.build(self.request_type, **self._fields(context))
            result = self._hook.run(request, env=self._environment(), python_path=dag_folder)
        except TensorferryError as error:
            if error.retryable:
                raise
            raise AirflowFailException(str(error)) from error  # another try would fail in the same way
        for note in result.get("notes", ()):
            self.log.info("%s", note)
        return result

    def on_kill(self) -> None:
        if self._hook is not None:
            self._hook.cancel()

    def _fields(self, context: Context) -> dict[str, Any]:
        fields = {
            name: getattr(self, name) for name in self.request_type.__struct_fields__ if name in self.template_fields
        }
        for name in ("source", "base", "lora"):
            if isinstance(result := fields.get(name), Mapping):
                if "uri" not in result:
                    raise RequestError(f"{name} must be a path or an upstream result with a 'uri', not {result!r}.")
                fields[name] = result["uri"]
        # An optional Param that is left empty renders as one of these.
        required = ("source", "destination", "function")
        return {name: value for name, value in fields.items() if name in required or value not in ("", "None")}

    def _environment(self) -> dict[str, str]:
        return {name: str(value) for name, value in (self.env or {}).items()}
