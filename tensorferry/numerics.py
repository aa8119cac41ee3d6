"""Find NaN, infinity and differences in arrays, at close to memory speed and with small temporaries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from tensorferry.casting import recast, working_dtype
from tensorferry.dtypes import FLOATING, DType, NDArray, as_bytes

_STRIP_ELEMENTS = 1 << 16  # the several passes over a strip stay in cache


def count_non_finite(values: NDArray) -> tuple[int, int]:
    """How many of a C-contiguous array's values are NaN, and how many are infinite."""
    if values.dtype.kind == "c":
        numbers = values.reshape(-1).view(f"f{values.itemsize // 2}")
    elif values.dtype in FLOATING:
        numbers = values.reshape(-1)
    else:
        return 0, 0
    if not numbers.size or _is_finite(numbers):
        return 0, 0
    with np.errstate(invalid="ignore"):
        nan, infinite = (sum(int(np.count_nonzero(test(s))) for s in _strips(values)) for test in (np.isnan, np.isinf))
    return nan, infinite


def are_finite(arrays: Iterable[NDArray]) -> bool:
    """For many small C-contiguous arrays, where a pass over each would cost far more than joining them."""
    by_dtype = defaultdict(list)
    for array in arrays:
        by_dtype[array.dtype].append(array)
    return not any(any(count_non_finite(np.concatenate(same, axis=None))) for same in by_dtype.values())


def _is_finite(numbers: NDArray) -> bool:
    """Decided on the bits, since NumPy has no fast loops for half precision or less."""
    bits = numbers.view(f"u{numbers.itemsize}")
    if numbers.itemsize == 1:
        return not any((bits == code).any() for code in _non_finite_codes(numbers.dtype))
    largest, sign = _largest_bits(numbers.dtype), 1 << (8 * numbers.itemsize - 1)
    return bool(numbers.view(f"i{numbers.itemsize}").max() <= largest and bits.max() <= sign | largest)


@cache
def _non_finite_codes(dtype: DType) -> list[int]:
    with np.errstate(invalid="ignore"):
        return np.flatnonzero(~np.isfinite(np.arange(256, dtype=np.uint8).view(dtype))).tolist()


@cache
def _largest_bits(dtype: DType) -> int:
    return int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(f"u{dtype.itemsize}"))


@dataclass(frozen=True)
class Gap:
    count: int = 0
    """The values that differ by more than is allowed."""
    largest: float = 0.0
    """The largest finite absolute difference, allowed or not."""

    def __add__(self, other: "Gap") -> "Gap":
        return Gap(self.count + other.count, max(self.largest, other.largest))


def compare(a: NDArray, b: NDArray, atol: float | None) -> Gap:
    """Compare C-contiguous arrays of one shape: by their bits if `atol` is None and they have one dtype.

    Otherwise NaN equals NaN, an infinity equals itself, and either is too far from anything else.
    """
    total, same_dtype = Gap(), a.dtype == b.dtype
    if same_dtype and _same_bits(a, b):
        return total
    work = _exact_dtype(a.dtype, b.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for first, second in zip(_strips(a), _strips(b), strict=True):
            x, y = _widen(first, work), _widen(second, work)
            gaps = np.abs(x - y)
            if not np.isfinite(largest := gaps.max()):
                gaps[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
                largest = gaps.max(where=np.isfinite(gaps), initial=0)
            if same_dtype and atol is None:
                unequal = (_words(first) != _words(second)).reshape(first.size, -1)
                count = np.count_nonzero(unequal.any(axis=1) if first.itemsize > 8 else unequal)
            else:
                count = gaps.size - np.count_nonzero(gaps <= min(atol or 0.0, float(np.finfo(gaps.dtype).max)))
            total += Gap(int(count), float(largest))
    return total


def _same_bits(a: NDArray, b: NDArray) -> bool:
    word = np.uint8 if a.nbytes % 8 else np.uint64
    return not (as_bytes(a).view(word) != as_bytes(b).view(word)).any()


def _words(strip: NDArray) -> NDArray:
    return strip.view(f"u{min(strip.itemsize, 8)}")


def _exact_dtype(*dtypes: DType) -> DType:
    """A type that holds every value of these."""
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.dtype(np.complex128)
    if all(dtype in FLOATING for dtype in dtypes):
        return working_dtype(*dtypes)
    return np.dtype(np.longdouble if any(dtype.itemsize == 8 for dtype in dtypes) else np.float64)


def _widen(strip: NDArray, work: DType) -> NDArray:
    if strip.dtype.type.__module__ != "numpy":  # an extended dtype, which has no cast to the widest types
        strip = recast(strip, working_dtype(), "") if strip.dtype in FLOATING else strip.astype(np.int8)
    return strip.astype(work, copy=False)


def _strips(values: NDArray) -> Iterator[NDArray]:
    flat = values.reshape(-1)
    return (flat[start : start + _STRIP_ELEMENTS] for start in range(0, flat.size, _STRIP_ELEMENTS))
