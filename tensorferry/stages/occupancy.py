"""What may be written over: only one checkpoint, only when asked, and never anything kept beside it."""

from contextlib import suppress
from fnmatch import fnmatchcase

from tensorferry.errors import DestinationError, TensorferryError, listing
from tensorferry.readers import formats, locate, native, step_files
from tensorferry.readers.side_files import CONFIG_PATTERNS
from tensorferry.serializer import manifest, ocdbt, orbax_index
from tensorferry.storage.gcs.journal import PLAIN_COMMIT
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.paths import AnyPath, children_of, relative_name

MARKERS = (*step_files.MARKERS, ".DS_Store", PLAIN_COMMIT)
_DATA_PATTERNS = (
    manifest.MANIFEST,
    manifest.CHECKSUMS,
    "model.safetensors*",
    "model-*.safetensors",
    "adapter_model.safetensors",
)
_FOLDER_PATTERNS = (
    *MARKERS,
    *(pattern.partition("/")[0] for pattern in CONFIG_PATTERNS),
    *_DATA_PATTERNS,
)
_ORBAX_PATTERNS = (
    *(orbax_index.TREE_METADATA, orbax_index.SHARDINGS, orbax_index.STRINGS, orbax_index.ARRAY_METADATA),
    *(ocdbt.MANIFEST, "ocdbt.process_*", "d"),
)


def is_reserved(name: str) -> bool:
    """Whether a reader would take a file or folder of this name for a part of the checkpoint that it lies in."""
    patterns = (*_DATA_PATTERNS, *_ORBAX_PATTERNS, "*.safetensors*", formats.AGGREGATE, "base")
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_occupied(path: AnyPath) -> bool:
    if isinstance(path, GcsPath):
        path.scan()  # which sees that a folder holds nothing but an unfinished write
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def require_writable(path: AnyPath, inner: tuple[int, str] | None = None, *, overwrite: bool) -> None:
    """Raise unless `path` is free or may be replaced. `inner` is the step and item that will be written under it."""
    if not is_occupied(path):
        return
    if not path.is_dir():
        raise DestinationError(f"{path} already exists and is a file. A checkpoint is a folder: choose another path.")
    if names := foreign_names(path, inner):
        raise DestinationError(
            f"{path} already exists and holds {names}. Overwrite replaces only a single checkpoint with nothing else "
            "in its folder. Move those away, or choose another destination."
        )
    if not overwrite:
        raise DestinationError(f"{path} already exists and holds a checkpoint. Use overwrite to replace it.")


def foreign_names(folder: AnyPath, inner: tuple[int, str] | None = None) -> str:
    """What `folder` holds that is no part of a single checkpoint, as text. It is empty if there is nothing."""
    return listing([relative_name(each, folder) for each in foreign(folder, inner)])


def is_step(path: AnyPath) -> bool:
    """Whether `path` is one checkpoint made of items. A folder that merely holds several checkpoints is not."""
    return (path / orbax_index.STEP_METADATA).exists() and not locate.format_of(path)


def foreign(folder: AnyPath, inner: tuple[int, str] | None = None) -> list[AnyPath]:
    """What `folder` holds apart from the one checkpoint that this write stands in for."""
    children = [child for child in children_of(folder) if child.name not in MARKERS]
    if locate.format_of(folder):
        patterns = (*_FOLDER_PATTERNS, *(_ORBAX_PATTERNS if formats.has_orbax_index(folder) else ()))
        ours = {name.partition("/")[0] for name in _manifest_field(folder, "side_files")}
        unknown = [c for c in children if c.name not in ours and not any(fnmatchcase(c.name, p) for p in patterns)]
        return [child for child in unknown if not any((child / name).exists() for name in (".zarray", "zarr.json"))]
    if is_step(folder):
        is_single = [child.name for child in children] == locate.items(folder) and len(children) == 1
        return foreign(children[0], None) if is_single else children
    # A root is a training run's, unless it holds just what is being written again, or an earlier conversion.
    if len(children) == 1 and is_step(step := children[0]) and len(items := locate.items(step)) == 1:
        is_same = inner is not None and (step.name, items[0]) == (str(inner[0]), inner[1])
        if is_same or "recipe" in _manifest_field(step / items[0], "provenance"):
            return foreign(step, None)
    return children


def _manifest_field(folder: AnyPath, name: str) -> list[str]:
    with suppress(TensorferryError):
        return list(getattr(native.read_manifest(folder)[0], name))
    return []
