"""The operator that saves what a function returns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from tensorferry.operators.base import StageOperator
from tensorferry.stages.requests import SaveRequest


class SaveCheckpointOperator(StageOperator):
    """Call a function on a pool, and save the pytree that it returns.

    A retry does not call the function again if an earlier try of the same task instance committed the checkpoint.

    :param function: An import path, ``package.module:name``. The module is installed, or lies beside the DAG.
    :param arguments: Its keyword arguments, as JSON values.
    :param step: Save to ``<destination>/<step>/<item>``, as Orbax's CheckpointManager does.
    :param item: The item's name within the step.
    :param metadata: A JSON object to store with the checkpoint.
    """

    request_type = SaveRequest
    template_fields: Sequence[str] = (
        *StageOperator.template_fields,
        "function",
        "arguments",
        "step",
        "item",
        "metadata",
    )

    def __init__(
        self,
        *,
        function: str,
        arguments: Mapping[str, Any] | None = None,
        step: int | str | None = None,
        item: str = "default",
        metadata: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.function = function
        self.arguments = arguments
        self.step = step
        self.item = item
        self.metadata = metadata

    def _fields(self, context: Context) -> dict[str, Any]:
        fields = super()._fields(context)
        if (instance := context.get("ti")) is None:
            return fields
        identity = [instance.dag_id, instance.run_id, instance.task_id, instance.map_index]
        return fields | {
            "task": json.dumps(identity),
            "attempt": instance.try_number,
            "retry_limit": instance.max_tries,
        }
