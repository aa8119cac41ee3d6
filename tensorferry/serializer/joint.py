"""One checkpoint from several processes. Each writes data files of its own, and the leader commits them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.checkpoint import Checkpoint
from tensorferry.derived import crop
from tensorferry.errors import StageError, StorageError, storage_errors
from tensorferry.serializer import data_files, header, manifest, orbax_index, writer
from tensorferry.serializer.description import Written
from tensorferry.serializer.manifest import DataFile
from tensorferry.serializer.schedule import Entry
from tensorferry.serializer.shares import Part
from tensorferry.serializer.writer import Output
from tensorferry.storage.paths import AnyPath, source_path
from tensorferry.team.protocol import Team
from tensorferry.tensor import Tensor
from tensorferry.types import Progress, Result


class _Assignment(msgspec.Struct, tag=True):
    folder: str
    file_counts: list[int]


class _Finished(msgspec.Struct, tag=True):
    result: Result


class _Placed(msgspec.Struct, array_like=True, gc=False):
    tensor: int
    box: Box
    block: Shape | None
    file: int
    offset: int
    block_sums: list[int]


class _Report(msgspec.Struct):
    files: list[DataFile]
    header_sums: list[int]
    placed: list[_Placed]


class Share:
    """This process's parts of `checkpoint`, planned."""

    def __init__(
        self,
        team: Team,
        checkpoint: Checkpoint,
        parts: Sequence[Part],
        *,
        budget_bytes: int,
        max_file_bytes: int | None = None,
        plain_file: str | None = None,
    ) -> None:
        self._team, self._checkpoint, self._parts, self._plain_file = team, checkpoint, parts, plain_file
        self._tensors = writer.named_tensors(checkpoint)
        self.plan = writer.plan_files(list(map(self._named, parts)), budget_bytes, max_file_bytes, plain_file)
        self._file_count = len(self.plan.files) if parts or (team.is_leader and not self._tensors) else 0

    def write(self, publish: Callable[[Output], Result], scratch: Path | None, progress: Progress | None) -> Result:
        """Only the leader calls `publish`, which may decide to write nothing. Every process returns its result."""
        counts = self._team.gather(self._file_count)
        if self._team.is_leader:
            names = None if self._plain_file else orbax_index.storage_names(list(self._checkpoint.leaves))
            total_bytes = sum(tensor.nbytes for _, tensor in self._tensors)
            result = publish(_JointOutput(self._checkpoint, names, total_bytes, self, counts, scratch))
            return self._team.broadcast(_Finished(result)).result
        while isinstance(message := self._team.broadcast(kind=_Assignment | _Finished), _Assignment):
            try:
                self._team.gather(self._write(source_path(message.folder), message.file_counts, scratch, progress))
            except FileNotFoundError:
                raise StorageError(
                    f"This process cannot see {message.folder}, which process 0 made. "
                    "The destination must be on storage that all hosts share."
                ) from None
        return message.result

    def lead(self, folder: AnyPath, counts: list[int], scratch: Path | None, progress: Progress | None) -> Written:
        try:
            with storage_errors():
                self._team.broadcast(_Assignment(str(folder), counts))
                return self._merge(self._team.gather(self._write(folder, counts, scratch, progress), _Report))
        except BaseException as error:
            self._team.end(error)  # the folder can be cleared only once nobody writes in it
            raise

    def _named(self, part: Part) -> tuple[str, Tensor]:
        name, tensor = self._tensors[part.tensor]
        cropped = crop(tensor, part.box)
        return name if cropped is tensor else header.shard_name(name, part.box), cropped

    def _write(self, folder: AnyPath, counts: list[int], scratch: Path | None, progress: Progress | None) -> _Report:
        def advance(done_bytes: int, total_bytes: int) -> None:
            self._team.check()
            if progress:
                progress(done_bytes, total_bytes)

        if not self._file_count:
            return _Report([], [], [])
        names = writer.file_names(sum(counts), self._plain_file)[sum(counts[: self._team.index]) :][: self._file_count]
        durable, content = not self._team.is_leader, data_files.content_of(self._checkpoint)
        names, sums = data_files.write(self.plan, folder, names, scratch, advance, durable=durable, content=content)
        written, placed = Written.of(self.plan, names, sums), []
        for part, entry in zip(self._parts, written.entries, strict=True):
            stop = entry.first_block + manifest.block_count(entry.tensor.shape, entry.block)
            placed.append(_Placed(*part, entry.block, entry.file, entry.offset, sums[entry.first_block : stop]))
        return _Report(written.files, written.header_sums, placed)

    def _merge(self, reports: list[_Report]) -> Written:
        first_files = accumulate((len(report.files) for report in reports), initial=0)
        by_tensor: list[list[tuple[_Placed, int]]] = [[] for _ in self._tensors]
        for report, first_file in zip(reports, first_files, strict=False):
            for placed in report.placed:
                by_tensor[placed.tensor].append((placed, first_file + placed.file))
        entries: list[Entry] = []
        sums: list[int] = []
        for (name, tensor), found in zip(self._tensors, by_tensor, strict=True):
            found.sort(key=lambda pair: pair[0].box)
            _require_tiled(name, tensor, [placed.box for placed, _ in found])
            for placed, file in found:
                shard = Tensor(tensor.dtype, boxes.shape_of(placed.box))
                entries.append(Entry(name, shard, placed.block, len(sums), file, placed.offset))
                sums += placed.block_sums
        files = [file for report in reports for file in report.files]
        return Written(files, [each for report in reports for each in report.header_sums], entries, sums)


def _require_tiled(name: str, tensor: Tensor, found: list[Box]) -> None:
    everything = boxes.whole(tensor.shape)
    if found != [everything] and (not found or found != list(boxes.tiles(everything, boxes.shape_of(found[0])))):
        raise StageError(f"The processes did not write each part of {name!r} once. Do they all shard it alike?")


@dataclass(frozen=True)
class _JointOutput(Output):
    share: Share
    file_counts: list[int]
    scratch: Path | None

    def _write_data(self, folder: AnyPath, scratch_folder: Path | None, progress: Progress | None) -> Written:
        return self.share.lead(folder, self.file_counts, self.scratch, progress)
