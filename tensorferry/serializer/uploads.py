"""Send a plan's data files to a bucket, and take over those that an interrupted try finished."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorferry import documents
from tensorferry.dtypes import NDArray
from tensorferry.serializer import manifest
from tensorferry.serializer.grouping import FilePlan, Plan, Write
from tensorferry.storage import network
from tensorferry.storage.gcs import journal
from tensorferry.storage.gcs.objects import AbsentError, Object
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.gcs.upload import Upload
from tensorferry.tensor import IO_BYTES
from tensorferry.units import MiB

# Small parts keep every connection busy, and large ones spend less on round trips and on the fee for each request.
MIN_PART_BYTES, MAX_PART_BYTES = 16 * MiB, 32 * MiB


class _Finished(msgspec.Struct):
    file: Object
    block_sums: list[int]


class Uploads:
    def __init__(self, plan: Plan, folder: GcsPath, names: list[str], sums: list[int], content: str | None) -> None:
        """`sums` is where the checksums of the blocks are kept. `content` identifies the tensors' values."""
        self._staging, write_id = journal.around(folder.prefix)
        # A reader that holds the index of the checkpoint that this one replaces must not find these files by it.
        self.names = [name.replace("-", f"-{write_id}-", 1) for name in names]
        self._plan, self._folder, self._sums, self._content = plan, folder, sums, content
        wanted = max(MIN_PART_BYTES, min(plan.write_bytes // (2 * network.THREADS), MAX_PART_BYTES))
        self._part_bytes = min(wanted, plan.budget_bytes // network.THREADS)
        # The first part has the header too.
        self._uploads = [
            Upload(folder / name, file.size, max(self._part_bytes, IO_BYTES) + min(len(file.header), MAX_PART_BYTES))
            for name, file in zip(self.names, plan.files, strict=True)
        ]

    def start(self) -> Plan:
        """The work that is left to do, with one write for each part."""
        plan, earlier = self._plan, self._earlier_tries()
        done = network.each(lambda number: self._is_done(number, earlier), range(len(plan.files)))
        part_bytes = self._part_bytes
        phases = [
            replace(phase, writes=_as_parts([w for w in phase.writes if w.nbytes and not done[w.file]], part_bytes))
            for phase in plan.phases
        ]
        left = [replace(f, size=len(f.header)) if is_done else f for f, is_done in zip(plan.files, done, strict=True)]
        return replace(plan, files=left, phases=[phases[0], *(phase for phase in phases[1:] if phase.writes)])

    def put(self, write: Write, arrays: list[NDArray]) -> None:
        header, offset = self._plan.files[write.file].header, write.offset
        if offset == len(header):
            arrays, offset = [np.frombuffer(header, np.uint8), *arrays], 0
        if stored := self._uploads[write.file].put(arrays, offset):
            self._record(write.file, stored)

    def _is_done(self, number: int, earlier: dict[str, list[Object]]) -> bool:
        file, bucket, name = self._plan.files[number], self._folder.bucket, (self._folder / self.names[number]).key
        if file.size == len(file.header):
            bucket.put(name, file.header)
            return True
        for record in earlier.get(self._key(file), ()):
            try:
                finished = documents.decode(bucket.read_all(record), _Finished, bucket.uri(record.name))
                stored = bucket.compose([finished.file], name, keep=True)  # its writer may still be running
            except AbsentError:
                continue
            for block, value in zip(_blocks(file), finished.block_sums, strict=True):
                self._sums[block] = value
            self._record(number, stored)
            return True
        return False

    def _earlier_tries(self) -> dict[str, list[Object]]:
        found = defaultdict(list)
        if self._content is not None:
            for each in self._folder.bucket.listing(journal.beside(self._staging), deep=True)[0]:
                found[each.name.rpartition(f"/{journal.FINISHED}")[2]].append(each)
        return found

    def _record(self, number: int, stored: Object) -> None:
        if self._content is not None:
            file = self._plan.files[number]
            record = msgspec.json.encode(_Finished(stored, [self._sums[block] for block in _blocks(file)]))
            self._folder.bucket.put(self._staging + journal.FINISHED + self._key(file), record)

    def _key(self, file: FilePlan) -> str:
        return xxh3_128_hexdigest(f"{self._content}".encode() + file.header)


def _blocks(file: FilePlan) -> list[int]:
    counts = ((entry.first_block, manifest.block_count(entry.tensor.shape, entry.block)) for entry in file.entries)
    return [block for first, count in counts for block in range(first, first + count)]


def _as_parts(writes: list[Write], part_bytes: int) -> list[Write]:
    """Join neighbours, unless they share chunks with others, which would then have to be kept for longer."""
    parts: list[Write] = []
    for write in writes:
        last = parts[-1] if parts else None
        if (
            last is None
            or last.chunks
            or write.chunks
            or (last.file, last.offset + last.nbytes, last.boxes is None) != (write.file, write.offset, not write.boxes)
            or last.nbytes + write.nbytes > part_bytes
        ):
            parts.append(replace(write))
            continue
        last.nbytes += write.nbytes
        last.work_bytes += write.work_bytes
        last.entries = last.entries + write.entries
        last.boxes = last.boxes and last.boxes + (write.boxes or [])
        last.small_sources = last.small_sources + write.small_sources
    for part in parts:
        part.work_bytes += part.nbytes  # the request's body
    return parts
