"""Run one request in this process: `python -m tensorferry.stages.worker`.

Standard input is one JSON object, `{"request": ..., "python_path": [...]}`. Standard output carries only events, one
JSON object a line: any number of `{"progress": [done, total]}`, then `{"result": ...}` or `{"error": ...}`. Whatever
else the process prints, from Python or from C, goes to standard error.
"""

import importlib
import json
import logging
import os
import sys
import time
import traceback
from typing import Any, TextIO

import msgspec

from tensorferry.errors import StageError, TensorferryError
from tensorferry.process import single_threaded_blas, unwind_on_sigterm
from tensorferry.stages.requests import ConvertRequest, Request

_PROGRESS_INTERVAL_S = 2.0


class Job(msgspec.Struct):
    request: Request
    python_path: list[str] = []


class _Events:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._next_progress = stream, 0.0

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._stream, flush=True)

    def progress(self, done_bytes: int, total_bytes: int) -> None:
        if done_bytes == total_bytes or time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_INTERVAL_S
            self.send(progress=[done_bytes, total_bytes])


def main() -> int:
    events = _Events(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    unwind_on_sigterm()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    try:
        job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
        sys.path += [entry for entry in job.python_path if entry not in sys.path]
        if isinstance(job.request, ConvertRequest):
            single_threaded_blas()
        stage = importlib.import_module(f"tensorferry.stages.{job.request.__struct_config__.tag}")
        events.send(result=stage.run(job.request, events.progress))
    except Exception as error:
        if not isinstance(error, TensorferryError) or error.__cause__:
            traceback.print_exc()
        reported = error if isinstance(error, TensorferryError) else StageError(f"{type(error).__name__}: {error}")
        events.send(error={"type": type(reported).__name__, "message": str(reported)})
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
