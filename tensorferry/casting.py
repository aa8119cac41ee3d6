"""Floating-point casts and affine maps that round once and never overflow silently."""

import ml_dtypes
import numpy as np

from tensorferry.copying import contiguous
from tensorferry.dtypes import BFLOAT16, FLOAT32, FLOATING, NAMES, DType, NDArray
from tensorferry.errors import MappingError

_STRIP_ELEMENTS = 1 << 17  # the several passes over a strip stay in cache
_LARGEST = {dtype: float(ml_dtypes.finfo(dtype).max) for dtype in FLOATING}


def working_dtype(*dtypes: DType) -> DType:
    """The type in which to do arithmetic on values of these types."""
    return np.dtype(np.float64) if any(dtype.itemsize > 4 for dtype in dtypes) else FLOAT32


def recast(values: NDArray, dtype: DType, name: str, scale: float = 1.0, offset: float = 0.0) -> NDArray:
    """`values * scale + offset` as a new array of `dtype`, rounded to nearest even. `name` is for the error."""
    out = np.empty(values.shape, dtype)
    flat_in, flat_out = contiguous(values).reshape(-1), out.reshape(-1)
    work = working_dtype(values.dtype, dtype)
    limit = _LARGEST[dtype]
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, flat_in.size, _STRIP_ELEMENTS):
            original, target = flat_in[start : start + _STRIP_ELEMENTS], flat_out[start : start + _STRIP_ELEMENTS]
            strip = _widen(original, work)
            if scale != 1:
                strip = strip * work.type(scale)
            if offset:
                strip = strip + work.type(offset)
            if not -limit <= float(strip.min()) <= float(strip.max()) <= limit:  # also taken for NaN
                target[...] = strip
                _refuse_overflow(original, strip, target, name)
            elif dtype == BFLOAT16 and work == FLOAT32:
                _round_to_bfloat16(strip, target)
            else:
                target[...] = strip
    return out


def _widen(values: NDArray, work: DType) -> NDArray:
    if values.dtype == BFLOAT16 and work == FLOAT32:  # ml_dtypes 0.7 takes several times as long, both ways
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(work, copy=False)


def _round_to_bfloat16(finite: NDArray, out: NDArray) -> None:
    bits = finite.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    out.view(np.uint16)[...] = rounded


def _refuse_overflow(original: NDArray, exact: NDArray, cast: NDArray, name: str) -> None:
    """Rounding down to the largest value is allowed. NaN and infinity must stay what they were."""
    before, after = original.astype(exact.dtype), cast.astype(exact.dtype)
    info = ml_dtypes.finfo(cast.dtype)
    # Some small types saturate instead of giving infinity.
    rounds_within = np.abs(exact.astype(np.float64)) / float(info.max) < 1 + float(info.eps) / 2
    kept = np.where(np.isfinite(before), np.isfinite(after) & rounds_within, after == exact)
    kept |= np.isnan(before) & np.isnan(after)
    if not kept.all():
        raise MappingError(
            f"Tensor {name!r} holds {float(exact[~kept][0]):g}, which overflows {NAMES[cast.dtype]} "
            f"(largest value {float(info.max):g}). Choose a dtype with more range, such as bfloat16 or float32."
        )


def change_dtype(values: NDArray, dtype: DType, name: str) -> NDArray:
    """Round to a floating `dtype`, or convert to any other if that changes no value."""
    if dtype in FLOATING and values.dtype in FLOATING:
        return recast(values, dtype, name)
    with np.errstate(all="ignore"):
        out = values.astype(dtype)
    if not np.array_equal(out, values):
        raise MappingError(f"Tensor {name!r} is {NAMES[values.dtype]}, and has values that {NAMES[dtype]} cannot hold.")
    return out
