"""Read an Orbax item, with neither Orbax nor JAX imported."""

import base64
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_128

from tensorferry import documents
from tensorferry.checkpoint import Array, Checkpoint, Constant, Leaf, Leaves, Sharding, TreePath, by_name, name_of
from tensorferry.errors import CorruptCheckpointError, MappingError
from tensorferry.readers import kvstore, msgpack_tree
from tensorferry.readers.formats import AGGREGATE
from tensorferry.readers.zarr import ZarrTensor, has_array
from tensorferry.serializer import ocdbt, orbax_index
from tensorferry.serializer.manifest import COMMIT_MARKER
from tensorferry.serializer.orbax_index import TREE_METADATA, LeafMetadata, ValueMetadata
from tensorferry.storage.paths import AnyPath, File, inside, open_file, read_metadata
from tensorferry.types import TensorKind

_PLACEHOLDER = re.compile(r"(?:PLACEHOLDER|AGGREGATED)://(.*)", re.DOTALL)
_UNKNOWN = ""  # the type of a leaf that only a placeholder describes
# Beside the one array, also named "checkpoint", that an early ArrayCheckpointHandler saved with no tree.
_SINGLE_ARRAY_FILES = {orbax_index.SHARDINGS, orbax_index.STEP_METADATA, COMMIT_MARKER}
_PYTHON_DTYPES = frozenset(map(np.dtype, (bool, int, float, complex)))
_KINDS = {"np.ndarray": TensorKind.NUMPY, "scalar": TensorKind.SCALAR}
_CONSTANTS = {name: Constant(kind) for kind, name in orbax_index.EMPTY_TYPES.items()}  # type: ignore[arg-type]
_CONSTANTS["NamedTuple"] = Constant("none")


class _TreeMetadata(msgspec.Struct):
    tree_metadata: dict[str, LeafMetadata]
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class _Extension(msgspec.Struct):
    random_key_impl: str | None = None


class _ArrayMetadata(msgspec.Struct):
    param_name: str
    ext_metadata: _Extension | None = None


class _Sharding(msgspec.Struct):
    device_str: str | None = None
    shape: tuple[int, ...] = ()
    axis_names: tuple[str, ...] = ()
    axis_types: tuple[str, ...] | None = None
    partition_spec: tuple[str | tuple[str, ...] | None, ...] | None = None
    device_mesh: dict[str, Any] | None = None


class _Described(NamedTuple):
    """A leaf that is stored outside the tree's own files."""

    value_type: str
    storage_name: str | None = None


def read(folder: AnyPath) -> Checkpoint:
    try:
        tree, described, tree_stamp = _tree(folder)
        names = orbax_index.storage_names(list(described))
        by_name(described)
    except (MappingError, ValueError) as error:
        raise CorruptCheckpointError(f"{folder} cannot be read safely. {error}") from None
    store = kvstore.list_values(folder)
    shardings, key_impls = _shardings(folder), _key_impls(folder)
    strings = dict(_strings(_optional(folder / orbax_index.STRINGS, dict[str, Any])))
    _add_scattered(folder, described, names, store, strings)
    sparse, where = not tree.store_array_data_equal_to_fill_value, f" in {folder}"

    leaves: Leaves = {}
    for (path, leaf), name in zip(described.items(), names, strict=True):
        if not isinstance(leaf, _Described):
            leaves[path] = leaf
            continue
        name, label = leaf.storage_name or name, repr(name_of(path)) + where
        if leaf.value_type == "string" or (leaf.value_type == _UNKNOWN and name in strings):
            if name not in strings:
                raise CorruptCheckpointError(f"The string {label} is missing from {orbax_index.STRINGS}.")
            leaves[path] = Constant("string", strings[name])
        else:
            tensor = ZarrTensor(label, orbax_index.key_prefix(name), store, sparse=sparse)
            kind = TensorKind.PRNG_KEY if name in key_impls else _KINDS.get(leaf.value_type, TensorKind.DENSE)
            if kind is TensorKind.SCALAR and tensor.dtype not in _PYTHON_DTYPES:
                kind = TensorKind.NUMPY_SCALAR  # which Orbax also calls a scalar
            leaves[path] = Array(tensor, kind, shardings.get(name), key_impls.get(name))
    metadata = tree.custom_metadata if isinstance(tree.custom_metadata, dict) else {}
    return Checkpoint(leaves, metadata=metadata, stamp=_stamp(folder, tree_stamp, store))


def _tree(folder: AnyPath) -> tuple[_TreeMetadata, dict[TreePath, Leaf | _Described], bytes]:
    """The structure, from `_METADATA`, from the msgpack file of early releases or from both, and a stamp of those."""
    tree_path, aggregate = folder / TREE_METADATA, folder / AGGREGATE
    if not tree_path.exists():
        if not aggregate.is_file():
            if {key.partition("/")[0] for key in kvstore.list_values(folder)} - _SINGLE_ARRAY_FILES == {AGGREGATE}:
                return _TreeMetadata({}), {(AGGREGATE,): _Described(_UNKNOWN)}, b""
            raise CorruptCheckpointError(
                f"{folder} is incomplete: it has neither {TREE_METADATA} nor a msgpack file named {AGGREGATE}."
            )
        return _TreeMetadata({}), _aggregated(file := open_file(aggregate)), repr(file.stamp).encode()
    stamp = read_metadata(tree_path)
    try:
        tree = msgspec.json.decode(stamp, type=_TreeMetadata)
    except (ValueError, RecursionError):  # the user's own metadata may hold NaN, which is not JSON
        tree = documents.decode_edited(stamp, _TreeMetadata, tree_path, CorruptCheckpointError)
    values = [(_path(leaf), leaf.value_metadata) for leaf in tree.tree_metadata.values()]
    inline: dict[str, Leaf | _Described] = {}
    if any(value.skip_deserialize for _, value in values) and aggregate.is_file():
        file = open_file(aggregate)
        inline = {name_of(path): leaf for path, leaf in _aggregated(file).items()}
        stamp += repr(file.stamp).encode()
    described = {path: _leaf(path, value, inline) for path, value in values}
    if len(described) < len(values):
        raise ValueError(f"Two leaves in its {TREE_METADATA} have the same keys, so their names collide.")
    tree.tree_metadata.clear()  # a kilobyte for each leaf
    return tree, described, xxh3_128(stamp).digest()


def _add_scattered(
    folder: AnyPath,
    described: dict[TreePath, Leaf | _Described],
    names: list[str],
    store: dict[str, kvstore.Value],
    strings: dict[str, str],
) -> None:
    """Orbax 0.3 kept strings in the first one's folder, and a name with a slash in an OCDBT database of its own."""
    searched = {""}
    for leaf, name in zip(described.values(), names, strict=True):
        if not isinstance(leaf, _Described) or name in strings or has_array(store, orbax_index.key_prefix(name)):
            continue
        strings |= dict(_strings(_optional(inside(folder, name) / orbax_index.STRINGS, dict[str, Any])))
        if (parent := name.rpartition("/")[0]) not in searched and (inside(folder, parent) / ocdbt.MANIFEST).exists():
            store |= {f"{parent}/{key}": value for key, value in kvstore.list_values(inside(folder, parent)).items()}
        searched.add(parent)


def _aggregated(file: File) -> dict[TreePath, Leaf | _Described]:
    leaves: dict[TreePath, Leaf | _Described] = {}
    for path, leaf in msgpack_tree.read(file).items():
        match = _PLACEHOLDER.fullmatch(leaf.text) if isinstance(leaf, Constant) else None
        leaves[path] = _Described(_UNKNOWN, match[1]) if match else leaf
    return leaves


def _leaf(path: TreePath, value: ValueMetadata, inline: dict[str, Leaf | _Described]) -> Leaf | _Described:
    if not value.skip_deserialize:
        return _CONSTANTS.get(value.value_type) or _Described(value.value_type)
    found = inline.get(name_of(path))
    if isinstance(found, Array):  # a value that Orbax had no handler for is here too, under the type None
        return Array(found.tensor, TensorKind.NUMPY) if value.value_type == "np.ndarray" else found
    if (leaf := _CONSTANTS.get(value.value_type) or found) is None:
        raise ValueError(f"{name_of(path)!r} should be in its msgpack file, {AGGREGATE}, and is missing.")
    return leaf


def _strings(document: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Orbax writes each through a JSON pointer, so a slash in its name nests it."""
    pending = [("", document)]
    for prefix, level in pending:
        for key, value in level.items():
            if isinstance(value, dict):
                pending.append((f"{prefix}{key}/", value))
            elif isinstance(value, str):
                yield prefix + key, value


def _path(leaf: LeafMetadata) -> TreePath:
    return tuple([int(key.key) if key.key_type == orbax_index.SEQUENCE_KEY else key.key for key in leaf.key_metadata])


def _optional(path: AnyPath, kind: Any) -> dict[str, Any]:
    return documents.decode(read_metadata(path), kind, path) if path.exists() else {}


def _shardings(folder: AnyPath) -> dict[str, Sharding | None]:
    path, parse = folder / orbax_index.SHARDINGS, cache(_sharding)
    encoded = _optional(path, dict[str, str])
    try:
        return {_decode_name(name): parse(text) for name, text in encoded.items()}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} is damaged: {error}.") from None


def _decode_name(encoded: str) -> str:
    try:
        return base64.urlsafe_b64decode(encoded).decode()
    except ValueError:
        return encoded  # early releases wrote the name itself


def _sharding(text: str) -> Sharding | None:
    found = msgspec.json.decode(text, type=_Sharding)
    if found.device_str is not None:
        return Sharding(device=found.device_str)
    if found.partition_spec is None:
        return None
    devices = np.array((found.device_mesh or {}).get("mesh", []), object).ravel()
    device_ids = msgspec.convert([device["id"] for device in devices], tuple[int, ...])
    axis_types = tuple(name.rpartition(".")[2] for name in found.axis_types or ())
    return Sharding(None, found.shape, found.axis_names, axis_types, device_ids, found.partition_spec)


def _key_impls(folder: AnyPath) -> dict[str, str]:
    """The typed PRNG keys. They are stored as their data, and only this tells them from integer arrays."""
    path = folder / orbax_index.ARRAY_METADATA / "process_0"
    listed = _optional(path, dict[str, list[dict[str, _ArrayMetadata]]]).get("array_metadatas", [])
    arrays = [array for entry in listed for array in entry.values()]
    return {a.param_name: impl for a in arrays if a.ext_metadata and (impl := a.ext_metadata.random_key_impl)}


def _stamp(folder: AnyPath, tree_stamp: bytes, store: dict[str, kvstore.Value]) -> str:
    digest = xxh3_128(tree_stamp)
    if (folder / ocdbt.MANIFEST).exists():  # it holds a random identifier, and the time of the last write
        digest.update((folder / ocdbt.MANIFEST).read_bytes())
    else:
        digest.update(kvstore.file_stamps(store).encode())
    return digest.hexdigest()
