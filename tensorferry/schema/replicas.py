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
from tensorferry.threads import Pool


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


def own_parts(team: Team, checkpoint: Checkpoint, target: str) -> list[Part]:
    """What this process writes. Raises unless all save the same thing to the same `target`."""
    arrays, owners = checkpoint.arrays(), _sole_owners(team, checkpoint)
    _require_agreement(team, checkpoint, target, owners)
    tensors = [leaf.tensor for leaf in arrays.values()]
    everyone, holders_of = tuple(range(jax.process_count())), cache(_holders)
    holders = [
        holders_of(t.sharding, t.shape)
        if isinstance(t, DeviceTensor) and _is_global(t) and t.nbytes
        else {everyone: [boxes.whole(t.shape)]}
        for t in tensors
    ]
    for number, name in enumerate(map(name_of, arrays) if owners else ()):
        if name in owners:
            holders[number] = {(owners[name],): [boxes.whole(tensors[number].shape)]}
    return shares.of_held(tensors, holders, len(everyone))[jax.process_index()]


def _sole_owners(team: Team, checkpoint: Checkpoint) -> dict[str, int]:
    """The arrays whose mesh is on one process. Only the others can tell such an array from a copy that each has."""
    seen = {}
    for path, leaf in checkpoint.arrays().items():
        if isinstance(tensor := leaf.tensor, DeviceTensor) and not tensor.shards:
            processes = {device.process_index for device in tensor.sharding.device_set}  # type: ignore[attr-defined]
            if len(processes) == 1:
                seen[name_of(path)] = processes.pop()
    return team.broadcast({name: owner for each in team.gather(seen) for name, owner in each.items()})


def _require_agreement(team: Team, checkpoint: Checkpoint, target: str, owners: dict[str, int]) -> None:
    """Any process may write a leaf that each has a copy of, so the copies must be equal."""
    leaves = zip(map(name_of, checkpoint.leaves), checkpoint.leaves.values(), strict=True)
    with Pool(1) as pool:  # in this thread, the caller's mesh would spread each piece of an array over its devices
        ours = pool.submit(lambda: [(name, _digest(leaf, name in owners)) for name, leaf in leaves]).result()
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


def _digest(leaf: Leaf, has_owner: bool) -> int:
    if not isinstance(leaf, Array):
        return xxh3_64(msgspec.json.encode(leaf)).intdigest()
    tensor = leaf.tensor
    digest = xxh3_64(msgspec.json.encode([NAMES[tensor.dtype], tensor.shape, leaf.key_impl, leaf.composite]))
    if has_owner or _is_global(tensor):
        digest.update(msgspec.json.encode(leaf.sharding))
    else:
        cell = boxes.contiguous_cell(tensor.shape, IO_BYTES // tensor.dtype.itemsize)
        for box in boxes.tiles(boxes.whole(tensor.shape), cell):
            digest.update(as_bytes(evaluate(tensor, box)).data)
    return digest.intdigest()
