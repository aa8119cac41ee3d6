"""The operator that lets only a sound checkpoint through."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from tensorferry.errors import UsageError, VerificationError
from tensorferry.operators.base import PoolOperator
from tensorferry.stages import requests
from tensorferry.types import Result


class VerifyCheckpointOperator(PoolOperator):
    """Read all of a checkpoint on a pool, and fail if it is damaged or holds NaN or infinity. See docs/operators.md.

    :param source: A path, or an upstream operator's result. So is `reference`.
    :param reference: A checkpoint that it must equal, bit for bit or within `atol`.
    :param check: The import path of ``check(uri, **arguments)``, which fails by an assertion or by returning False.
    """

    request_type = requests.GateRequest
    result_fields = ("source", "reference")
    template_fields: Sequence[str] = (
        *PoolOperator.template_fields,
        *("source", "step", "item", "select", "allow_non_finite", "reference", "atol", "check", "arguments"),
        *("memory", "scratch"),
    )

    def __init__(
        self,
        *,
        source: Any,
        step: int | str | None = None,
        item: str | None = None,
        select: str | Sequence[str] | None = None,
        allow_non_finite: bool | str = False,
        reference: Any = None,
        atol: float | str | None = None,
        check: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        memory: int | str | None = None,
        scratch: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.step = step
        self.item = item
        self.select = select
        self.allow_non_finite = allow_non_finite
        self.reference = reference
        self.atol = atol
        self.check = check
        self.arguments = arguments
        self.memory = memory
        self.scratch = scratch

    def finish(self, context: Context, result: Result) -> Result:
        if not result["ok"]:
            raise VerificationError(f"{result['uri']} did not pass. {' '.join(result['failures'])}")
        if result["step"] is None and isinstance(self.source, Mapping):  # a Hugging Face folder does not know its step
            result = result | {"step": self.source.get("step")}
        return super().finish(context, result)

    def _request(self, context: Context) -> Any:
        if (check := self._given("check")) is None:
            if self._given("arguments"):
                raise UsageError("arguments was given without check.")
            return super()._request(context)
        if not isinstance(check, str):
            raise UsageError("check must be an import path, package.module:function, since it runs on the pool.")
        fields = self._fields(context) | {"function": check, "arguments": self._given("arguments")}
        return requests.build(requests.CheckRequest, **fields)
