"""Checkpoints in Google Cloud Storage, for use in your own tasks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from airflow.sdk import BaseHook

from tensorferry.hooks.google_connection import identity_of
from tensorferry.storage.identity import Identity, acting_as
from tensorferry.types import PathLike, Result

if TYPE_CHECKING:
    from tensorferry.stages.steps import Step


class GCSCheckpointHook(BaseHook):
    """Every method acts under the connection's identity alone, and takes local paths too. See docs/gcs.md.

    :param gcp_conn_id: A ``google_cloud_platform`` connection. None means the worker's default credentials.
    :param impersonation_chain: A service account to act as, or a chain that ends in one. It replaces the connection's.
    """

    def __init__(
        self, gcp_conn_id: str | None = "google_cloud_default", impersonation_chain: str | Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain

    @cached_property
    def _identity(self) -> Identity:
        return identity_of(self.gcp_conn_id, self.impersonation_chain)

    def acting(self) -> AbstractContextManager[None]:
        """A block in which `tensorferry.load`, `save` and the rest use this hook's identity."""
        return acting_as(self._identity)

    def list_steps(self, root: PathLike) -> list["Step"]:
        """Every step under `root`, finished or not, in rising order."""
        from tensorferry.stages.steps import list_steps

        with self.acting():
            return list_steps(root)

    def latest_step(self, root: PathLike) -> "Step | None":
        """The finished step with the highest number."""
        from tensorferry.stages.steps import latest_step

        with self.acting():
            return latest_step(root)

    def inspect(self, path: PathLike, *, step: int | None = None, item: str | None = None) -> Result:
        from tensorferry.stages.inspect import inspect

        with self.acting():
            return inspect(path, step=step, item=item)

    def copy(
        self, source: PathLike, destination: PathLike, *, step: int | None = None, overwrite: bool = False
    ) -> Result:
        """Copy one checkpoint's files, all or nothing. Between buckets, no byte passes through the worker."""
        from tensorferry.stages.copy import copy

        with self.acting():
            return copy(source, destination, step=step, overwrite=overwrite)

    def delete(self, path: PathLike, *, step: int | None = None) -> bool:
        """Delete one checkpoint, or one step of a root. False if it was not there."""
        from tensorferry.stages.delete import delete

        with self.acting():
            return delete(path, step=step)
