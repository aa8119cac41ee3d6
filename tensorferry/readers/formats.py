"""Recognise what one file or folder is."""

from tensorferry.errors import RequestError, SourceNotFoundError, listing
from tensorferry.readers import msgpack_parser
from tensorferry.serializer import manifest, ocdbt, orbax_index
from tensorferry.storage.paths import AnyPath, inside, open_file, read_metadata

AGGREGATE = "checkpoint"
"""The msgpack file in an item of an early Orbax."""
FLAX_INDEX = "flax_model.msgpack.index.json"


def format_of(path: AnyPath) -> str | None:
    """The format of the single checkpoint that `path` is, or None for anything else, such as a step or a root."""
    if path.is_file():
        return "flax" if not path.name.endswith(".safetensors") and _is_msgpack(path) else "safetensors"
    if (path / manifest.MANIFEST).exists():
        return "tensorferry"
    if has_orbax_index(path):
        return "orbax"
    names = [child.name for child in path.iterdir()] if path.is_dir() else []
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        return "safetensors"
    if AGGREGATE in names and (path / AGGREGATE).is_file() and _is_msgpack(path / AGGREGATE):
        return "orbax"  # TensorFlow keeps text under the same name
    if AGGREGATE in names and (path / AGGREGATE / ".zarray").is_file():
        return "orbax"  # a single array
    return "flax" if any(name == FLAX_INDEX or is_flax_model(name) for name in names) else None


def is_flax_model(name: str) -> bool:
    """Other msgpack files are as likely to be a run's config as its weights, so they are read only when named."""
    return name.endswith(".msgpack") and "flax_model" in name and not name.startswith(".")


def has_orbax_index(folder: AnyPath) -> bool:
    return any((folder / name).is_file() for name in (orbax_index.TREE_METADATA, ocdbt.MANIFEST))


def _is_msgpack(path: AnyPath) -> bool:
    start = (file := open_file(path)).read(0, min(file.size, 9))
    return start[4:] != b"\0\0\0\0{" and msgpack_parser.is_tree(start)  # that is how a safetensors header starts


def cached_snapshot(folder: AnyPath) -> AnyPath | None:
    """The snapshot that is meant, if `folder` is the Hugging Face cache or one model's folder in it."""
    children = {child.name: child for child in folder.iterdir()}
    if models := sorted(name for name in children if name.startswith("models--")):
        if len(models) > 1:
            raise RequestError(f"{folder} is a cache of several models: {listing(models)}. Name the one that you mean.")
        return cached_snapshot(children[models[0]])
    if "snapshots" not in children or not ("refs" in children or folder.name.startswith("models--")):
        return None
    snapshots, main = children["snapshots"], folder / "refs" / "main"
    if main.is_file():
        revision = read_metadata(main).decode(errors="replace").strip()
        if not revision or not (snapshot := inside(snapshots, revision)).is_dir():
            raise SourceNotFoundError(f"{main} names the snapshot {revision!r}, which has not been downloaded.")
        return snapshot
    found = sorted(child.name for child in snapshots.iterdir() if child.is_dir())
    if len(found) > 1:
        raise RequestError(f"{folder} has no refs/main. Name one of the folders in {snapshots}: {listing(found)}.")
    return snapshots / found[0] if found else None
