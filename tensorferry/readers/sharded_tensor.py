"""A tensor that several hosts wrote: a regular grid of shards, each a tensor of its own."""

import itertools
from collections.abc import Iterator, Sequence

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.dtypes import NDArray
from tensorferry.tensor import Stored


class ShardedTensor(Stored):
    """Its chunks are those of its shards, so the last one within each shard may be cut short."""

    __slots__ = ("shards",)

    def __init__(self, shape: Shape, shards: Sequence[Stored]) -> None:
        super().__init__(shards[0].dtype, shape)
        self.shards = shards

    @property
    def chunk(self) -> Shape:
        return self.shards[0].chunk

    @property
    def grain(self) -> Shape:
        return self.shards[0].grain

    @property
    def stored_bytes(self) -> int:
        return sum(shard.stored_bytes for shard in self.shards)

    def chunks(self, region: Box | None = None) -> Iterator[Box]:
        axes = []
        everything = boxes.whole(self.shape)
        for axis, wanted in enumerate(region or everything):
            shards = boxes.cells((wanted,), (self.shards[0].shape[axis],), (everything[axis],))
            parts = [(boxes.intersect((wanted,), shard) or (), shard) for shard in shards]
            axes.append([cell[0] for part, shard in parts for cell in boxes.cells(part, (self.chunk[axis],), shard)])
        return itertools.product(*axes)

    def read_chunk(self, chunk: Box, out: NDArray) -> None:
        shape = self.shards[0].shape
        within = tuple(
            (start % size, start % size + stop - start) for (start, stop), size in zip(chunk, shape, strict=True)
        )
        self.shards[boxes.cell_number(chunk, shape, self.shape)].read_chunk(within, out)
