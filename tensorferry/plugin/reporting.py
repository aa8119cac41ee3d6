"""The task's side: keep the report in Airflow's task state store, and link to it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from airflow.sdk import NEVER_EXPIRE, BaseOperator, BaseOperatorLink, Context, conf
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException
from airflow.sdk.log import redact

from tensorferry.plugin import URL_PREFIX, state_key
from tensorferry.report import packing
from tensorferry.types import Result

_PIECE_BYTES = 60_000  # the store is meant for values under 64 kB

log = logging.getLogger(__name__)


class ReportLink(BaseOperatorLink):
    name = "Report"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        """It has no host, as a worker may not know the one that browsers use."""
        query = {"run_id": ti_key.run_id, "task_id": ti_key.task_id, "try_number": ti_key.try_number}
        if (region := getattr(ti_key, "region_id", None)) and region.int:  # from Airflow 3.4, in a loop or a mapping
            query |= {"region_id": region, "index": ti_key.region_index}
        elif ti_key.map_index is not None and ti_key.map_index >= 0:
            query["index"] = ti_key.map_index
        root = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
        return f"{root}{URL_PREFIX}/report/{quote(ti_key.dag_id)}?{urlencode(query)}"


@dataclass
class Draft:
    result: Result | None = None
    details: Sequence[str] = ()
    """The pieces of what the stage's worker packed."""


@contextmanager
def reporting(context: Context) -> Iterator[Draft]:
    """Keep the draft as the report of this try when the block ends or fails, but not when the task is put off."""
    draft = Draft()
    try:
        yield draft
    except AirflowRescheduleException:
        raise
    except Exception as error:
        _keep(context, draft, "skipped" if isinstance(error, AirflowSkipException) else "failed", str(error))
        raise
    _keep(context, draft, "done", None)


def _keep(context: Context, draft: Draft, state: str, error: str | None) -> None:
    if (store := context.get("task_state_store")) is None:
        return
    instance, now = context["ti"], datetime.now(UTC)
    task = {name: getattr(instance, name) for name in ("dag_id", "run_id", "task_id", "try_number", "map_index")}
    try:
        outcome = {
            "task": task | {"state": state, "seconds": (now - instance.start_date).total_seconds()},
            "time": now.isoformat(" ", "seconds"),
            "result": redact(draft.result),  # a failed check's message is in it
            "error": error and redact(error),
        }
        pieces = packing.pieces(f"{packing.pack(outcome)} {''.join(draft.details)}", _PIECE_BYTES)
        for number, piece in enumerate(pieces, 1):
            store.set(state_key(instance.try_number, number), piece, retention=NEVER_EXPIRE)
        store.set(state_key(instance.try_number, 0), len(pieces), retention=NEVER_EXPIRE)
    except Exception:  # the work is done, and is not to be done again for this
        log.warning("Could not keep the task's report.", exc_info=True)
