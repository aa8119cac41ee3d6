"""Turn tensors into data files and writes, in time linear in their number.

Tensors that draw on the same stored tensor form a group, which is scheduled as one so that each source chunk is read
once. Files are filled in the order of the schedule. Small neighbours share a vectored write, and a large tensor is
written in pieces.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorferry import boxes
from tensorferry.boxes import Box
from tensorferry.disjoint import connected
from tensorferry.limits import MAX_HEADER_BYTES
from tensorferry.serializer import header, manifest, schedule
from tensorferry.serializer.schedule import Entry, Schedule
from tensorferry.tensor import IO_BYTES, Need, Stored, Tensor, sources

ONE_FILE_BYTES = 1 << 62
"""A `max_file_bytes` that never starts a second file."""

_BATCH_TENSORS = 1024  # what one vectored write takes
_HEADER_ENTRY_BYTES = 100  # beyond the name and the shape


@dataclass(slots=True)
class Write:
    """One unbroken range of one file."""

    file: int
    offset: int
    nbytes: int = 0
    entries: list[Entry] = field(default_factory=list)
    boxes: list[Box] | None = None
    """The part of each entry. None means that all are small stored tensors, read whole."""
    work_bytes: int = 0
    chunks: list[Need] = field(default_factory=list)
    small_sources: list[Stored] = field(default_factory=list)


@dataclass(frozen=True)
class Phase:
    writes: list[Write]
    spilled: list[Need] = field(default_factory=list)
    """Source boxes that go through the scratch file before the writes start."""

    @property
    def scratch_bytes(self) -> int:
        return sum(tensor.bytes_in(box) for tensor, box in self.spilled)


@dataclass(frozen=True)
class FilePlan:
    entries: list[Entry]
    header: bytes
    size: int


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    """In the order given, which is the order of the checksums."""
    files: list[FilePlan]
    phases: list[Phase]
    block_count: int
    budget_bytes: int
    cache_bytes: int
    read_bytes: int

    @property
    def write_bytes(self) -> int:
        return sum(file.size - len(file.header) for file in self.files)

    @property
    def scratch_bytes(self) -> int:
        return max(phase.scratch_bytes for phase in self.phases)


def plan(tensors: Iterable[tuple[str, Tensor]], *, budget_bytes: int, max_file_bytes: int) -> Plan:
    entries, plain, others = [], [], []
    block_count = read_bytes = 0
    for name, tensor in tensors:
        block = manifest.block_shape(tensor.shape, tensor.dtype.itemsize, tensor.nbytes)
        entries.append(entry := Entry(name, tensor, block, block_count))
        block_count += manifest.block_count(tensor.shape, block)
        if block is None and isinstance(tensor, Stored):
            plain.append(entry)
            read_bytes += tensor.stored_bytes
        else:
            others.append(entry)
    plain = _widest_first(plain)
    groups = connected(_widest_first(others), lambda entry: sources(entry.tensor))
    schedules = [schedule.make(group, budget_bytes) for group in groups]

    scheduled = {id(piece.entry): piece.entry for each in schedules for piece in each.pieces}
    files = _place([*scheduled.values(), *plain], max_file_bytes)
    return Plan(
        entries=entries,
        files=files,
        phases=_phases(schedules, plain),
        block_count=block_count,
        budget_bytes=budget_bytes,
        cache_bytes=max((each.cache_bytes for each in schedules), default=0),
        read_bytes=read_bytes + sum(each.read_bytes for each in schedules),
    )


def _widest_first(entries: list[Entry]) -> list[Entry]:
    """safetensors allows no padding, so this order is what aligns every tensor to its element size."""
    by_width = defaultdict(list)
    for entry in entries:
        by_width[entry.tensor.dtype.itemsize].append(entry)
    return [entry for width in sorted(by_width, reverse=True) for entry in by_width[width]]


def _place(entries: list[Entry], max_file_bytes: int) -> list[FilePlan]:
    """Give each entry its file and offset. A tensor larger than the limit gets a file to itself."""
    contents: list[list[Entry]] = [[]]
    data_bytes = header_bytes = 0
    for entry in entries:
        entry_header_bytes = 6 * len(entry.name) + 21 * len(entry.tensor.shape) + _HEADER_ENTRY_BYTES  # at worst
        data_bytes += entry.tensor.nbytes
        header_bytes += entry_header_bytes
        if contents[-1] and (data_bytes > max_file_bytes or header_bytes > MAX_HEADER_BYTES):
            contents.append([])
            data_bytes, header_bytes = entry.tensor.nbytes, entry_header_bytes
        contents[-1].append(entry)

    files = []
    for number, content in enumerate(map(_widest_first, contents)):
        encoded = header.encode((entry.name, entry.tensor) for entry in content)
        offset = len(encoded)
        for entry in content:
            entry.file, entry.offset = number, offset
            offset += entry.tensor.nbytes
        files.append(FilePlan(content, encoded, offset))
    return files


def _phases(schedules: list[Schedule], plain: list[Entry]) -> list[Phase]:
    direct: list[Write] = []
    phases = [Phase(direct)]
    for each in schedules:
        if each.spilled:
            phases.append(Phase([], each.spilled))
        writes = phases[-1].writes if each.spilled else direct
        for number, piece in enumerate(each.pieces):
            entry, tensor = piece.entry, piece.entry.tensor
            offset = entry.offset + boxes.flat_start(piece.box, tensor.shape) * tensor.dtype.itemsize
            # A write that spanned two groups would keep the chunks of both in memory at once.
            alone = number == 0 and bool(writes and writes[-1].chunks)
            write = _write_for(writes, entry, offset, tensor.bytes_in(piece.box), alone=alone)
            write.boxes = write.boxes or []
            write.boxes.append(piece.box)
            write.work_bytes += piece.work_bytes
            write.chunks += piece.chunks
            write.small_sources += piece.small_sources
    for number, entry in enumerate(plain):
        write = _write_for(direct, entry, entry.offset, entry.tensor.nbytes, alone=number == 0)
        write.work_bytes = write.nbytes
    return phases


def _write_for(writes: list[Write], entry: Entry, offset: int, nbytes: int, *, alone: bool) -> Write:
    """Add a range to the last write if it continues it and there is room, or else to a new one."""
    write = writes[-1] if writes and not alone else None
    if (
        write is None
        or write.file != entry.file
        or write.offset + write.nbytes != offset
        or write.nbytes + nbytes > IO_BYTES
        or len(write.entries) >= _BATCH_TENSORS
    ):
        writes.append(write := Write(entry.file, offset))
    write.entries.append(entry)
    write.nbytes += nbytes
    return write
