"""Plan a checkpoint's files, and fill a folder with them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from tensorferry.checkpoint import Array, Checkpoint, by_name, tree_fault
from tensorferry.errors import MappingError
from tensorferry.machine import worker_count
from tensorferry.serializer import data_files, description, grouping, orbax_index
from tensorferry.serializer.description import Written
from tensorferry.serializer.grouping import Plan
from tensorferry.storage.paths import AnyPath, create_files
from tensorferry.tensor import Tensor
from tensorferry.types import Progress
from tensorferry.units import MiB

_MAX_FILE_BYTES = 5_000_000_000
_MIN_FILE_BYTES = 64 * MiB


@dataclass(frozen=True)
class Output(ABC):
    """A checkpoint, checked and planned from metadata, that is ready to be written."""

    checkpoint: Checkpoint
    orbax_names: list[str] | None
    """None for a plain safetensors folder, which has no Orbax index."""
    write_bytes: int

    def write(self, folder: AnyPath, scratch_folder: Path | None = None, progress: Progress | None = None) -> None:
        """Fill the empty `folder`. Only the commit makes all of it durable."""
        written = self._write_data(folder, scratch_folder, progress)
        create_files(folder, description.files(self.checkpoint, self.orbax_names, written))

    @abstractmethod
    def _write_data(self, folder: AnyPath, scratch_folder: Path | None, progress: Progress | None) -> Written: ...


@dataclass(frozen=True)
class SoleOutput(Output):
    """One that this process writes alone."""

    plan: Plan
    file_names: list[str]

    def _write_data(self, folder: AnyPath, scratch_folder: Path | None, progress: Progress | None) -> Written:
        content = data_files.content_of(self.checkpoint)
        written = data_files.write(self.plan, folder, self.file_names, scratch_folder, progress, content=content)
        return Written.of(self.plan, *written)


def prepare(
    checkpoint: Checkpoint, *, budget_bytes: int, max_file_bytes: int | None = None, plain_file: str | None = None
) -> SoleOutput:
    """Plan a write. `plain_file` asks for a folder with no Orbax index, and names its data file if it has only one."""
    tensors = named_tensors(checkpoint)
    orbax_names = None if plain_file else orbax_index.storage_names(list(checkpoint.leaves))
    plan = plan_files(tensors, budget_bytes, max_file_bytes, plain_file)
    return SoleOutput(checkpoint, orbax_names, plan.write_bytes, plan, file_names(len(plan.files), plain_file))


def named_tensors(checkpoint: Checkpoint) -> list[tuple[str, Tensor]]:
    if fault := tree_fault(leaves := checkpoint.leaves):
        raise MappingError(f"The tree {fault}.")
    pairs = zip(by_name(leaves), leaves.values(), strict=True)
    return [(name, leaf.tensor) for name, leaf in pairs if isinstance(leaf, Array)]


def plan_files(
    tensors: list[tuple[str, Tensor]], budget_bytes: int, max_file_bytes: int | None, plain_file: str | None
) -> Plan:
    if max_file_bytes is None:
        # Writes to one file take turns in the kernel, so each thread gets a file. More would only add flushes.
        sizes = [tensor.nbytes for _, tensor in tensors]
        share = sum(sizes) // worker_count() + max(sizes, default=0) // 2
        max_file_bytes = _MAX_FILE_BYTES if plain_file else min(max(share, _MIN_FILE_BYTES), _MAX_FILE_BYTES)
    return grouping.plan(tensors, budget_bytes=budget_bytes, max_file_bytes=max_file_bytes)


def file_names(count: int, plain_file: str | None) -> list[str]:
    if plain_file and count == 1:
        return [plain_file]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
