"""Open what is at a path as a `Checkpoint`, from metadata alone."""

from dataclasses import replace

from tensorferry import documents
from tensorferry.checkpoint import Checkpoint, tree_fault
from tensorferry.errors import CorruptCheckpointError
from tensorferry.readers import flax, locate, native, orbax, safetensors, step_files
from tensorferry.storage.paths import AnyPath, source_path
from tensorferry.types import PathLike

_READERS = {"tensorferry": native.read, "orbax": orbax.read, "flax": flax.read, "safetensors": safetensors.read}


def open_checkpoint(
    path: PathLike | AnyPath, *, step: int | None = None, item: str | None = None, lenient: bool = False
) -> Checkpoint:
    """`path` is a manager root, a step, an item, a Hugging Face folder or one file.

    With `lenient`, `step` is ignored where there are no steps, and `item` where there are no items.
    """
    found = locate.find(source_path(path), step, item, lenient=lenient)
    checkpoint = _READERS[found.format](found.path)
    if fault := tree_fault(checkpoint.leaves):
        raise CorruptCheckpointError(f"The tree of {found.path} {fault}.")
    try:
        for document in (checkpoint.metadata, checkpoint.provenance):
            documents.require_plain(document)
    except ValueError as error:
        raise CorruptCheckpointError(f"The metadata of {found.path} is not valid: {error}.") from None
    metadata = found.step_metadata | checkpoint.metadata
    return replace(
        checkpoint, format=found.format, uri=str(found.path), step=found.step, item=found.item, metadata=metadata
    )


def beside_item(checkpoint: Checkpoint) -> step_files.Beside:
    return step_files.beside(source_path(checkpoint.uri)) if checkpoint.item else step_files.Beside()
