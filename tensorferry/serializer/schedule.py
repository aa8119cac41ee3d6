"""Order one group's output by its source, and decide where shared chunks wait.

A chunk that only one piece of output needs is read by that piece. A chunk that several need stays in memory from the
first to the last. If that would take more than the budget allows, the group's sources go through a scratch file.
"""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.parallel import cache_budget
from tensorferry.tensor import IO_BYTES, Need, Stored, Tensor, sources, trace

_SMALL_BYTES = 1 << 16  # below this, a read of its own costs more than the bytes do
_RUN_BYTES = 256  # a column narrower than this wastes most of each cache line and page that it touches
_PIECES_PER_BUDGET = 16  # a piece in the making takes about four times its size, and two run beside the cache


class Entry(msgspec.Struct, gc=False):
    """One tensor to write, and where it goes."""

    name: str
    tensor: Tensor
    block: Shape | None
    first_block: int
    file: int = 0
    offset: int = 0


class Piece(msgspec.Struct, gc=False):
    entry: Entry
    box: Box
    work_bytes: int
    chunks: list[Need]
    """The chunks that it shares with other pieces."""
    small_sources: list[Stored]
    """The small tensors that only it needs, which can be read together."""


@dataclass(frozen=True, slots=True)
class Schedule:
    pieces: list[Piece]
    read_bytes: int
    cache_bytes: int = 0
    spilled: list[Need] = field(default_factory=list)


def make(group: list[Entry], budget_bytes: int) -> Schedule:
    largest = budget_bytes // _PIECES_PER_BUDGET
    scale = max((source.piece_scale for source in sources(group[0].tensor)), default=1) if group[0].block else 1
    pieces, _, read_bytes = _cut(group, min(scale * IO_BYTES, largest), largest // 2)
    cache_bytes = _peak_bytes(pieces)
    if cache_bytes <= cache_budget(budget_bytes):
        return Schedule(pieces, read_bytes, cache_bytes)
    # With no cache to make room for, pieces can be large, which keeps the scratch file's fragments large.
    pieces, needs, _ = _cut(group, largest, largest)
    for piece in pieces:
        piece.chunks, piece.small_sources = [], []
    return Schedule(pieces, read_bytes, spilled=needs)


def _cut(group: list[Entry], piece_bytes: int, max_piece_bytes: int) -> tuple[list[Piece], list[Need], int]:
    """The group's pieces in source order, the source boxes that they need, and the stored bytes behind those."""
    ranked: list[tuple[tuple[int, Box], Piece]] = []
    all_needs: dict[Need, None] = {}
    source_rank: dict[Stored, int] = {}
    known: dict[Need, Need] = {}  # one object for each chunk, however many pieces list it
    uses: Counter[Need] = Counter()
    for entry in group:
        for box in _piece_boxes(entry, piece_bytes, max_piece_bytes):
            needs, work_bytes = trace(entry.tensor, box)
            chunks: list[Need] = []
            rank: tuple[int, Box] = (0, ())
            for number, (source, region) in enumerate(needs):
                source_rank.setdefault(source, len(source_rank))
                if source.random_access:
                    continue
                all_needs[source, region] = None
                chunks += [known.setdefault((source, chunk), (source, chunk)) for chunk in source.chunks(region)]
                if number == 0 and chunks:
                    rank = (source_rank[source], chunks[-1][1])
            uses.update(chunks)
            ranked.append((rank, Piece(entry, box, work_bytes, chunks, [])))
    pieces = [piece for _, piece in sorted(ranked, key=lambda pair: pair[0])]
    for piece in pieces:
        piece.small_sources = [
            s for s, box in piece.chunks if uses[s, box] == 1 and s.bytes_in(box) == s.nbytes <= _SMALL_BYTES
        ]
        piece.chunks = [chunk for chunk in dict.fromkeys(piece.chunks) if uses[chunk] > 1]
    return pieces, list(all_needs), sum(source.stored_bytes for source in source_rank)


def _piece_boxes(entry: Entry, piece_bytes: int, max_piece_bytes: int) -> list[Box]:
    tensor, everything = entry.tensor, boxes.whole(entry.tensor.shape)
    if entry.block is None:
        return [everything]
    while True:
        cell = boxes.contiguous_cell(tensor.shape, piece_bytes // tensor.dtype.itemsize, entry.block)
        piece_bytes *= 2
        if cell == tensor.shape or piece_bytes > max_piece_bytes or not _reads_narrow_columns(tensor, cell):
            return list(boxes.tiles(everything, cell))


def _reads_narrow_columns(tensor: Tensor, cell: Shape) -> bool:
    for source, box in trace(tensor, boxes.whole(cell))[0][:1]:
        run_bytes = source.dtype.itemsize
        for extent, size in zip(reversed(boxes.shape_of(box)), reversed(source.shape), strict=True):
            run_bytes *= extent
            if extent < size:
                return run_bytes < _RUN_BYTES
    return False


def _peak_bytes(pieces: list[Piece]) -> int:
    """The most that the cache must hold if the pieces run in this order."""
    last_user = {chunk: number for number, piece in enumerate(pieces) for chunk in piece.chunks}
    held: dict[Need, int] = {}
    peak = total = 0
    for number, piece in enumerate(pieces):
        for chunk in piece.chunks:
            if chunk not in held:
                held[chunk] = chunk[0].bytes_in(chunk[1])
                total += held[chunk]
        peak = max(peak, total)
        total -= sum(held.pop(chunk) for chunk in piece.chunks if last_user[chunk] == number)
    return peak
