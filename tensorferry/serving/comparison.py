"""Whether an export's output is the function's, within rounding."""

from collections.abc import Iterable
from typing import Any

import jax
import ml_dtypes
import numpy as np

from tensorferry.dtypes import BFLOAT16, FLOATING
from tensorferry.serving import signature

_FLOAT32_TOLERANCE = 1e-4  # two compilers sum in different orders
_ROUNDINGS = 4  # with 16 bits, they also round at different points
_MASK = 1e8  # values beyond this, such as masked logits, say nothing of an output's scale


def relative_tolerance(programs: Iterable[jax.export.Exported]) -> float:
    """By the coarsest floating type that the programs compute in."""
    text = "".join(program.mlir_module() for program in programs)
    for marks, dtype in ((("bf16>", "xf8E", "xf4E"), BFLOAT16), (("f16>",), np.float16)):
        if any(mark in text for mark in marks):
            return _ROUNDINGS * float(ml_dtypes.finfo(dtype).eps)
    return _FLOAT32_TOLERANCE


def difference(found: Any, expected: Any, relative: float, atol: float | None) -> float:
    """The largest difference between two arrays. Raises ValueError, saying where, if it is too large.

    Floats may differ by `atol`, or else by `relative` times the output's largest magnitude. All else must be equal.
    """
    found, expected = (np.asarray(each, object if isinstance(each, bytes) else None) for each in (found, expected))
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise ValueError(f"is {signature.describe(found)}, and the function gives {signature.describe(expected)}")
    if expected.dtype not in FLOATING and expected.dtype.kind != "c":
        _require(found == expected, found, expected, "")
        return 0.0
    a, b = (each.astype(np.complex128 if each.dtype.kind == "c" else np.float64) for each in (found, expected))
    with np.errstate(invalid="ignore"):
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    size = np.where(np.isfinite(b), np.abs(b), 0)
    scale = float(size.max(initial=0, where=size < _MASK))
    limit = relative * scale if atol is None else atol
    within = gap <= (relative * np.maximum(size, scale) if atol is None else atol)
    _require(within, found, expected, f". The largest difference is {gap.max(initial=0):.3g}, and atol is {limit:.3g}")
    return float(gap.max(initial=0))


def _require(agrees: Any, found: Any, expected: Any, detail: str) -> None:
    if not np.all(agrees):
        at = tuple(int(i) for i in np.unravel_index(np.argmin(agrees), expected.shape))
        raise ValueError(f"has {found[at]} at {list(at)}, where the function gives {expected[at]}{detail}")
