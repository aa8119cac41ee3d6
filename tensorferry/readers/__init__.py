"""Open what is at a path as a `Checkpoint`, from metadata alone."""

from dataclasses import replace

from tensorferry.checkpoint import Checkpoint
from tensorferry.readers import locate, native, orbax, safetensors
from tensorferry.storage.local import local_path
from tensorferry.types import PathLike

_READERS = {"tensorferry": native.read, "orbax": orbax.read, "safetensors": safetensors.read}


def open_checkpoint(path: PathLike, *, step: int | None = None, item: str | None = None) -> Checkpoint:
    """`path` is a manager root, a step, an item, a Hugging Face folder or one file."""
    found = locate.find(local_path(path), step, item)
    checkpoint = _READERS[found.format](found.path)
    beside = sorted(found.path.parent.iterdir()) if found.item else []
    checkpoint = replace(checkpoint, other_items=[p.name for p in beside if p.is_dir() and p != found.path])
    metadata = found.step_metadata | checkpoint.metadata
    return replace(
        checkpoint, format=found.format, uri=str(found.path), step=found.step, item=found.item, metadata=metadata
    )
