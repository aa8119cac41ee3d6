"""Which processes hold each part of a tree, and whether they agree about it."""

from collections import defaultdict
from functools import cache
from typing import Any

import jax
import msgspec
from xxhash import xxh3_64

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.checkpoint import Array, Checkpoint, Leaf, name_of
from tensorferry.dtypes import NAMES, as_bytes
from tensorferry.errors import RequestError, listing
from tensorferry.schema import pytree
from tensorferry.schema.device_tensor import DeviceTensor
from tensorferry.serializer import shares
from tensorferry.serializer.shares import Holders, Part
from tensorferry.team.protocol import Team
from tensorferry.tensor import IO_BYTES, Tensor, evaluate


def spans_processes(tree: Any) -> bool:
    found: list[bool] = []

    def look(_: object, leaf: Any) -> Any:
        arrays = (each for each in jax.tree.leaves(leaf) if isinstance(each, jax.Array))
        found.extend(
            not isinstance(each, jax.core.Tracer) and not each.sharding.is_fully_addressable for each in arrays
        )
        return leaf

    pytree.map_leaves(look, tree)
    return any(found)


def own_parts(checkpoint: Checkpoint) -> list[Part]:
    """What this process writes."""
    tensors = [leaf.tensor for leaf in checkpoint.arrays().values()]
    everyone, holders_of = tuple(range(jax.process_count())), cache(_holders)
    holders = [
        holders_of(t.sharding, t.shape)
        if isinstance(t, DeviceTensor) and _is_global(t) and t.nbytes
        else {everyone: [boxes.whole(t.shape)]}
        for t in tensors
    ]
    return shares.of_held(tensors, holders, len(everyone))[jax.process_index()]


def require_agreement(team: Team, checkpoint: Checkpoint, target: str) -> None:
    """Any process may write a leaf that each has a copy of, so the copies must be equal."""
    ours = [(name_of(path), _digest(leaf)) for path, leaf in checkpoint.leaves.items()]
    their_target, theirs = team.broadcast((target, ours), tuple[str, list[tuple[str, int]]])
    if their_target != target:
        raise RequestError(
            f"Process 0 saves to {their_target}, and process {team.index} to {target}. Give all one path."
        )
    if theirs != ours:
        different = list(dict(set(ours) ^ set(theirs)))
        raise RequestError(
            f"Processes 0 and {team.index} differ in {listing(sorted(different)) or 'the order of their leaves'}. "
            "All must save the same tree, with equal values in each leaf that is not a global array. To keep a value "
            "for each process, make them one array with jax.make_array_from_process_local_data."
        )


def _is_global(tensor: Tensor) -> bool:
    return isinstance(tensor, DeviceTensor) and not tensor.sharding.is_fully_addressable


def _holders(sharding: jax.sharding.Sharding, shape: Shape) -> Holders:
    processes: defaultdict[Box, set[int]] = defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        processes[boxes.from_slices(index, shape)].add(device.process_index)  # type: ignore[attr-defined]
    holders = defaultdict(list)
    for box in sorted(processes):
        holders[tuple(sorted(processes[box]))].append(box)
    return holders


def _digest(leaf: Leaf) -> int:
    if not isinstance(leaf, Array):
        return xxh3_64(msgspec.json.encode(leaf)).intdigest()
    tensor = leaf.tensor
    digest = xxh3_64(msgspec.json.encode([NAMES[tensor.dtype], tensor.shape, leaf.key_impl, leaf.composite]))
    if _is_global(tensor):
        digest.update(msgspec.json.encode(leaf.sharding))
    else:
        cell = boxes.contiguous_cell(tensor.shape, IO_BYTES // tensor.dtype.itemsize)
        for box in boxes.tiles(boxes.whole(tensor.shape), cell):
            digest.update(as_bytes(evaluate(tensor, box)).data)
    return digest.intdigest()
