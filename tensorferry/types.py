"""Public types."""

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

Result: TypeAlias = dict[str, Any]
"""What a stage returns: a JSON object."""

Progress: TypeAlias = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class TensorKind(enum.StrEnum):
    """What a stored tensor stands for, and so what `load` makes of it."""

    DENSE = "dense"
    NUMPY = "numpy"
    NUMPY_SCALAR = "numpy_scalar"
    SCALAR = "scalar"
    PRNG_KEY = "prng_key"
    SPARSE_COO = "sparse_coo"
    SPARSE_CSR = "sparse_csr"
    RAGGED = "ragged"


Selector: TypeAlias = slice | Sequence[int]
"""The positions to take from one dimension of a tensor."""


class Ragged(NamedTuple):
    """Rows of different lengths: row `i` is `values[row_splits[i] : row_splits[i + 1]]`."""

    values: Any
    row_splits: Any
