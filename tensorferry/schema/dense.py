"""JAX arrays, on one device or sharded over several."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.checkpoint import Array, Sharding
from tensorferry.copying import copy_into
from tensorferry.dtypes import NDArray
from tensorferry.host_tensor import HostTensor, storable
from tensorferry.loaders import shardings
from tensorferry.schema.base import ArraySchema
from tensorferry.tensor import Stored
from tensorferry.types import TensorKind


class DeviceTensor(Stored):
    """An array that is read shard by shard, so that the whole of it is never on the host."""

    __slots__ = ("_chunk", "_shards")
    random_access = True

    def __init__(self, array: jax.Array, *, in_host_memory: bool) -> None:
        super().__init__(storable(array.dtype), array.shape)
        self._chunk: Shape = tuple(max(size, 1) for size in array.sharding.shard_shape(array.shape))
        self._shards: dict[Box, Any] = {
            boxes.from_slices(shard.index, array.shape): np.asarray(shard.data) if in_host_memory else shard.data
            for shard in array.addressable_shards
            if shard.replica_id == 0
        }

    @property
    def chunk(self) -> Shape:
        return self._chunk

    def read(self, box: Box) -> NDArray:
        chunks = list(self.chunks(box))
        if len(chunks) == 1:
            return self._part(chunks[0], box)
        out = np.empty(boxes.shape_of(box), self.dtype)
        for chunk in chunks:
            common = boxes.intersect(box, chunk) or ()
            copy_into(out[boxes.index(common, box)], self._part(chunk, common))
        return out

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        copy_into(out, self._part(chunk, chunk))

    def _part(self, chunk: Box, box: Box) -> NDArray:
        shard = self._shards[chunk]
        if isinstance(shard, np.ndarray):
            return shard[boxes.index(box, chunk)]
        # JAX keeps the host copy of an array for as long as the array lives, so fetch from a temporary one.
        if box == chunk:
            return np.asarray(jax.device_put(shard, may_alias=False))
        starts = [start - base for (start, _), (base, _) in zip(box, chunk, strict=True)]
        return np.asarray(jax.lax.dynamic_slice(shard, starts, boxes.shape_of(box)))


@lru_cache(maxsize=1024)
def _placement(sharding: jax.sharding.Sharding) -> tuple[Sharding | None, bool, bool]:
    """The sharding as it is stored, whether the data is in host memory, and whether one device has all of it."""
    if not sharding.is_fully_addressable:
        raise TypeError("it is sharded over several processes, and only a single process can save")
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise TypeError("its shards are unreduced partial sums; reshard it first")
    in_host_memory = all(device.platform == "cpu" for device in sharding.device_set)  # type: ignore[attr-defined]
    return shardings.describe(sharding), in_host_memory, sharding.is_fully_replicated


class DenseSchema(ArraySchema):
    on_device = True

    def accepts(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def encode(self, value: Any) -> Array:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("it is a tracer; call save outside jit")
        if value.is_deleted():
            raise TypeError("it has been deleted, or donated to a jitted function")
        sharding, in_host_memory, is_whole = _placement(value.sharding)
        if in_host_memory and is_whole:
            return Array(HostTensor(np.asarray(value)), TensorKind.DENSE, sharding)
        return Array(DeviceTensor(value, in_host_memory=in_host_memory), TensorKind.DENSE, sharding)
