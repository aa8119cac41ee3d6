"""What a checkpoint must pass before it is used: `verify`, and optionally `diff` against a reference."""

from itertools import islice
from typing import Any

from tensorferry.errors import UsageError, listing
from tensorferry.stages import diff, verify
from tensorferry.stages.requests import DiffRequest, GateRequest, VerifyRequest
from tensorferry.types import Progress, Result

_NAMES = 20  # the result is an XCom, and every tensor of a model may be bad


def run(request: GateRequest, progress: Progress | None = None) -> Result:
    """`verify`'s result. `ok` is false if `failures` has anything, and damage raises."""
    if request.atol is not None and request.reference is None:
        raise UsageError("atol was given without reference.")
    choice: dict[str, Any] = {name: getattr(request, name) for name in ("step", "item", "select", "memory")}
    result = verify.run(
        VerifyRequest(source=request.source, allow_non_finite=request.allow_non_finite, **choice), progress
    )
    failures = [] if result["ok"] else [f"There is NaN or infinity in {listing(result['non_finite'])}."]
    result["non_finite"] = dict(islice(result["non_finite"].items(), _NAMES))
    if request.reference is not None:
        options: dict[str, Any] = {"other": request.reference, "atol": request.atol, "scratch": request.scratch}
        found = diff.run(DiffRequest(source=result["uri"], **options, **choice), progress)
        other = found["b"]["uri"]
        if found["different"]:
            largest = f"The largest difference is {found['max_difference']:.3g}."
            failures.append(f"It differs from {other} in {listing(found['different'])}. {largest}")
        if found["only_in_a"]:
            failures.append(f"{other} has no {listing(found['only_in_a'])}.")
        if found["only_in_b"]:
            failures.append(f"It has no {listing(found['only_in_b'])}, which {other} has.")
        result["reference"] = {"uri": other} | {name: found[name] for name in ("same", "compared", "max_difference")}
        result["seconds"] = round(result["seconds"] + found["seconds"], 3)
    return result | {"ok": not failures, "failures": failures}
