"""The element types that can be stored, and their names in each format."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensorferry.errors import UsageError

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, Any]

# None marks a type that released safetensors readers lack; it is stored as bytes.
_SAFETENSORS_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "complex64": "C64",
    **dict.fromkeys(["complex128", "int2", "int4", "uint2", "uint4"]),
    **dict.fromkeys(["float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]),
}

BY_NAME: dict[str, DType] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in _SAFETENSORS_CODES}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}  # dtype.name is computed on every call
TO_SAFETENSORS: dict[DType, str] = {BY_NAME[name]: code for name, code in _SAFETENSORS_CODES.items() if code}
FROM_SAFETENSORS: dict[str, DType] = {code: dtype for dtype, code in TO_SAFETENSORS.items()}
FLOATING = frozenset(dtype for name, dtype in BY_NAME.items() if "float" in name)

BFLOAT16, FLOAT32 = BY_NAME["bfloat16"], BY_NAME["float32"]

_ALIASES = {
    "bf16": "bfloat16",
    "half": "float16",
    "double": "float64",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{
        f"{prefix}{bits}": f"{kind}{bits}" for prefix, kind in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)
    },
}


def parse_dtype(text: str) -> DType:
    """The dtype that `text` names: bfloat16, BF16 and torch.bfloat16 are one."""
    name = text.strip().lower().rpartition(".")[2]
    name = _ALIASES.get(name, name)
    if name not in BY_NAME:
        raise UsageError(f"Unknown dtype {text!r}. Choose one of: {', '.join(BY_NAME)}.")
    return BY_NAME[name]


def parse_floating_dtype(text: str) -> DType:
    dtype = parse_dtype(text)
    if dtype not in FLOATING or dtype == BY_NAME["float8_e8m0fnu"]:  # that one has neither a sign nor a zero
        raise UsageError(f"dtype casts floating tensors, so it must be a floating type such as bfloat16, not {text!r}.")
    return dtype


def as_bytes(array: NDArray) -> NDArray:
    """A flat byte view of a C-contiguous array. Extended dtypes have no `memoryview`."""
    return array.reshape(-1, copy=False).view(np.uint8)
