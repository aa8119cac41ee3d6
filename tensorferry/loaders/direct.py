"""Read tensors into one host buffer for each distinct shard, and hand the buffers to JAX.

Each stored chunk is read once, straight into its buffer where it is contiguous there. On CPU JAX adopts the buffers,
so a load makes no other copy. Work goes in waves, which bounds the host memory when the devices are accelerators.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import jaxlib.xla_client
import msgspec

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.casting import change_dtype
from tensorferry.dtypes import DType, NDArray
from tensorferry.machine import allocate_large
from tensorferry.parallel import Job, Runner
from tensorferry.schema import shardings
from tensorferry.selection import Selected
from tensorferry.tensor import IO_BYTES, Stored, read_many
from tensorferry.units import GiB, MiB

_SMALL_BYTES = 2 * MiB  # tensors below this share an allocation and a read
_BATCH_BYTES = 2 * IO_BYTES
_BATCH_TENSORS = 2048
_DEVICE_WAVE_BYTES = 1 * GiB


class Target(msgspec.Struct, gc=False):
    """One tensor to load."""

    name: str
    tensor: Stored
    dtype: DType
    sharding: jax.sharding.Sharding | None
    """None asks for a NumPy array."""
    buffers: NDArray | dict[Box, NDArray] | None = None

    def boxes(self) -> Iterable[Box]:
        """The distinct parts that this process needs."""
        if self.sharding is None:
            return [boxes.whole(self.tensor.shape)]
        return dict.fromkeys(_shard_boxes(self.sharding, self.tensor.shape).values())

    def readers(self, buffers: dict[Box, NDArray]) -> Iterator[Callable[[], None]]:
        change = None if self.tensor.dtype == self.dtype else partial(change_dtype, dtype=self.dtype, name=self.name)
        return self.tensor.readers(buffers, change)


def load(targets: Sequence[Target], budget_bytes: int) -> list[Any]:
    return list(stream(targets, budget_bytes))


def stream(targets: Sequence[Target], budget_bytes: int) -> Iterator[Any]:
    """The arrays, in order and ready for use. One wave travels to its devices while the next is read."""
    place = _Placer()
    wave_bytes = budget_bytes // 2 if jax.default_backend() == "cpu" else min(budget_bytes // 2, _DEVICE_WAVE_BYTES)
    placed: list[Any] = []
    for wave in _split(targets, wave_bytes, len(targets)):
        small: list[Target] = []
        large: list[Target] = []
        for target in wave:
            (small if _is_read_whole(target) else large).append(target)
        jobs = _chunk_jobs(large)
        jobs += [Job(partial(_read_small, batch)) for batch in _split(small, _BATCH_BYTES, _BATCH_TENSORS)]
        Runner(budget_bytes).run(jobs)
        yield from jax.block_until_ready(placed)
        placed = [place(target) for target in wave]
    yield from jax.block_until_ready(placed)


def put(
    buffers: dict[Box, NDArray], shape: Shape, dtype: DType, sharding: jax.sharding.Sharding, committed: bool
) -> jax.Array:
    """An array on the default device stays uncommitted, as a new one is, so that it can join any computation."""
    if not committed:
        return jax.device_put(buffers[boxes.whole(shape)])
    if not buffers:  # the mesh is on other processes
        return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)
    return jax.make_array_from_callback(shape, sharding, lambda i: buffers[boxes.from_slices(i or (), shape)], dtype)


def _is_read_whole(target: Target) -> bool:
    """A small selection may lie all over a large tensor, and other processes' shards are not ours to read."""
    tensor, sharding = target.tensor, target.sharding
    is_ours = sharding is None or sharding.is_fully_addressable or sharding.is_fully_replicated
    return tensor.nbytes < _SMALL_BYTES and is_ours and type(tensor) is not Selected


def _split(targets: Sequence[Target], max_bytes: int, max_count: int) -> Iterator[Sequence[Target]]:
    start = total = 0
    for stop, target in enumerate(targets):
        total += target.tensor.nbytes
        if stop > start and (total > max_bytes or stop - start >= max_count):
            yield targets[start:stop]
            start, total = stop, target.tensor.nbytes
    if targets:
        yield targets[start:]


def _read_small(batch: Sequence[Target]) -> None:
    for target, array in zip(batch, read_many([target.tensor for target in batch]), strict=True):
        target.buffers = array if array.dtype == target.dtype else change_dtype(array, target.dtype, target.name)


def _chunk_jobs(targets: Sequence[Target]) -> list[Job]:
    """Give each target a buffer for each distinct shard, and a job for each chunk that those touch."""
    wanted = [target.boxes() for target in targets]
    specs = [(boxes.shape_of(box), t.dtype) for t, shards in zip(targets, wanted, strict=True) for box in shards]
    arrays = iter(allocate_large(specs))
    jobs: list[Job] = []
    for target, shards in zip(targets, wanted, strict=True):
        target.buffers = buffers = {box: next(arrays) for box in shards}
        jobs += map(Job, target.readers(buffers))
    return jobs


def _shard_boxes(sharding: jax.sharding.Sharding, shape: Shape) -> dict[Any, Box]:
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: boxes.from_slices(index or (), shape) for device, index in indices.items()}


class _Placer:
    def __init__(self) -> None:
        self._default = shardings.default()
        self._recipe = cache(self._make_recipe)

    def __call__(self, target: Target) -> Any:
        buffers, target.buffers = target.buffers, None
        if target.sharding is None:
            return next(iter(buffers.values())) if isinstance(buffers, dict) else buffers
        return self._recipe(target.sharding, target.tensor.shape, target.dtype)(buffers)

    def _make_recipe(self, sharding: jax.sharding.Sharding, shape: Shape, dtype: DType) -> Callable[[Any], jax.Array]:
        by_device = _shard_boxes(sharding, shape)
        devices, shard_boxes = list(by_device), list(by_device.values())
        indices = [boxes.index(box) for box in shard_boxes]
        committed = sharding != self._default

        def shards(buffers: Any) -> list[NDArray]:
            if type(buffers) is dict:
                return [buffers[box] for box in shard_boxes]
            return [buffers] if len(indices) == 1 and sharding.is_fully_replicated else [buffers[i] for i in indices]

        def put_publicly(buffers: Any) -> jax.Array:
            return put(dict(zip(shard_boxes, shards(buffers), strict=True)), shape, dtype, sharding, committed)

        abstract: list[Any] = []

        def put_like_first(buffers: Any) -> jax.Array:
            # The public calls spend 30 microseconds in Python to reach this one, which takes 4. Making the first
            # array through them checks the sharding and supplies the abstract value.
            if not abstract:
                abstract.append((array := put_publicly(buffers)).aval)
                return array
            return jaxlib.xla_client.batched_device_put(abstract[0], sharding, shards(buffers), devices, committed)

        return put_like_first if hasattr(jaxlib.xla_client, "batched_device_put") and devices else put_publicly
