"""Divide the writing of a checkpoint among hosts. Every host works out the same answer from metadata."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorferry import boxes
from tensorferry.boxes import Box
from tensorferry.derived import crop
from tensorferry.disjoint import connected
from tensorferry.tensor import Tensor, trace
from tensorferry.units import GiB, KiB

Holders: TypeAlias = Mapping[tuple[int, ...], Sequence[Box]]
"""A tensor's shards, by the hosts that have them."""

_PARTS_PER_SHARE = 16  # so that placing the last part moves a host's load by about 6%
_MIN_HELD_PART_BYTES = 256 * KiB
_MIN_CONVERTED_PART_BYTES = 1 * GiB  # smaller tensors stay whole entries, which safetensors readers can use


class Part(NamedTuple):
    """A box of the tensor at position `tensor`. The parts of one tensor form a regular grid."""

    tensor: int
    box: Box


def of_held(tensors: Sequence[Tensor], holders: Sequence[Holders], count: int) -> list[list[Part]]:
    """Each host's parts of tensors that are in the hosts' memory. Of the hosts that hold a part, one writes it."""
    max_bytes = _part_bytes(tensors, count, _MIN_HELD_PART_BYTES)
    choices: list[tuple[tuple[int, ...], int, Part]] = []
    for number, (tensor, held) in enumerate(zip(tensors, holders, strict=True)):
        is_replicated = any(len(hosts) > 1 for hosts in held)
        for hosts, shards in held.items():
            for shard in shards:
                cut = _cut(tensor, shard, max_bytes) if is_replicated else [shard]
                choices += [(hosts, tensor.bytes_in(box), Part(number, box)) for box in cut]
    loads = [0] * count
    shares: list[list[Part]] = [[] for _ in loads]
    for hosts, nbytes, part in sorted(choices, key=lambda choice: (len(choice[0]), -choice[1])):
        host = min(hosts, key=loads.__getitem__)
        loads[host] += nbytes
        shares[host].append(part)
    return list(map(sorted, shares))


def of_stored(tensors: Sequence[Tensor], count: int, *, may_cut: bool) -> list[list[Part]]:
    """Each host's parts of tensors that any host can compute from stored ones.

    Parts that draw on the same source chunks go to one host. If they are too much for it, they go to as few hosts as
    have the room, and never to all, since each of those reads the chunks again.
    """
    max_bytes = _part_bytes(tensors, count, _MIN_CONVERTED_PART_BYTES)
    parts = []
    for number, tensor in enumerate(tensors):
        everything = boxes.whole(tensor.shape)
        parts += [Part(number, box) for box in (_cut(tensor, everything, max_bytes) if may_cut else [everything])]
    sizes = {part: tensors[part.tensor].bytes_in(part.box) for part in parts}
    groups = [(sum(map(sizes.__getitem__, group)), group) for group in _sharing_chunks(tensors, parts)]
    limit = sum(sizes.values()) / count * (1 + 1 / (2 * _PARTS_PER_SHARE))
    loads = [0] * count
    shares: list[list[Part]] = [[] for _ in loads]
    for nbytes, group in sorted(groups, key=lambda pair: -pair[0]):
        emptiest = sorted(range(count), key=loads.__getitem__)[: max(count - 1, 1)]
        room = itertools.accumulate(limit - loads[host] for host in emptiest)
        hosts = emptiest[: next((n for n, total in enumerate(room, 1) if total >= nbytes), len(emptiest))]
        for part in group:
            host = _next_host(hosts, loads, nbytes, sizes[part])
            nbytes -= sizes[part]
            loads[host] += sizes[part]
            shares[host].append(part)
    return list(map(sorted, shares))


def _next_host(hosts: list[int], loads: list[int], left_bytes: int, part_bytes: int) -> int:
    """Fill `hosts` in turn to one level, so that each takes an unbroken run of parts. Drops those that are full."""
    level = (sum(loads[host] for host in hosts) + left_bytes) / len(hosts)
    while len(hosts) > 1 and loads[hosts[0]] + part_bytes / 2 > level:
        del hosts[0]
    return hosts[0]


def _part_bytes(tensors: Sequence[Tensor], count: int, at_least: int) -> int:
    return max(sum(tensor.nbytes for tensor in tensors) // (count * _PARTS_PER_SHARE), at_least)


def _cut(tensor: Tensor, box: Box, max_bytes: int) -> list[Box]:
    if tensor.bytes_in(box) <= max_bytes:
        return [box]
    elements = max_bytes // tensor.dtype.itemsize
    return list(boxes.tiles(box, boxes.even_cell(boxes.shape_of(box), elements, elements // 64)))


def _sharing_chunks(tensors: Sequence[Tensor], parts: list[Part]) -> list[list[Part]]:
    seen: defaultdict[Tensor, set[Box]] = defaultdict(set)

    def chunks(part: Part) -> list[object]:
        keys: list[object] = []
        tensor = crop(tensors[part.tensor], part.box)
        for source, box in trace(tensor, boxes.whole(tensor.shape))[0]:
            if source.random_access:
                continue
            cells = tuple(
                (start // size, -(-stop // size)) for (start, stop), size in zip(box, source.chunk, strict=True)
            )
            keys.append((source, cells))
            if cells not in seen[source]:  # every layer of a stacked array needs the same thousands of chunks
                seen[source].add(cells)
                keys += [(source, cell) for cell in itertools.product(*itertools.starmap(range, cells))]
        return keys

    return connected(parts, chunks)
