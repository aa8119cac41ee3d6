"""The operator that removes old steps."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from airflow.sdk import Context

from tensorferry.operators.base import PoolOperator
from tensorferry.stages.requests import PruneRequest
from tensorferry.types import Result

_LISTED = 1000  # in the XCom; the log has every step


class PruneCheckpointsOperator(PoolOperator):
    """Remove the old steps of a root. See docs/operators.md for what is never removed.

    :param root: The folder that holds the steps. It must be a path, never an upstream result.
    :param keep_last: How many of the newest finished steps stay.
    :param keep_every: Steps whose number is a multiple of this stay too.
    :param pointer: A ``latest.json`` elsewhere, whose step stays. The root's own is always honoured.
    :param dry_run: Only say what would be removed.
    """

    request_type = PruneRequest
    result_fields = ()
    template_fields: Sequence[str] = (
        *PoolOperator.template_fields,
        *("root", "keep_last", "keep_every", "pointer", "dry_run"),
    )

    def __init__(
        self,
        *,
        root: Any,
        keep_last: int | str,
        keep_every: int | str | None = None,
        pointer: Any = None,
        dry_run: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.root = root
        self.keep_last = keep_last
        self.keep_every = keep_every
        self.pointer = pointer
        self.dry_run = dry_run  # type: ignore[assignment, method-assign]  # a templated field has its parameter's name

    def finish(self, context: Context, result: Result) -> Result:
        for name, reason in result["kept"].items():
            self.log.info("Kept %s: %s", name, reason)
        newest = list(islice(reversed(result["kept"].items()), _LISTED))
        return super().finish(context, result | {"kept": dict(reversed(newest))})

    def _lineage(self, fields: dict[str, Any], result: Result) -> tuple[list[Any], list[Any]]:
        return [fields["root"]], [fields["root"]] if result.get("removed") and not result["dry_run"] else []
