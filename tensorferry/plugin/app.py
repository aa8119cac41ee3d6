"""The API server's side. It reads Airflow's task state store, and never a path."""

import json
from typing import Annotated, Any
from uuid import UUID

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.state import TaskScope, get_state_backend
from fastapi import Depends, FastAPI, HTTPException, Query
from fastapi.responses import HTMLResponse

from tensorferry.plugin import state_key
from tensorferry.report import packing, page

_Name = Annotated[str, Query(pattern=r"^[^\x00]+$")]

# Airflow leaves a plugin's app open to anyone. This is the check that its own API makes for a task's state.
app = FastAPI(openapi_url=None, dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE))])


@app.get("/report/{dag_id}")
def report(
    dag_id: str,
    run_id: _Name,
    task_id: _Name,
    try_number: int,
    index: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
    region_id: UUID | None = None,
) -> HTMLResponse:
    region = [region_id] if region_id and hasattr(TaskScope, "region_id") else []
    scope = TaskScope(dag_id, run_id, task_id, index, *region)
    text = "".join(_piece(scope, try_number, number + 1) for number in range(_piece(scope, try_number, 0)))
    outcome, _, packed = text.partition(" ")
    details = packing.unpack(packed)
    document = {**details, **packing.unpack(outcome), "lost": bool(packed and not details)}
    # The sandbox takes Airflow's origin, and so the reader's session, away from the page.
    headers = {"Content-Security-Policy": f"{page.policy()}; sandbox allow-scripts", "Cache-Control": "no-store"}
    return HTMLResponse(page.render(document), headers=headers)


def _piece(scope: TaskScope, try_number: int, number: int) -> Any:
    if (stored := get_state_backend().get(scope, state_key(try_number, number))) is None:
        raise HTTPException(404, "This try has no report. It has not ended, was killed, or its state was cleared.")
    if isinstance(value := json.loads(stored), dict):
        raise HTTPException(404, "The report went to [workers] state_store_backend, which only workers read.")
    return value
