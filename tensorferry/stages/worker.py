"""Run one order in this process: `python -m tensorferry.stages.worker [FILE]`.

FILE, or standard input, holds an `Order`. It has secrets, and is the same on every host; the environment gives each its
place. Events are lines that start with `EVENT_MARK`, because a pod's log merges them with whatever else is printed: any
number of `{"progress": [done, total]}`, host 0's `{"report": [number, piece]}`, then `{"result": ...}` or
`{"error": ...}`.
"""

import importlib
import io
import json
import logging
import os
import sys
import tempfile
import threading
import time
import traceback
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from tensorferry import __version__
from tensorferry.errors import RequestError, StageError, TensorferryError
from tensorferry.hosts import Hosts
from tensorferry.process import single_threaded_blas, unwind_on_sigterm
from tensorferry.report import packing, record
from tensorferry.stages import requests
from tensorferry.storage.identity import Identity, acting_as
from tensorferry.types import Result

MODULE = "tensorferry.stages.worker"
EVENT_MARK = "@tensorferry-event "
INDEX_VARIABLE, COORDINATOR_VARIABLE = "TENSORFERRY_HOST_INDEX", "TENSORFERRY_COORDINATOR"

_PROGRESS_INTERVAL_S = 2.0
_REPORT_PIECE_BYTES = 4000  # with its line, under PIPE_BUF, so that no other output lands inside it
_EXIT_S = 10.0  # for the function's threads and exit handlers, once the result is out
_JOIN_S = 7 * 24 * 3600  # a peer may still wait for its machine; if it fails, the pool stops this host


class Stage(NamedTuple):
    request: type[msgspec.Struct]
    hosts: Literal["one", "all", "split"] = "one"
    """`all` of the pool's hosts as one JAX program, or `split` over any number, for which `run` takes `hosts`."""
    accelerator: bool = False


# Each is run by `run(request, progress)` in the module of that name, which is also the request's tag.
STAGES = {
    "save": Stage(requests.SaveRequest, hosts="all", accelerator=True),
    "convert": Stage(requests.ConvertRequest, hosts="split"),
    "export": Stage(requests.ExportRequest, accelerator=True),
    "verify": Stage(requests.VerifyRequest),
    "diff": Stage(requests.DiffRequest),
    "gate": Stage(requests.GateRequest),
    "check": Stage(requests.CheckRequest, accelerator=True),
    "pin": Stage(requests.PinRequest),
    "copy": Stage(requests.CopyRequest),
    "unpin": Stage(requests.UnpinRequest),
    "pointer": Stage(requests.PointerRequest),
    "prune": Stage(requests.PruneRequest),
}


class Order(msgspec.Struct, frozen=True, kw_only=True):
    version: str = __version__
    stage: str
    fields: dict[str, Any]
    identity: Identity | None = None
    python_path: list[str] = []
    code: bytes | None = None
    """A zip file of modules."""
    code_comes_first: bool = True
    """Before installed packages of the same names."""
    host_count: int = 1
    token: str = ""

    def __repr__(self) -> str:
        return f"an order to {self.stage}"


class _Events:
    def __init__(self) -> None:
        """Takes standard output over. What Python or C prints from now on goes to standard error."""
        self._stream, self._next_progress = os.fdopen(os.dup(1), "wb"), 0.0
        os.dup2(2, 1)

    def send(self, **event: Any) -> None:
        self._stream.write(f"{EVENT_MARK}{json.dumps(event)}\n".encode())
        self._stream.flush()

    def progress(self, done_bytes: int, total_bytes: int) -> None:
        if done_bytes == total_bytes or time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_INTERVAL_S
            self.send(progress=[done_bytes, total_bytes])

    def report(self, noted: record.Record) -> None:
        if os.environ.get(INDEX_VARIABLE, "0") == "0":
            for numbered in enumerate(packing.pieces(packing.pack(noted.details()), _REPORT_PIECE_BYTES)):
                self.send(report=numbered)


def is_pathways(env: Mapping[str, str]) -> bool:
    """One process then drives every device, through a proxy."""
    return "proxy" in env.get("JAX_PLATFORMS", "")


def require_version(found: str, wanted: str, where: str = "The pool") -> None:
    if found != wanted:
        raise RequestError(f"{where} has Tensorferry {found}, and Airflow has {wanted}. Install one version in both.")


def main() -> None:
    events = _Events()
    unwind_on_sigterm()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    status = 1
    try:
        document = json.loads(Path(sys.argv[1]).read_bytes() if sys.argv[1:] else sys.stdin.buffer.read())
        require_version(__version__, document.get("version", "an earlier one"))
        events.send(result=_run(msgspec.convert(document, Order), events))
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else 1
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
    except Exception as error:
        if not isinstance(error, TensorferryError) or error.__cause__:
            traceback.print_exc()
        reported = _as_ours(error)
        events.send(error={"type": type(reported).__name__, "message": str(reported), "time": time.time()})
    else:
        timer = threading.Timer(_EXIT_S, os._exit, [0])
        timer.daemon = True
        timer.start()
        return
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # JAX's exit handler would wait for the other hosts, which are waiting for this one


def _run(order: Order, events: _Events) -> Result:
    stage = STAGES[order.stage]
    request = msgspec.convert(order.fields, stage.request)
    if not stage.accelerator:
        single_threaded_blas()
    with ExitStack() as stack:
        stack.callback(events.report, noted := record.Record(order.stage))
        stack.enter_context(record.into(noted))
        sys.path += [entry for entry in order.python_path if entry not in sys.path]
        if order.code:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorferry-code-"))
            sys.path.insert(0 if order.code_comes_first else len(sys.path), folder)
            zipfile.ZipFile(io.BytesIO(order.code)).extractall(folder)
        options = {}
        if stage.accelerator and is_pathways(os.environ):
            if order.host_count > 1:
                raise RequestError("Pathways has one controller. Set JAX_PLATFORMS in the pool's or the task's env.")
            importlib.import_module("pathwaysutils").initialize()
        elif order.host_count > 1:
            index, coordinator = int(os.environ[INDEX_VARIABLE]), os.environ[COORDINATOR_VARIABLE]
            hosts = Hosts(index, order.host_count, coordinator, order.token)
            if stage.hosts == "all":
                _join_jax(hosts)
            else:
                options["hosts"] = hosts
        with acting_as(order.identity):
            module = importlib.import_module(f"tensorferry.stages.{order.stage}")
            record.phase(order.stage.capitalize())  # until the stage names a phase of its own
            return module.run(request, events.progress, **options)


def _join_jax(hosts: Hosts) -> None:
    import jax

    is_loopback = hosts.coordinator.startswith(("127.", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        hosts.coordinator,
        hosts.count,
        hosts.index,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_S,
        coordinator_bind_address=hosts.coordinator if is_loopback else None,
    )
    unwind_on_sigterm()  # JAX has taken the signal over, and would carry on


def _as_ours(error: Exception) -> TensorferryError:
    if isinstance(error, TensorferryError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return RequestError(f"A package is missing from the pool's Python, {sys.executable}: {error}.")
    return StageError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
