"""The sensor that waits for a finished checkpoint."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec
from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue, conf

from tensorferry.hooks.awaited import Awaited
from tensorferry.hooks.job import error_named
from tensorferry.operators import lineage
from tensorferry.operators.base import PoolOperator, failing_for_good, given, path_of
from tensorferry.plugin.reporting import Draft, ReportLink, reporting
from tensorferry.stages import requests
from tensorferry.types import Result


class CheckpointSensor(BaseSensorOperator):
    """Wait for a finished checkpoint, whoever writes it, and return its `uri`, `step` and `finished_at`.

    :param source: A run's folder, a step, an item, a Hugging Face folder or a file. The worker must see it, and
        with `deferrable` the triggerer too.
    :param step: Wait for this step.
    :param min_step: Wait for this step or any later one. The newest is returned.
    :param gcp_conn_id: The identity for ``gs://`` paths. None means the default credentials.
    :param deferrable: Wait in the triggerer, and free the worker's slot.
    """

    template_fields: Sequence[str] = Awaited.__struct_fields__
    operator_extra_links = (ReportLink(),)
    ui_color = PoolOperator.ui_color

    def __init__(
        self,
        *,
        source: Any,
        step: int | str | None = None,
        min_step: int | str | None = None,
        gcp_conn_id: str | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.step = step
        self.min_step = min_step
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain
        self.deferrable = deferrable

    def poke(self, context: Context) -> PokeReturnValue:
        with failing_for_good():
            found = self._awaited().look(self.log)
        return PokeReturnValue(found is not None, found)

    def execute(self, context: Context) -> Result:
        with reporting(context) as report:
            if not self.deferrable:
                return self._finish(context, report, super().execute(context))
            if found := self.poke(context).xcom_value:
                return self._finish(context, report, found)
        from tensorferry.hooks.new_checkpoint import CheckpointTrigger

        trigger = CheckpointTrigger(msgspec.to_builtins(self._awaited()), self.poke_interval)
        timeout = min(timedelta(seconds=self.timeout), self.execution_timeout or timedelta.max)
        self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Result:
        with failing_for_good(), reporting(context) as report:
            if "error" in event:
                raise error_named(**event["error"])
            return self._finish(context, report, event["result"])

    def get_openlineage_facets_on_start(self) -> Any:
        return lineage.datasets([self._awaited().source], [])

    def _finish(self, context: Context, report: Draft, found: Any) -> Result:
        report.result = found
        lineage.describe_events(self.outlets, context, found)
        return found

    def _awaited(self) -> Awaited:
        fields = {name: given(getattr(self, name)) for name in Awaited.__struct_fields__}
        return requests.build(Awaited, **fields | {"source": path_of(fields["source"], "source")})
