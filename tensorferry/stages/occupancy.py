"""What may be written over: only a checkpoint, only when asked, and never anything kept beside it."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from tensorferry.errors import DestinationError, TensorferryError, listing
from tensorferry.readers import locate, native
from tensorferry.readers.side_files import HUGGINGFACE_PATTERNS
from tensorferry.serializer import manifest, ocdbt, orbax_index

_MARKERS = (manifest.COMMIT_MARKER, orbax_index.STEP_METADATA, "orbax.checkpoint", ".DS_Store")
_CHECKPOINT_PATTERNS = (
    *_MARKERS,
    *(pattern.partition("/")[0] for pattern in HUGGINGFACE_PATTERNS),
    *(manifest.MANIFEST, manifest.CHECKSUMS, "model.safetensors*", "model-*.safetensors", "adapter_model.safetensors"),
    *(orbax_index.TREE_METADATA, orbax_index.SHARDINGS, orbax_index.STRINGS, orbax_index.ARRAY_METADATA),
    *(ocdbt.MANIFEST, "ocdbt.process_*", "d"),
)


def is_occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def require_replaceable(path: Path, *, overwrite: bool) -> None:
    """Raise unless the occupied `path` may be replaced."""
    if not path.is_dir():
        raise DestinationError(f"{path} already exists and is a file. A checkpoint is a folder: choose another path.")
    if foreign := _foreign(path):
        names = listing([each.relative_to(path).as_posix() for each in foreign])
        raise DestinationError(
            f"{path} already exists and holds {names}. Overwrite replaces only a single checkpoint with nothing else "
            "in its folder. Move those away, or choose another destination."
        )
    if not overwrite:
        raise DestinationError(f"{path} already exists and holds a checkpoint. Use overwrite to replace it.")


def is_step(path: Path) -> bool:
    """Whether `path` is one checkpoint made of items. A folder that merely holds several checkpoints is not."""
    return (path / orbax_index.STEP_METADATA).exists() and not locate.format_of(path)


def _foreign(folder: Path) -> list[Path]:
    """What `folder` holds apart from one checkpoint."""
    children = sorted(folder.iterdir())
    if locate.format_of(folder):
        ours = set()
        with suppress(TensorferryError):
            ours = {name.partition("/")[0] for name in native.read_manifest(folder)[0].side_files}
        unknown = [
            c for c in children if c.name not in ours and not any(fnmatchcase(c.name, p) for p in _CHECKPOINT_PATTERNS)
        ]
        return [child for child in unknown if not _is_zarr_array(child)]
    if is_step(folder):
        handlers = locate.step_metadata(folder).get("item_handlers")
        items = locate.items(folder)
        known = {*_MARKERS, *items, *(handlers if isinstance(handlers, dict) else ())}
        return [c for c in children if c.name not in known] + [
            path for item in items for path in _foreign(folder / item)
        ]
    steps = [child for child in children if locate.step_number(child) is not None and is_step(child)]
    if len(steps) != 1:
        return children
    others = [c for c in children if c != steps[0] and c.name != ".DS_Store" and not (c / "_ROOT_METADATA").exists()]
    return others + _foreign(steps[0])


def _is_zarr_array(path: Path) -> bool:
    return (path / ".zarray").exists() or (path / "zarr.json").exists()
