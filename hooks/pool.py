"""What a kind of pool does: run one order on some hosts, say how each is doing, and remove them."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, TypeVar

from tensorferry import __version__
from tensorferry.errors import RequestError
from tensorferry.hooks.pool_settings import PoolSettings
from tensorferry.stages.worker import MODULE, Stage, require_version

WORKER_ARGUMENTS = ("-P", "-u", "-m", MODULE)
VERSION_ARGUMENTS = ("-P", "-c", f"import tensorferry, {MODULE}; print(tensorferry.__version__)")

_MAX_THREADS = 32

T = TypeVar("T")


def on_each(host_count: int, function: Callable[[int], T]) -> list[T]:
    """Call `function` for every host at once. If one call raises, the others are still made."""
    with ThreadPoolExecutor(_MAX_THREADS) as threads:
        futures = [threads.submit(function, index) for index in range(host_count)]
    return [future.result() for future in futures]


@dataclass(frozen=True)
class Launch:
    stage: Stage
    host_count: int
    order: bytes = field(repr=False)
    env: Mapping[str, str] = field(repr=False)


class Blame(IntEnum):
    """When one host fails the others follow. The lowest of these is taken for the cause."""

    REQUEST = 0  # another try would fail in the same way
    MACHINE = 1
    STAGE = 2
    UNKNOWN = 3


@dataclass(frozen=True)
class Ending:
    text: str
    """Follows a subject: "was evicted"."""
    blame: Blame = Blame.UNKNOWN

    @classmethod
    def of_status(cls, status: int) -> "Ending":
        """A signal is negative from Python, and above 128 from a shell or a container."""
        number = -status if status < 0 else status - 128
        if number == signal.SIGKILL:
            return cls("was killed (SIGKILL), most likely for running out of memory", Blame.MACHINE)
        if number == signal.SIGTERM:
            return cls("was told to stop (SIGTERM), as when a machine is preempted", Blame.MACHINE)
        if 0 < number < signal.NSIG:
            return cls(f"died of {signal.strsignal(number)} (signal {number})")
        return cls(f"exited with status {status}")


ABANDONED = Ending("was ended, because nothing had watched it for longer than abandon_after", Blame.MACHINE)
REMOVED = Ending("was removed from outside this task", Blame.MACHINE)


@dataclass(frozen=True)
class Report:
    """One host, since the last look. With an `ending`, `output` is the last of it."""

    output: bytes = b""
    ending: Ending | None = None
    waiting: str | None = None
    """Why it has not started."""
    unreachable: str | None = None


def require_worker(status: int, last_line: str, where: str) -> None:
    """Judge how Python ended when given `VERSION_ARGUMENTS`."""
    if status:
        raise RequestError(f"{where} cannot load Tensorferry: {last_line}")
    require_version(last_line, __version__, where)


class Pool(ABC):
    is_remote: ClassVar[bool] = True
    """A remote job outlives this process, and does not see its files."""

    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings

    @abstractmethod
    def size(self) -> int:
        """How many hosts run a stage that takes all of them."""

    @abstractmethod
    def find(self, prefix: str) -> list[str]:
        """The jobs, running or ended, whose name is `prefix`, a hyphen and one more word."""

    @abstractmethod
    def start(self, name: str, launch: Launch) -> None: ...

    @abstractmethod
    def poll(self, name: str, host_count: int) -> list[Report]:
        """A report for each host. It also tells the job that it is still wanted."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Stop the job and delete what it left. It need not exist."""

    @abstractmethod
    def check(self) -> str:
        """Raise if a job could not start, and otherwise say what was seen."""

    @abstractmethod
    def close(self) -> None:
        """Drop any connections. Remote jobs go on."""
