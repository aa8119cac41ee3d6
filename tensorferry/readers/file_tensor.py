"""A tensor that is one range of one file, in C order: a safetensors entry, with checksums if we wrote it."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Self

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.dtypes import DType, NDArray
from tensorferry.errors import CorruptCheckpointError
from tensorferry.limits import MAX_DIMENSIONS, shape_fault
from tensorferry.machine import allocate_small
from tensorferry.serializer.manifest import block_checksums, block_shape
from tensorferry.storage import network
from tensorferry.storage.gcs.file import GcsFile
from tensorferry.storage.paths import File
from tensorferry.tensor import IO_BYTES, Stored


class FileTensor(Stored):
    __slots__ = ("_block", "_checksums", "_chunk", "_offset", "file", "name")

    def __init__(
        self,
        name: str,
        dtype: DType,
        shape: Shape,
        file: File,
        offset: int,
        block: Shape | None = None,
        checksums: list[int] | None = None,
    ) -> None:
        super().__init__(dtype, shape)
        # The size of the file limits any other shape.
        is_odd = not self.nbytes or len(shape) > MAX_DIMENSIONS
        if is_odd and (fault := shape_fault(shape)):
            raise CorruptCheckpointError(f"Tensor {name!r} in {file.path} {fault}.")
        if offset + self.nbytes > file.size:
            raise CorruptCheckpointError(
                f"{file.path} is truncated: tensor {name!r} ends at byte {offset + self.nbytes}, "
                f"and the file has {file.size}. Copy it again."
            )
        self.name, self.file, self._offset, self._block, self._checksums = name, file, offset, block, checksums
        self._chunk: Shape | None = None

    @property
    def chunk(self) -> Shape:
        if self._chunk is None:
            unit = self._block or (self.shape if self._checksums else None)
            self._chunk = boxes.contiguous_cell(self.shape, IO_BYTES // self.dtype.itemsize, unit)
        return self._chunk

    @property
    def grain(self) -> Shape:
        if self._checksums:
            return self._block or self.chunk
        return block_shape(self.shape, self.dtype.itemsize, self.nbytes) or self.chunk

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        self.file.read_into([out], self._offset + boxes.flat_start(chunk, self.shape) * self.dtype.itemsize)
        self.check(chunk, out)

    def check(self, chunk: Box, values: NDArray) -> None:
        self._check(values, boxes.cell_number(chunk, self._block, self.shape) if self._block else 0)

    @classmethod
    def read_many(cls, tensors: Sequence[Self]) -> list[NDArray]:
        arrays = allocate_small([(tensor.shape, tensor.dtype, tensor.nbytes) for tensor in tensors])
        runs, start = [], 0
        for stop, tensor in enumerate(tensors, 1):
            following = tensors[stop] if stop < len(tensors) else None
            if (
                not following
                or following.file is not tensor.file
                or following._offset != tensor._offset + tensor.nbytes
            ):
                runs.append(partial(tensor.file.read_into, arrays[start:stop], tensors[start]._offset))
                start = stop
        if len(runs) > 1 and isinstance(tensors[0].file, GcsFile):
            network.each(operator.call, runs)
        else:
            for run in runs:
                run()
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor._check(array, 0)
        return arrays

    def _check(self, values: NDArray, first_block: int) -> None:
        if self._checksums is None:
            return
        found = block_checksums(values, self._block)
        if found != self._checksums[first_block : first_block + len(found)]:
            raise CorruptCheckpointError(
                f"Tensor {self.name!r} in {self.file.path} does not match its checksum: the data is damaged. "
                "Restore the file from a copy, or use another step."
            )
