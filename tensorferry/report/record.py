"""What a stage notes for its report. With no record to go into, as in a plain Python call, a note does nothing."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tensorferry import __version__

if TYPE_CHECKING:
    from tensorferry.checkpoint import Checkpoint


class Record:
    def __init__(self, stage: str) -> None:
        self.facts: dict[str, Any] = {"stage": stage, "version": __version__}
        self._seconds = defaultdict[str, float](float)
        self._phase, self._since = "Start up", time.monotonic()

    def begin(self, phase: str) -> None:
        now = time.monotonic()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def details(self) -> dict[str, Any]:
        self.begin(self._phase)
        return self.facts | {"phases": {name: round(seconds, 4) for name, seconds in self._seconds.items()}}


_current = ContextVar[Record | None]("record", default=None)


@contextmanager
def into(record: Record | None) -> Iterator[None]:
    token = _current.set(record)
    try:
        yield
    finally:
        _current.reset(token)


def phase(name: str) -> None:
    """The time from now until the next phase is `name`'s."""
    if record := _current.get():
        record.begin(name)


def note(**facts: Any) -> None:
    """Findings in full, which a result may have to cut short."""
    if record := _current.get():
        record.facts |= facts


def subject(checkpoint: "Checkpoint", inputs: "Sequence[Checkpoint]" = ()) -> None:
    """The report is about `checkpoint`, which is made from `inputs`. Neither is kept alive, and the first counts."""
    if (record := _current.get()) and "contents" not in record.facts:
        from tensorferry.report import contents  # operators import this module, and must not load NumPy

        record.facts |= contents.of(checkpoint, inputs)
