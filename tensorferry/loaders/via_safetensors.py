"""The cautious loader: the safetensors library reads, one tensor at a time, and JAX gets arrays that own their memory.

Pathways sends host arrays to remote devices some time after the call, so they should be neither views nor shared.
Our checksums are still checked. What the library cannot open (other formats, remote files) or cannot give to NumPy
(8-bit floats, and types that are stored as bytes) is read by our own readers, into the same kind of array.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import safetensors

from tensorferry import boxes
from tensorferry.boxes import Box
from tensorferry.checkpoint import Checkpoint
from tensorferry.dtypes import TO_SAFETENSORS, NDArray
from tensorferry.errors import CorruptCheckpointError
from tensorferry.loaders import direct
from tensorferry.loaders.direct import Target
from tensorferry.readers.file_tensor import FileTensor
from tensorferry.readers.sharded_tensor import ShardedTensor
from tensorferry.schema import shardings
from tensorferry.tensor import Stored, Tensor
from tensorferry.units import MiB

_MAPPED_BYTES = 128 * MiB  # the library maps a file, and what it has read stays resident until the file is closed


def is_pathways() -> bool:
    return "proxy" in (jax.config.values["jax_platforms"] or "")


def through_library(checkpoint: Checkpoint) -> Checkpoint:
    """The same checkpoint, whose safetensors entries the library will read."""
    library = _Library()

    def adapt(tensor: Any) -> Any:
        if isinstance(tensor, ShardedTensor):
            return ShardedTensor(tensor.shape, list(map(adapt, tensor.shards)))
        return _Entry(tensor, library) if _library_can_read(tensor) else tensor

    adapted = {path: msgspec.structs.replace(a, tensor=adapt(a.tensor)) for path, a in checkpoint.arrays().items()}
    return replace(checkpoint, leaves=checkpoint.leaves | adapted)


def stream(targets: Sequence[Target], budget_bytes: int) -> Iterator[Any]:
    default = shardings.default()
    for target in targets:
        buffers = {box: np.empty(boxes.shape_of(box), target.dtype) for box in target.boxes()}
        for read in target.readers(buffers):
            read()
        if target.sharding is None:
            yield buffers.popitem()[1]
        else:
            committed = target.sharding != default
            yield direct.put(buffers, target.tensor.shape, target.dtype, target.sharding, committed).block_until_ready()


def _library_can_read(tensor: Tensor) -> bool:
    return (
        isinstance(tensor, FileTensor)
        and isinstance(tensor.file.path, Path)
        and tensor.file.path.suffix == ".safetensors"
        and not TO_SAFETENSORS.get(tensor.dtype, "F8").startswith("F8")
    )


class _Library:
    """Keeps files open between tensors, since opening one parses its whole header."""

    def __init__(self) -> None:
        self._open: dict[object, Any] = {}
        self._mapped_bytes = 0

    def read(self, tensor: FileTensor, box: Box) -> Any:
        if self._mapped_bytes > _MAPPED_BYTES:
            self._open, self._mapped_bytes = {}, 0
        self._mapped_bytes += tensor.bytes_in(box)
        path = tensor.file.path
        try:
            if path not in self._open:
                self._open[path] = safetensors.safe_open(path, "numpy")
                tensor.file.read(0, 0)  # fails if this is no longer the file whose header we read
            if boxes.shape_of(box) == tensor.shape:
                return self._open[path].get_tensor(tensor.name)
            return self._open[path].get_slice(tensor.name)[boxes.index(box)[:-1]]
        except safetensors.SafetensorError as error:
            raise CorruptCheckpointError(f"safetensors cannot read {tensor.name!r} in {path}: {error}") from None


class _Entry(Stored):
    __slots__ = ("_library", "_tensor")

    def __init__(self, tensor: FileTensor, library: _Library) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor, self._library = tensor, library

    @property
    def chunk(self) -> boxes.Shape:
        return self._tensor.chunk

    @property
    def grain(self) -> boxes.Shape:
        return self._tensor.grain

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        out[...] = self._library.read(self._tensor, chunk)
        self._tensor.check(chunk, out)
