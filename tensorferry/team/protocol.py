"""Messages between a leader and its followers, over any shared board of keys.

Every process makes the same calls in the same order. Each also posts a heartbeat, and its error if it fails. The
leader watches all heartbeats and the others watch the leader's, so nobody waits long for a process that has died.
"""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import msgspec

from tensorferry import errors
from tensorferry.errors import StageError, TensorferryError

_SILENCE_S = 60.0  # far longer than any one call holds the GIL
_TICK_S = 1.0
_LATE_TICKS = 10  # how long a leader that has failed stays to tell processes that it has not yet heard from


class UnreachableError(Exception):
    """The board did not answer. It may yet."""


class ClosedError(UnreachableError):
    """It never will. The text says why."""


class Board(ABC):
    @abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abstractmethod
    def get(self, key: str, wait_s: float) -> bytes | None: ...

    @abstractmethod
    def folder(self, name: str) -> dict[str, bytes]:
        """The values of the keys `name/...`, by the rest of each key."""

    @abstractmethod
    def close(self, *, erase: bool) -> None:
        """The leader calls this last. Unless `erase`, a process that comes late should still find the failure."""


class Team:
    """Use it in a `with` block. `timeout_s` is how long a process may take to arrive."""

    def __init__(self, board: Board, index: int, count: int, timeout_s: float) -> None:
        self.index, self.count, self.is_leader = index, count, index == 0
        self._board, self._timeout_s, self._silence_s = board, timeout_s, min(timeout_s, _SILENCE_S)
        self._tick_s = min(_TICK_S, timeout_s / 8)
        self._rounds = itertools.count()
        self._failure: TensorferryError | None = None
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._lost: set[int] = set()
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tensorferry-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end(error)

    def check(self) -> None:
        """Raise if another process has failed."""
        if self._failure:
            raise self._failure

    def broadcast(self, value: Any = None, kind: Any = Any) -> Any:
        """The leader's `value`, on every process."""
        number = next(self._rounds)
        if not self.is_leader:
            return msgspec.msgpack.decode(self._receive(number, 0), type=kind)
        self._send(number, value)
        return value

    def lead(self, function: Callable[[], Any]) -> Any:
        """What `function` returns on the leader, which alone calls it."""
        return self.broadcast(function() if self.is_leader else None)

    def gather(self, value: Any, kind: Any = Any) -> list[Any]:
        """Every process's `value` on the leader, and nothing on the others."""
        number = next(self._rounds)
        if not self.is_leader:
            self._send(number, value)
            return []
        messages = (self._receive(number, index) for index in range(1, self.count))
        return [value, *(msgspec.msgpack.decode(message, type=kind) for message in messages)]

    def end(self, error: BaseException | None) -> None:
        """Leave, and pass `error` on. The leader returns once the others have stopped."""
        if self._ended.is_set():
            return
        with suppress(UnreachableError):
            self._listen()
        cause = self._failure
        if error is not None:
            self._fail(error, f"Process {self.index} failed: ")
        with suppress(UnreachableError):
            if not self.is_leader:
                self._board.put(f"left/{self.index}", b"1")
            deadline = time.monotonic() + _LATE_TICKS * self._tick_s
            for index in range(1, self.count if self.is_leader else 0):
                while index not in self._lost and (index in self._heard or time.monotonic() < deadline):
                    if self._board.get(f"left/{index}", self._tick_s):
                        break
        self._ended.set()
        self._watcher.join(self._silence_s)
        if self.is_leader:
            with suppress(UnreachableError):
                self._board.close(erase=error is None and not self._lost)
        if cause and isinstance(error, Exception) and error is not cause and getattr(error, "retryable", False):
            raise cause from error  # ours followed from theirs, as when the leader has removed the files

    def _send(self, number: int, value: Any) -> None:
        key, message = f"{number}/{self.index}", msgspec.msgpack.encode(value)
        while True:
            with suppress(UnreachableError):
                return self._board.put(key, message)
            self.check()
            time.sleep(self._tick_s / 10)

    def _receive(self, number: int, sender: int) -> bytes:
        while True:
            try:
                if (message := self._board.get(f"{number}/{sender}", self._tick_s)) is not None:
                    self._heard.setdefault(sender, (b"", time.monotonic()))
                    return message
            except UnreachableError:
                time.sleep(self._tick_s / 10)
            self.check()

    def _fail(self, error: BaseException, prefix: str = "") -> None:
        if self._failure:
            return
        ours = error if isinstance(error, TensorferryError) else StageError(f"{type(error).__name__}: {error}")
        self._failure = ours
        with suppress(UnreachableError):
            self._board.put(f"failure/{self.index}", msgspec.msgpack.encode([type(ours).__name__, prefix + str(ours)]))

    def _watch(self) -> None:
        started = time.monotonic()
        for beat in itertools.count():
            try:
                self._board.put(f"{'follower' if self.index else 'leader'}/{self.index}", str(beat).encode())
                self._listen()
            except UnreachableError as error:
                if isinstance(error, ClosedError):
                    self._fail(StageError(str(error)))
            for index in range(1, self.count) if self.is_leader else [0]:
                if index in self._heard:
                    since, limit_s, what = self._heard[index][1], self._silence_s, "has been silent for"
                else:
                    since, limit_s, what = started, self._timeout_s, "did not make the same call within"
                if time.monotonic() - since > limit_s:
                    self._lost.add(index)
                    self._fail(StageError(f"Process {index} of {self.count} {what} {limit_s:g} s. It may have died."))
            if self._ended.wait(self._tick_s):
                return

    def _listen(self) -> None:
        for index, beat in self._board.folder("follower" if self.is_leader else "leader").items():
            if self._heard.get(int(index), (None,))[0] != beat:
                self._heard[int(index)] = (beat, time.monotonic())
        if not self._failure and (failures := self._board.folder("failure")):
            kind, message = msgspec.msgpack.decode(failures[min(failures)])
            self._failure = getattr(errors, kind, StageError)(message)
