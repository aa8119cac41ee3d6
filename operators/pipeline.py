"""The whole chain from a training run to a published model, as one task group."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import Context, TaskGroup

from tensorferry.errors import RequestError, UsageError
from tensorferry.operators.base import PoolOperator, StageOperator, given
from tensorferry.operators.convert import ConvertCheckpointOperator
from tensorferry.operators.export import ExportModelOperator
from tensorferry.operators.prune import PruneCheckpointsOperator
from tensorferry.operators.publishing import CopyCheckpointOperator, PinCheckpointOperator, PublishCheckpointOperator
from tensorferry.operators.verify import VerifyCheckpointOperator
from tensorferry.stages.requests import UnpinRequest

_CONVERT_FIELDS = set(ConvertCheckpointOperator.template_fields) - set(PoolOperator.template_fields)


class CheckpointPipeline(TaskGroup):
    """What `checkpoint_pipeline` returns."""

    output: Any
    """The result of `publish`: what the pointer says."""


def checkpoint_pipeline(
    *,
    source: Any,
    destination: Any,
    step: Any = None,
    max_age: timedelta | float | str | None = None,
    copy_to: Any = None,
    verify: Mapping[str, Any] | None = None,
    export: Mapping[str, Any] | None = None,
    keep_last: Any = None,
    keep_every: Any = None,
    outlets: Any = None,
    group_id: str = "checkpoint_pipeline",
    **options: Any,
) -> CheckpointPipeline:
    """Pin a step, convert it to ``<destination>/<step>``, verify it, move ``latest.json`` and prune.

    :param source: A training run's folder or one of its steps, as a path or an upstream result.
    :param max_age: Fail if the step was finished longer ago than this.
    :param copy_to: A folder in which to keep a copy of the step while it is needed.
    :param verify: Parameters for `VerifyCheckpointOperator`, such as ``check``.
    :param export: Parameters for `ExportModelOperator`. Its ``destination`` is a root too.
    :param keep_last: With `keep_every`, what pruning leaves in `destination`. Without it nothing is pruned.
    :param outlets: Assets that get an event when the step has been published.
    :param options: Those of a conversion, such as ``to``, ``base`` and ``dtype``, go to that task. The rest, such as
        ``accelerator_conn_id``, ``gcp_conn_id`` and ``retries``, go to every task. See docs/scheduled.md.
    """
    if keep_every is not None and keep_last is None:
        raise UsageError("keep_every was given without keep_last.")
    conversion = {name: value for name, value in options.items() if name in _CONVERT_FIELDS}
    common = {name: value for name, value in options.items() if name not in _CONVERT_FIELDS}
    outer = {"dag": common.pop("dag", None), "parent_group": common.pop("task_group", None)}
    first = {name: common.pop(name) for name in ("trigger_rule",) if name in common}  # later tasks are the gate
    group = CheckpointPipeline(group_id, **{name: value for name, value in outer.items() if value})
    with group:
        common |= {"dag": group.dag, "task_group": group}
        pinned = read = PinCheckpointOperator(
            task_id="pin", source=source, step=step, destination=destination, max_age=max_age, **common, **first
        ).output
        if copy_to is not None:
            read = _CopyAside(
                task_id="copy", pinned=pinned, source=pinned, destination=copy_to, root=destination, **common
            ).output
        converted = _ConvertStep(
            task_id="convert", pinned=pinned, source=read, destination=destination, **conversion, **common
        )
        verified = VerifyCheckpointOperator(task_id="verify", source=converted.output, **common | dict(verify or {}))
        exported = None
        if export is not None:
            exporting = {"item": conversion.get("item")} | common | dict(export)
            exported = _ExportStep(task_id="export", pinned=pinned, source=read, **exporting).output
            verified >> exported
        published = PublishCheckpointOperator(
            task_id="publish",
            source=verified.output,
            destination=destination,
            origin=pinned,
            export=exported,
            outlets=outlets,
            **common,
        )
        if keep_last is not None:
            published >> PruneCheckpointsOperator(
                task_id="prune", root=destination, keep_last=keep_last, keep_every=keep_every, **common
            )
        if copy_to is not None:
            published >> _RemoveCopy(task_id="remove_copy", source=read, **common)
    group.output = published.output
    return group


class _IntoStep(StageOperator):
    """Its `destination` is a root, in which it writes the folder of the pinned step."""

    def __init__(self, *, pinned: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pinned = pinned

    def _fields(self, context: Context) -> dict[str, Any]:
        if not (root := str(given(self.destination) or "").strip()):
            raise RequestError(f"The destination of {self.task_id} must be a path, not {self.destination!r}.")
        return super()._fields(context) | self._place(root.rstrip("/"), self.pinned["step"])

    def _place(self, root: str, step: int) -> dict[str, Any]:
        return {"destination": f"{root}/{step}"}


class _ConvertStep(_IntoStep, ConvertCheckpointOperator):
    custom_operator_name = "ConvertCheckpointOperator"
    template_fields: Sequence[str] = (*ConvertCheckpointOperator.template_fields, "pinned")


class _ExportStep(_IntoStep, ExportModelOperator):
    custom_operator_name = "ExportModelOperator"
    template_fields: Sequence[str] = (*ExportModelOperator.template_fields, "pinned")

    def _place(self, root: str, step: int) -> dict[str, Any]:
        """A SavedModel's destination is a root already, of versions."""
        return {"version": step} if "saved" in str(self.format).lower() else super()._place(root, step)


class _CopyAside(_IntoStep, CopyCheckpointOperator):
    custom_operator_name = "CopyCheckpointOperator"
    template_fields: Sequence[str] = (*CopyCheckpointOperator.template_fields, "pinned", "root")

    def __init__(self, *, root: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = root

    def _place(self, root: str, step: int) -> dict[str, Any]:
        """The copy is deleted afterwards, so it goes where nothing but this pipeline's copy of this step can be."""
        owner = hashlib.sha256(repr([self.dag_id, self.task_id, str(self.root), self.pinned]).encode()).hexdigest()
        return super()._place(f"{root}/pinned-{owner[:12]}", step)


class _RemoveCopy(PoolOperator):
    custom_operator_name = "RemoveCopy"
    request_type = UnpinRequest
    template_fields: Sequence[str] = (*PoolOperator.template_fields, "source")

    def __init__(self, *, source: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source = source
