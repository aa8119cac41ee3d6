"""`@task.save_checkpoint`: run the decorated function on a pool, and save the pytree that it returns."""

import hashlib
import inspect
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from airflow.sdk import Context
from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from tensorferry.errors import RequestError
from tensorferry.hooks.standalone import module_for
from tensorferry.operators.base import failing_for_good
from tensorferry.operators.save import SaveCheckpointOperator
from tensorferry.types import Result


class _SaveDecoratedOperator(DecoratedOperator, SaveCheckpointOperator):
    custom_operator_name = "@task.save_checkpoint"
    template_fields: Sequence[str] = (*SaveCheckpointOperator.template_fields, *DecoratedOperator.template_fields)

    def __init__(self, *, python_callable: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(python_callable=python_callable, function=python_callable.__name__, **kwargs)
        self._module: Path | None = None

    def execute(self, context: Context) -> Result:
        with failing_for_good(), tempfile.TemporaryDirectory(prefix="tensorferry-task-") as folder:
            name, source = self.python_callable.__name__, module_for(self.python_callable)
            # The name follows the code, so that a retry does not take a checkpoint that other code made for its own.
            self._module = Path(folder, f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py")
            self._module.write_text(source, encoding="utf-8")
            self.function, self.arguments = f"{self._module.stem}:{name}", self._arguments(context)
            return super().execute(context)

    def _arguments(self, context: Context) -> dict[str, Any]:
        """By name. A parameter such as `params` or `ds` is filled from the context, as for any task."""
        parameters = inspect.signature(self.python_callable).parameters
        named = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        if len(self.op_args) > len(named) or any(each.kind is each.POSITIONAL_ONLY for each in parameters.values()):
            raise RequestError(f"Every argument of {self.python_callable.__name__} must have a name.")
        from_context = {name: value for name, value in context.items() if name in parameters}
        return from_context | dict(zip(named, self.op_args, strict=False)) | dict(self.op_kwargs)

    def _dag_folders(self) -> list[Path]:
        return [*super()._dag_folders(), *([self._module.parent] if self._module else [])]

    def _code(self) -> list[Path] | None:
        return None if (code := super()._code()) is None or self._module is None else [*code, self._module]


def save_checkpoint(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """The parameters are those of `SaveCheckpointOperator`, without `function` and `arguments`."""
    kwargs.setdefault("multiple_outputs", False)  # the function's annotation describes the tree, not the task's result
    return task_decorator_factory(python_callable, decorated_operator_class=_SaveDecoratedOperator, **kwargs)
