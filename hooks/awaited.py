"""What a sensor waits for. The worker and the triggerer look for it in the same way."""

from typing import Any

import msgspec

from tensorferry.errors import TensorferryError
from tensorferry.hooks.gcs import GCSCheckpointHook
from tensorferry.types import Result


class Awaited(msgspec.Struct, frozen=True, kw_only=True, tag="sensor"):
    source: str
    step: int | None = None
    min_step: int | None = None
    gcp_conn_id: str | None = None
    impersonation_chain: str | list[str] | None = None

    def look(self, log: Any) -> Result | None:
        """None if it is not there yet, or the storage has a fault that may pass."""
        from tensorferry.stages import arrivals

        try:
            with GCSCheckpointHook(self.gcp_conn_id, self.impersonation_chain).acting():
                return arrivals.find(self.source, step=self.step, min_step=self.min_step)
        except TensorferryError as error:
            if not error.retryable:
                raise
            log.info("Waiting. %s", error)
            return None
