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
    :param preprocessors: Import paths, or dicts of ``function`` and ``arguments``. So are ``postprocessors``.
    :param format: ``stablehlo`` or ``saved_model``.
    """

    request_type = ExportRequest
    template_fields: Sequence[str] = (
        *StageOperator.template_fields,
        *("source", "step", "item", "select", "dtype", "memory", "scratch"),
        *("function", "inputs", "arguments", "preprocessors", "postprocessors", "constraints", "examples"),
        *("signatures", "format", "platforms", "mesh", "shardings", "version", "validate", "atol"),
    )

    def __init__(
        self,
        *,
        source: Any,
        function: str | None = None,
        inputs: Any = None,
        arguments: Mapping[str, Any] | None = None,
        preprocessors: Any = None,
        postprocessors: Any = None,
        constraints: str | Sequence[str] | None = None,
        examples: Any = None,
        signatures: str | Mapping[str, Mapping[str, Any]] | None = None,
        format: str | None = None,
        platforms: str | Sequence[str] | None = None,
        mesh: str | Mapping[str, int] | None = None,
        shardings: Mapping[str, Any] | None = None,
        version: int | str | None = None,
        validate: bool | str = True,
        atol: float | str | None = None,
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
        self.preprocessors = preprocessors
        self.postprocessors = postprocessors
        self.constraints = constraints
        self.examples = examples
        self.signatures = signatures
        self.format = format
        self.platforms = platforms
        self.mesh = mesh
        self.shardings = shardings
        self.version = version
        self.validate = validate
        self.atol = atol
        self.step = step
        self.item = item
        self.select = select
        self.dtype = dtype
        self.memory = memory
        self.scratch = scratch
