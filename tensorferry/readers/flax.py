"""Read Flax's msgpack: one file, or a Hugging Face folder of them."""

from functools import cache

from xxhash import xxh3_128_hexdigest

from tensorferry import documents
from tensorferry.checkpoint import Array, Checkpoint, Constant, Leaves, name_of
from tensorferry.errors import CorruptCheckpointError, RequestError, listing
from tensorferry.readers import kvstore, msgpack_tree
from tensorferry.readers.formats import FLAX_INDEX, is_flax_model
from tensorferry.readers.side_files import huggingface_files
from tensorferry.readers.zarr import ZarrTensor
from tensorferry.serializer import header
from tensorferry.storage.paths import AnyPath, inside, open_file, read_metadata

_SHARDED_ARRAY = "//GDAPlaceholder:"
_ORBAX_ARRAY = "PLACEHOLDER://"


def read(path: AnyPath) -> Checkpoint:
    is_file = path.is_file()
    paths, indexed = ([path], {}) if is_file else _data_files(path)
    leaves: Leaves = {}
    stamps: list[object] = []
    for file in map(open_file, paths):
        stamps.append((file.path.name, file.stamp))
        found = _with_sharded_arrays(msgpack_tree.read(file), file.path, stamps)
        if twice := found.keys() & leaves.keys():
            raise CorruptCheckpointError(f"Two files in {path} hold {listing(sorted(map(name_of, twice)))}.")
        leaves |= found
    if missing := indexed.keys() - set(map(name_of, leaves)):
        raise CorruptCheckpointError(f"The index of {path} lists {listing(sorted(missing))}, which no file holds.")
    side_files = {} if is_file else huggingface_files(path)
    return Checkpoint(leaves, side_files=side_files, stamp=xxh3_128_hexdigest(repr(stamps).encode()))


def _data_files(folder: AnyPath) -> tuple[list[AnyPath], dict[str, str]]:
    if (path := folder / FLAX_INDEX).exists():
        index = documents.decode_edited(read_metadata(path), header.Index, path, CorruptCheckpointError)
        return [inside(folder, name) for name in sorted(set(index.weight_map.values()))], index.weight_map
    names = sorted(child.name for child in folder.iterdir() if is_flax_model(child.name))
    if any("-of-" in name for name in names):
        raise CorruptCheckpointError(f"{folder} holds shards but no {FLAX_INDEX}: its save or copy did not finish.")
    if len(names) != 1:
        raise RequestError(f"{folder} holds {listing(names)}. Name the file that you mean.")
    return [folder / names[0]], {}


def _with_sharded_arrays(leaves: Leaves, path: AnyPath, stamps: list[object]) -> Leaves:
    """Flax kept an array that spanned several hosts as zarr, in a folder beside the file."""
    folder = path.parent / f"{path.name}_gda"

    @cache
    def store() -> dict[str, kvstore.Value]:
        values = kvstore.list_values(folder)
        stamps.append(kvstore.file_stamps(values))
        return values

    for at, leaf in leaves.items():
        text = leaf.text if isinstance(leaf, Constant) else ""
        if text.startswith(_SHARDED_ARRAY):
            prefix = f"{text.removeprefix(_SHARDED_ARRAY)}/".lstrip("/")
            leaves[at] = Array(ZarrTensor(f"{name_of(at)!r} in {folder}", prefix, store(), sparse=False))
        elif text.startswith(_ORBAX_ARRAY):
            raise CorruptCheckpointError(
                f"{path} is only part of an Orbax checkpoint: it lacks the data of {name_of(at)!r}. Name its folder."
            )
    return leaves
