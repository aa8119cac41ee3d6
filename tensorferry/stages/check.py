"""The gate, and then the user's own check. It is a stage apart because it may need an accelerator."""

import time
import traceback
from collections.abc import Mapping

import msgspec

from tensorferry.errors import RequestError
from tensorferry.report import record
from tensorferry.stages import functions, gate, requests
from tensorferry.stages.requests import CheckRequest
from tensorferry.types import Progress, Result


def run(request: CheckRequest, progress: Progress | None = None) -> Result:
    """The check fails by an assertion, or by returning False or a dict whose `ok` is false."""
    started, function = time.monotonic(), functions.resolve(request.function)
    result = gate.run(request, progress)
    if not result["ok"]:
        return result
    record.phase("Run your check")
    try:
        with record.into(None):
            returned = function(result["uri"], **request.arguments)
    except AssertionError as error:
        traceback.print_exc()
        result["failures"] = [f"{request.function} failed: {str(error).strip() or 'see the assertion in the log.'}"]
    else:
        try:
            result["check"] = found = msgspec.to_builtins(returned, enc_hook=requests.plain)
        except (TypeError, ValueError) as error:
            raise RequestError(f"{request.function} must return a JSON value or nothing: {error}.") from None
        if found is False or (isinstance(found, Mapping) and not found.get("ok", True)):
            result["failures"] = [f"{request.function} returned {found!r}."]
    return result | {"ok": not result["failures"], "seconds": round(time.monotonic() - started, 3)}
