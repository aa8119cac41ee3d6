"""Follow a remote job from the triggerer. Pools block, so each call to one is made in a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from tensorferry.errors import TensorferryError
from tensorferry.hooks.accelerator_pool import AcceleratorPoolHook

# Not asyncio's own few, which hosts that do not answer could take from every other trigger.
_THREADS = ThreadPoolExecutor(128, "tensorferry")


class StageTrigger(BaseTrigger):
    """Fires `job`, `report`, and `result` or `error`. It stores only names, and looks the connection up itself."""

    def __init__(self, accelerator_conn_id: str, job: str, host_count: int) -> None:
        super().__init__()
        self.accelerator_conn_id, self.job, self.host_count = accelerator_conn_id, job, host_count

    def serialize(self) -> tuple[str, dict[str, Any]]:
        fields = {"accelerator_conn_id": self.accelerator_conn_id, "job": self.job, "host_count": self.host_count}
        return "tensorferry.hooks.stage_trigger.StageTrigger", fields

    async def run(self) -> AsyncIterator[TriggerEvent]:
        hook, outcome = AcceleratorPoolHook(self.accelerator_conn_id), dict[str, Any]()
        try:
            job = await _in_thread(hook.job, self.job, self.host_count)
            try:
                while (result := await _in_thread(job.poll)) is None:
                    await asyncio.sleep(job.pool.settings.poll_interval)
                # The task removes it. If this event is lost, the next run of the trigger finds the result again.
                outcome["result"] = result
            except TensorferryError as error:
                await _in_thread(job.remove)  # the other hosts must not wait for a free Airflow worker
                outcome["error"] = {"name": type(error).__name__, "message": str(error)}
        finally:
            await _in_thread(hook.close)
        yield TriggerEvent({"job": self.job, "report": job.report, **outcome})

    async def on_kill(self) -> None:
        hook = AcceleratorPoolHook(self.accelerator_conn_id)
        try:
            await _in_thread(lambda: hook.pool.remove(self.job))
        finally:
            await _in_thread(hook.close)


async def _in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """The context says which task's log a line belongs to."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, copy_context().run, function, *arguments)
