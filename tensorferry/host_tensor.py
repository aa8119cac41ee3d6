"""A NumPy array as a stored tensor."""

from collections.abc import Sequence
from typing import Self

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.copying import contiguous, copy_into
from tensorferry.dtypes import NAMES, DType, NDArray
from tensorferry.tensor import Stored


def storable(dtype: DType) -> DType:
    if dtype not in NAMES and (dtype := dtype.newbyteorder("=")) not in NAMES:
        raise TypeError(f"its dtype {dtype} is not supported")
    return dtype


class HostTensor(Stored):
    """An array that is written from where it is."""

    __slots__ = ("_array",)
    random_access = True

    def __init__(self, array: NDArray) -> None:
        super().__init__(storable(array.dtype), array.shape)
        self._array = array

    @property
    def chunk(self) -> Shape:
        return tuple(max(size, 1) for size in self.shape)

    def read(self, box: Box) -> NDArray:
        return self._array[boxes.index(box)].astype(self.dtype, copy=False)

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        copy_into(out, self.read(chunk))

    @classmethod
    def read_many(cls, tensors: Sequence[Self]) -> list[NDArray]:
        return [contiguous(tensor._array.astype(tensor.dtype, copy=False)) for tensor in tensors]
