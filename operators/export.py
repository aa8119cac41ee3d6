"""The operator that exports a model for serving."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry.operators.base import StageOperator
from tensorferry.stages.requests import ExportRequest


class ExportModelOperator(StageOperator):
    """Run `tensorferry.export` on a pool. The parameters are that function's: see docs/export.md.

    :param source: A path, or an upstream operator's result.
    :param function: The import path of ``function(tree, *inputs, **arguments)``.
    :param inputs: One description for each input, such as ``"int32[batch, 128]"``.
    """

    request_type = ExportRequest
    template_fields: Sequence[str] = (
        *StageOperator.template_fields,
        *(
            "source",
            "function",
            "inputs",
            "arguments",
            "platforms",
            "step",
            "item",
            "select",
            "dtype",
            "memory",
            "scratch",
        ),
    )

    def __init__(
        self,
        *,
        source: Any,
        function: str,
        inputs: Sequence[Any],
        arguments: Mapping[str, Any] | None = None,
        platforms: Sequence[str] | None = None,
        step: int | str | None = None,
        item: str | None = None,
        select: str | Sequence[str] | None = None,
        dtype: str | None = None,
        memory: int | str | None = None,
        scratch: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.function = function
        self.inputs = inputs
        self.arguments = arguments
        self.platforms = platforms
        self.step = step
        self.item = item
        self.select = select
        self.dtype = dtype
        self.memory = memory
        self.scratch = scratch
