"""Public types."""

import enum
import os
from collections.abc import Callable
from typing import Any, TypeAlias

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
