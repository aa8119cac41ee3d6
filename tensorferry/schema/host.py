"""Values in host memory: NumPy arrays, NumPy scalars and Python scalars."""

from typing import Any

import numpy as np

from tensorferry.checkpoint import Array
from tensorferry.host_tensor import HostTensor
from tensorferry.schema.base import ArraySchema
from tensorferry.types import TensorKind


class NumpySchema(ArraySchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def encode(self, value: Any) -> Array:
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise TypeError("its mask would be lost; save its data and its mask as two arrays")
        return Array(HostTensor(np.asarray(value)), TensorKind.NUMPY)


class NumpyScalarSchema(ArraySchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, np.generic) and not isinstance(value, str)

    def encode(self, value: Any) -> Array:
        return Array(HostTensor(np.asarray(value)), TensorKind.NUMPY_SCALAR)

    def decode(self, leaf: Array, data: Any) -> Any:
        return data[()]


class ScalarSchema(ArraySchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, bool | int | float | complex)

    def encode(self, value: Any) -> Array:
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise TypeError("it does not fit in 64 bits")
        return Array(HostTensor(np.asarray(value)), TensorKind.SCALAR)

    def decode(self, leaf: Array, data: Any) -> Any:
        return data.item()
