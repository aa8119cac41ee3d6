"""Triggers that wait for checkpoints. Storage blocks, so each look is made in a thread."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from airflow.triggers.base import BaseEventTrigger, BaseTrigger, TriggerEvent

from tensorferry.errors import TensorferryError, UsageError
from tensorferry.hooks.awaited import Awaited
from tensorferry.hooks.gcs import GCSCheckpointHook
from tensorferry.types import PathLike

if TYPE_CHECKING:
    from tensorferry.stages.arrivals import Survey


class CheckpointTrigger(BaseTrigger):
    """For `CheckpointSensor`. Fires once, with `{"result"}` or `{"error"}`."""

    def __init__(self, awaited: dict[str, Any], poke_interval: float) -> None:
        super().__init__()
        self.awaited, self.poke_interval = awaited, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.CheckpointTrigger", {"awaited": self.awaited, "poke_interval": self.poke_interval}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        awaited = msgspec.convert(self.awaited, Awaited)
        try:
            while (found := await asyncio.to_thread(awaited.look, self.log)) is None:
                await asyncio.sleep(self.poke_interval)
        except TensorferryError as error:
            yield TriggerEvent({"error": {"name": type(error).__name__, "message": str(error)}})
        else:
            yield TriggerEvent({"result": found})


class NewCheckpointTrigger(BaseEventTrigger):
    """For an `AssetWatcher`. Fires once for each step that is finished, with its `uri`, `step` and `finished_at`.

    The steps that have fired are kept in the asset's state store, so none fires again after a restart.

    :param source: A training run's folder, which the triggerer must see. It need not exist yet.
    :param poke_interval: Seconds between looks.
    :param catchup: At the first look ever, fire for every finished step and not only for the newest.
    :param gcp_conn_id: The identity for ``gs://`` paths. None means the triggerer's default credentials.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        poke_interval: float = 60.0,
        catchup: bool = False,
        gcp_conn_id: str | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not poke_interval > 0:
            raise UsageError(f"poke_interval must be a positive number of seconds, not {poke_interval!r}.")
        self.source = os.fspath(source)
        self.poke_interval = poke_interval
        self.catchup = catchup
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("source", "poke_interval", "catchup", "gcp_conn_id", "impersonation_chain")
        return f"{__name__}.NewCheckpointTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        store, key = self.asset_state_store, f"tensorferry.steps:{self.source.rstrip('/')}"
        saved: Any = await asyncio.to_thread(store.get, key) if store else None
        seen, logged = set(saved or ()), set[str]()

        async def remember() -> None:
            nonlocal saved
            if store and saved != sorted(seen):
                await asyncio.to_thread(store.set, key, sorted(seen))
            saved = sorted(seen)

        while True:
            newest_only = saved is None and not self.catchup
            try:
                found = await asyncio.to_thread(self._look, seen, newest_only)
            except TensorferryError as error:  # to raise would only have the triggerer start it again at once
                self.log.error("Cannot look for new steps. %s", error)
            else:
                for reason in set(found.held_back.values()) - logged:
                    self.log.info("Waiting. %s", reason)
                logged = set(found.held_back.values())
                if newest_only and found.new:
                    seen.update(step for step in found.present if step < found.new[0]["step"])
                if found.present:  # a deleted step may be trained again, but an empty root may be an unmounted one
                    seen &= found.present
                for each in found.new:
                    yield TriggerEvent(each)
                    seen.add(each["step"])
                    await remember()
                await remember()
            await asyncio.sleep(self.poke_interval)

    def _look(self, seen: Collection[int], newest_only: bool) -> "Survey":
        from tensorferry.stages import arrivals

        with GCSCheckpointHook(self.gcp_conn_id, self.impersonation_chain).acting():
            return arrivals.survey(self.source, seen, newest_only=newest_only)
