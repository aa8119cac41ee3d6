"""Follow a job on any pool: relay its output, and turn its hosts' reports into one result or one cause of failure."""

import json
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tensorferry import errors
from tensorferry.errors import RequestError, StageError, TensorferryError
from tensorferry.hooks.pool import Blame, Ending, Pool, Report
from tensorferry.stages.worker import EVENT_MARK
from tensorferry.types import Result
from tensorferry.units import format_size

_MAX_LOG_LINE_BYTES = 1 << 16
_LINGER_S = 30.0  # a host that has given its result and still has not exited is stuck, and is removed
_SETTLE_S = 0.5  # for the host that failed first to be seen, if another was seen before it


@dataclass
class _Host:
    index: int
    partial: bytes = b""
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=3))
    outcome: dict[str, Any] = field(default_factory=dict)
    ending: Ending | None = None
    notice: str | None = None
    silent_since: float | None = None
    exit_by: float = math.inf

    @property
    def failed(self) -> bool:
        return self.ending is not None and "result" not in self.outcome


def error_named(name: str, message: str) -> TensorferryError:
    return getattr(errors, name, StageError)(message)


class Job:
    def __init__(self, pool: Pool, name: str, host_count: int, log: Any) -> None:
        self.pool, self.name, self.host_count, self._log = pool, name, host_count, log
        self._hosts = [_Host(index) for index in range(host_count)]
        self.report: list[str] = []
        """The pieces of the stage's packed report, which arrive before its result or its error."""

    def poll(self) -> Result | None:
        """The result, or None while the job runs. If a host has failed, the cause is raised."""
        self._look()
        if any(host.failed for host in self._hosts):
            if self.host_count > 1:
                time.sleep(_SETTLE_S)
                self._look()
            raise min((self._failure(host) for host in self._hosts if host.failed), key=lambda each: each[:2])[2]
        return dict(self._hosts[0].outcome["result"]) if all(host.ending for host in self._hosts) else None

    def remove(self) -> None:
        """A failure here must not hide the stage's own outcome."""
        try:
            self.pool.remove(self.name)
        except TensorferryError as error:
            self._log.warning("Could not remove the job %s. It ends once it has gone unwatched. %s", self.name, error)

    def _look(self) -> None:
        for host, report in zip(self._hosts, self.pool.poll(self.name, self.host_count), strict=True):
            if host.ending is None:
                self._take(host, report)

    def _take(self, host: _Host, report: Report) -> None:
        host.ending = report.ending
        if report.waiting:
            host.outcome = {}  # a queue can take a job back, and start it again
        notice = report.waiting and f"Waiting: {report.waiting}"
        if report.unreachable:
            notice, limit_s = f"No contact: {report.unreachable}", self.pool.settings.unreachable_after
            host.silent_since = host.silent_since or time.monotonic()
            if time.monotonic() - host.silent_since > limit_s:
                text = f"has been out of reach for {limit_s:g} s, perhaps preempted ({report.unreachable})"
                host.ending = Ending(text, Blame.MACHINE)
        else:
            host.silent_since = None
        if notice and notice != host.notice:
            self._say(host, notice)
        host.notice = notice

        *lines, host.partial = (host.partial + report.output).replace(b"\r", b"\n").split(b"\n")
        if host.ending or (len(host.partial) > _MAX_LOG_LINE_BYTES and EVENT_MARK.encode() not in host.partial):
            lines.append(host.partial)
            host.partial = b""
        for line in lines:
            self._read(host, line.decode(errors="replace"))
        if "result" in host.outcome and time.monotonic() > host.exit_by:
            host.ending = Ending("did not exit")

    def _read(self, host: _Host, line: str) -> None:
        text, _, rest = line.partition(EVENT_MARK)  # the event may follow an unfinished line
        event = {}
        with suppress(ValueError, TypeError):
            event = dict(json.JSONDecoder().raw_decode(rest)[0])
        if text := (text if event else line):
            host.last_lines.append(text[-500:])
            self._say(host, text)
        if "progress" in event:
            done, total = event["progress"]
            self._say(host, f"Progress: {100 * done // total if total else 100}% of {format_size(total)}")
        elif "report" in event:
            number, piece = event["report"]
            self.report[number:] = [piece]  # a job that was started again sends them again
        elif event:
            host.outcome, host.exit_by = event, time.monotonic() + _LINGER_S

    def _say(self, host: _Host, text: str) -> None:
        self._log.info("%s", text if self.host_count == 1 else f"[host {host.index}] {text}")

    def _failure(self, host: _Host) -> tuple[Blame, float, TensorferryError]:
        assert host.ending
        place = f"Host {host.index} of {self.host_count}"
        if (reported := host.outcome.get("error")) and host.ending.blame != Blame.MACHINE:
            message = reported["message"] if self.host_count == 1 else f"{place}: {reported['message']}"
            error = error_named(reported["type"], message)
            return Blame.STAGE if error.retryable else Blame.REQUEST, reported.get("time", 0), error
        message = f"{'The stage' if self.host_count == 1 else place} gave no result: it {host.ending.text}."
        blame, last_lines = host.ending.blame, "\n".join(host.last_lines)
        if blame == Blame.UNKNOWN and last_lines:
            message += f" Its last output was:\n{last_lines}"
            if "No module named" in host.last_lines[-1]:  # Python could not load the worker itself
                blame, message = Blame.REQUEST, f"{message}\nInstall Tensorferry and its dependencies on the pool."
        return blame, 0, (RequestError if blame == Blame.REQUEST else StageError)(message)
