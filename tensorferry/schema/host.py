"""Values in host memory: NumPy arrays, NumPy scalars and Python scalars."""

from typing import Any

import numpy as np

from tensorferry.checkpoint import Array
from tensorferry.host_tensor import HostTensor
from tensorferry.schema.base import TensorSchema
from tensorferry.types import TensorKind


class NumpySchema(TensorSchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def encode(self, value: Any) -> Array:
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise TypeError("its mask would be lost; save its data and its mask as two arrays")
        return Array(HostTensor(np.asarray(value)), TensorKind.NUMPY)


class NumpyScalarSchema(TensorSchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, np.generic) and not isinstance(value, str)

    def encode(self, value: Any) -> Array:
        return Array(HostTensor(np.asarray(value)), TensorKind.NUMPY_SCALAR)

    def decode(self, leaf: Array, array: Any) -> Any:
        return array[()]


class ScalarSchema(TensorSchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, bool | int | float | complex)

    def encode(self, value: Any) -> Array:
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise TypeError("it does not fit in 64 bits")
        return Array(HostTensor(np.asarray(value)), TensorKind.SCALAR)

    def decode(self, leaf: Array, array: Any) -> Any:
        return array.item()
