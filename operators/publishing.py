"""The operators around a conversion in a pipeline: choose a step, copy it aside, and move the pointer."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from tensorferry.operators.base import PoolOperator, StageOperator
from tensorferry.stages.requests import CopyRequest, PinRequest, PointerRequest
from tensorferry.types import Result


class PinCheckpointOperator(PoolOperator):
    """Return a run's latest finished step. Tasks that take the result keep that step, however often they are retried.

    :param source: A training run's folder or one of its steps, as a path or an upstream result.
    :param destination: A root with a ``latest.json``. The task skips if that has published the step.
    :param max_age: Fail if the step was finished longer ago: a timedelta, seconds, or text such as ``36h``.
    """

    request_type = PinRequest
    template_fields: Sequence[str] = (*PoolOperator.template_fields, "source", "step", "destination", "max_age")

    def __init__(
        self,
        *,
        source: Any,
        step: int | str | None = None,
        destination: Any = None,
        max_age: timedelta | float | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.step = step
        self.destination = destination
        self.max_age = max_age

    def finish(self, context: Context, result: Result) -> Result:
        if result["published"]:
            raise AirflowSkipException(f"Step {result['step']} is already published in {self.destination}.")
        self.log.info("Pinned %s", result["uri"])
        return super().finish(context, {name: value for name, value in result.items() if name != "published"})

    def _fields(self, context: Context) -> dict[str, Any]:
        fields = super()._fields(context)
        return fields | {"max_age": self.max_age.total_seconds()} if isinstance(self.max_age, timedelta) else fields

    def _lineage(self, fields: dict[str, Any], result: Result) -> tuple[list[Any], list[Any]]:
        return [result.get("uri", fields["source"])], []


class CopyCheckpointOperator(StageOperator):
    """Copy one checkpoint's files as they are, all or nothing. Between buckets, no byte passes through the pool.

    :param source: A path, or an upstream operator's result. Of a root, the latest step or `step` is copied.
    """

    request_type = CopyRequest
    template_fields: Sequence[str] = (*StageOperator.template_fields, "source", "step")

    def __init__(self, *, source: Any, step: int | str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.step = step


class PublishCheckpointOperator(PoolOperator):
    """Point ``<destination>/latest.json`` at a checkpoint, atomically. It returns what the pointer then says.

    :param source: A checkpoint in ``<destination>/<step>``, as a path or an upstream result.
    :param origin: The result of `PinCheckpointOperator`, by which that can tell that its step is published.
    :param export: An exported model to name beside the checkpoint, as a path or an upstream result.
    :param rollback: Let the pointer move to an earlier step.
    """

    request_type = PointerRequest
    result_fields = ("source", "export")
    template_fields: Sequence[str] = (
        *PoolOperator.template_fields,
        *("source", "destination", "origin", "export", "rollback"),
    )

    def __init__(
        self,
        *,
        source: Any,
        destination: Any,
        origin: Any = None,
        export: Any = None,
        rollback: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.destination = destination
        self.origin = origin
        self.export = export
        self.rollback = rollback

    def _lineage(self, fields: dict[str, Any], result: Result) -> tuple[list[Any], list[Any]]:
        return [fields["source"], fields["export"]], [result.get("pointer")]
