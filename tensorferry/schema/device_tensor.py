"""A JAX array as a stored tensor, read shard by shard so that the whole of it is never on the host.

From an accelerator, each piece goes through pinned host memory, which is many times faster than `device_get`. XLA
reuses what is freed, so the pinned memory is that of the pieces in flight.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Self

import jax
import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.copying import contiguous, copy_into
from tensorferry.dtypes import NDArray
from tensorferry.host_tensor import storable
from tensorferry.tensor import Stored

_ACCELERATOR_PIECE_SCALE = 4  # starting a transfer holds the GIL for about as long as 4 MiB take to arrive


class DeviceTensor(Stored):
    __slots__ = ("_chunk", "piece_scale", "sharding", "shards")
    random_access = True

    def __init__(self, array: jax.Array, *, in_host_memory: bool) -> None:
        super().__init__(storable(array.dtype), array.shape)
        self.sharding = array.sharding
        self.piece_scale = 1 if in_host_memory else _ACCELERATOR_PIECE_SCALE
        self._chunk: Shape = tuple(max(size, 1) for size in array.sharding.shard_shape(array.shape))
        self.shards: dict[Box, Any] = {}
        """One copy of each shard that this process has: a NumPy array, or a JAX array on one device."""
        for shard in array.addressable_shards:
            if (box := boxes.from_slices(shard.index, array.shape)) not in self.shards:
                self.shards[box] = np.asarray(shard.data) if in_host_memory else shard.data

    @property
    def chunk(self) -> Shape:
        return self._chunk

    def read(self, box: Box) -> NDArray:
        return self._join(box, self._start(box))

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        copy_into(out, self.read(chunk))

    @classmethod
    def read_many(cls, tensors: Sequence[Self]) -> list[NDArray]:
        started = [(tensor, box := boxes.whole(tensor.shape), tensor._start(box)) for tensor in tensors]
        return [contiguous(tensor._join(box, parts)) for tensor, box, parts in started]

    def _start(self, box: Box) -> dict[Box, Any]:
        """Each shard's part of `box`, on the host or on its way there."""
        parts = {}
        for chunk in self.chunks(box):
            common, shard = boxes.intersect(box, chunk) or (), self.shards[chunk]
            if isinstance(shard, np.ndarray):
                parts[common] = shard[boxes.index(common, chunk)]
                continue
            if common != chunk:
                starts = np.array(
                    [start - base for (start, _), (base, _) in zip(common, chunk, strict=True)], np.uint32
                )
                shard = _slice(shard, starts, boxes.shape_of(common))
            # JAX keeps the host copy of an array for as long as the array lives, so this must be a temporary one.
            parts[common] = jax.device_put(shard, _pinned_memory(shard.sharding), may_alias=False)
        return parts

    def _join(self, box: Box, parts: dict[Box, Any]) -> NDArray:
        if box in parts:
            return np.asarray(parts[box])
        out = np.empty(boxes.shape_of(box), self.dtype)
        for common, part in parts.items():
            copy_into(out[boxes.index(common, box)], np.asarray(part))
        return out


@partial(jax.jit, static_argnums=2)
def _slice(shard: jax.Array, starts: jax.Array, shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(shard, list(starts), shape)


@cache
def _pinned_memory(sharding: Any) -> jax.sharding.Sharding | None:
    [device] = sharding.device_set
    has_it = any(memory.kind == "pinned_host" for memory in device.addressable_memories())
    return sharding.with_memory_kind("pinned_host") if has_it else None
