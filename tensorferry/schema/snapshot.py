"""Make flattened leaves independent of the caller's arrays, which may then be donated or overwritten."""

from functools import partial
from typing import Any

import jax
import msgspec
import numpy as np

from tensorferry import boxes, machine
from tensorferry.boxes import Box
from tensorferry.checkpoint import Array, Leaves
from tensorferry.copying import copy_into
from tensorferry.dtypes import NDArray
from tensorferry.host_tensor import HostTensor
from tensorferry.parallel import Job, Runner
from tensorferry.schema import SCHEMAS
from tensorferry.schema.base import stored
from tensorferry.schema.device_tensor import DeviceTensor
from tensorferry.tensor import IO_BYTES, Stored


def take(leaves: Leaves) -> bool:
    """Copy each shard on its device where there is room, and else to the host. False if the host has no room either.

    A JAX array on the CPU needs no copy: JAX does not reuse a buffer while NumPy has a view of it.
    """
    room: dict[Any, int] = {}
    on_device: list[tuple[DeviceTensor, Box]] = []
    to_host: list[tuple[Any, Stored, Box]] = []
    for path, leaf in leaves.items():
        if not isinstance(leaf, Array):
            continue
        if not SCHEMAS[leaf.kind].on_device:
            to_host.append((path, stored(leaf), boxes.whole(leaf.tensor.shape)))
        elif isinstance(tensor := leaf.tensor, DeviceTensor):
            for box, shard in tensor.shards.items():
                if isinstance(shard, np.ndarray):
                    if tensor.sharding.memory_kind == "pinned_host":
                        to_host.append((path, tensor, box))
                    continue
                [device] = shard.devices()
                if device not in room:
                    room[device] = spare_bytes(device)
                if (size := shard.on_device_size_in_bytes()) <= room[device]:
                    room[device] -= size
                    on_device.append((tensor, box))
                else:
                    to_host.append((path, tensor, box))
    if sum(source.bytes_in(box) for _, source, box in to_host) > machine.free_memory_bytes() // 2:
        return False

    copies = jax.device_put([tensor.shards[box] for tensor, box in on_device], may_alias=False)
    for (path, source, box), array in zip(to_host, _read([each[1:] for each in to_host]), strict=True):
        if isinstance(source, DeviceTensor):
            source.shards[box] = array
        else:
            leaves[path] = msgspec.structs.replace(leaves[path], tensor=HostTensor(array))
    for (tensor, box), copy in zip(on_device, jax.block_until_ready(copies), strict=True):
        tensor.shards[box] = copy
    return True


def spare_bytes(device: Any) -> int:
    """What a copy may take. The next step will again reach the peak so far, and may want more or find it fragmented."""
    stats = device.memory_stats() or {}
    limit_bytes = stats.get("bytes_limit", 0)
    return (limit_bytes - stats.get("peak_bytes_in_use", limit_bytes)) // 2


def _read(regions: list[tuple[Stored, Box]]) -> list[NDArray]:
    def fill(source: Stored, piece: Box, out: NDArray) -> None:
        copy_into(out, source.read(piece))

    arrays, jobs = [], []
    for source, box in regions:
        shape = boxes.shape_of(box)
        arrays.append(array := machine.allocate_bytes(source.bytes_in(box)).view(source.dtype).reshape(shape))
        cell = boxes.contiguous_cell(shape, source.piece_scale * IO_BYTES // source.dtype.itemsize)
        jobs += [Job(partial(fill, source, piece, array[boxes.index(piece, box)])) for piece in boxes.tiles(box, cell)]
    Runner(machine.memory_budget()).run(jobs)
    return arrays
