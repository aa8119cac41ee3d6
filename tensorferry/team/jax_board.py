"""A team of the processes of `jax.distributed`, through its key-value service.

It uses no collective computation, so it can run on a thread beside training. JAX has no public name for that service's
client. Orbax uses the same private one.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jax._src.distributed import global_state
from jax.errors import JaxRuntimeError

from tensorferry.team.protocol import Board, ClosedError, Team, UnreachableError

_numbers = itertools.count()


def process_count() -> int:
    """1 without `jax.distributed`. Unlike JAX's own function, this does not start a backend."""
    return 1 if global_state.client is None else global_state.num_processes


def next_team(timeout_s: float) -> Team:
    """Processes are matched by how many teams each has made before."""
    board = _JaxBoard(global_state.client, f"tensorferry/{next(_numbers)}/")
    return Team(board, global_state.process_id, process_count(), timeout_s)


class _JaxBoard(Board):
    def __init__(self, client: Any, prefix: str) -> None:
        self._client, self._prefix = client, prefix

    def put(self, key: str, value: bytes) -> None:
        with _reaching():
            self._client.key_value_set_bytes(self._prefix + key, value, allow_overwrite=True)

    def get(self, key: str, wait_s: float) -> bytes | None:
        with _reaching():
            return self._client.blocking_key_value_get_bytes(self._prefix + key, int(wait_s * 1000) + 1)
        return None

    def folder(self, name: str) -> dict[str, bytes]:
        pairs = []
        with _reaching():
            pairs = self._client.key_value_dir_get_bytes(self._prefix + name)
        return {key.rpartition("/")[2]: value for key, value in pairs}

    def close(self, *, erase: bool) -> None:
        if erase:
            with _reaching():
                self._client.key_value_delete(self._prefix)


@contextmanager
def _reaching() -> Iterator[None]:
    if global_state.client is None:
        raise ClosedError("jax.distributed was shut down during the save. Wait for result() before shutting it down.")
    try:
        yield
    except JaxRuntimeError as error:
        if not str(error).startswith("DEADLINE_EXCEEDED"):
            raise UnreachableError from error
