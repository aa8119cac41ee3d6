"""Read an Orbax item, with neither Orbax nor JAX imported."""

import base64
import json
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_128

from tensorferry import documents
from tensorferry.checkpoint import Array, Checkpoint, Constant, Leaves, Sharding, TreePath, by_name, name_of
from tensorferry.errors import CorruptCheckpointError, MappingError
from tensorferry.readers import kvstore
from tensorferry.readers.zarr import ZarrTensor
from tensorferry.serializer import ocdbt, orbax_index
from tensorferry.serializer.orbax_index import TREE_METADATA, LeafMetadata
from tensorferry.storage.local import File
from tensorferry.types import TensorKind

_KINDS = {"np.ndarray": TensorKind.NUMPY, "scalar": TensorKind.SCALAR}
_CONSTANTS = {name: Constant(kind) for kind, name in orbax_index.EMPTY_TYPES.items()}  # type: ignore[arg-type]
_CONSTANTS["NamedTuple"] = Constant("none")


class _TreeMetadata(msgspec.Struct):
    tree_metadata: dict[str, LeafMetadata]
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class _ArrayMetadata(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


def read(folder: Path) -> Checkpoint:
    if not (folder / TREE_METADATA).exists():
        raise CorruptCheckpointError(
            f"{folder} has no {TREE_METADATA}. It is incomplete, or in the msgpack layout of Orbax before 0.5, "
            "which is not supported."
        )
    data = File(folder / TREE_METADATA).read()
    tree = documents.decode_edited(data, _TreeMetadata, folder / TREE_METADATA, CorruptCheckpointError)
    described = list(tree.tree_metadata.values())
    try:
        paths = [_path(leaf) for leaf in described]
        names = orbax_index.storage_names(paths)
        by_name(paths)
    except (MappingError, ValueError) as error:
        raise CorruptCheckpointError(f"{folder} cannot be read safely. {error}") from None
    store = kvstore.list_values(folder)
    shardings, key_impls = _shardings(folder), _key_impls(folder)
    strings = _optional(folder / orbax_index.STRINGS, dict[str, str])

    leaves: Leaves = {}
    for path, name, leaf in zip(paths, names, described, strict=True):
        value_type, label = leaf.value_metadata.value_type, f"{name_of(path)!r} in {folder}"
        if value_type in _CONSTANTS:
            leaves[path] = _CONSTANTS[value_type]
        elif leaf.value_metadata.skip_deserialize:
            raise CorruptCheckpointError(f"{label} is in the msgpack file of Orbax before 0.6, which is not supported.")
        elif value_type == "string":
            if name not in strings:
                raise CorruptCheckpointError(f"The string {label} is missing from {orbax_index.STRINGS}.")
            leaves[path] = Constant("string", strings[name])
        else:
            sparse = not tree.store_array_data_equal_to_fill_value
            tensor = ZarrTensor(label, orbax_index.key_prefix(name), store, sparse=sparse)
            kind = TensorKind.PRNG_KEY if name in key_impls else _KINDS.get(value_type, TensorKind.DENSE)
            leaves[path] = Array(tensor, kind, shardings.get(name), key_impls.get(name))
    metadata = tree.custom_metadata if isinstance(tree.custom_metadata, dict) else {}
    return Checkpoint(leaves, metadata=metadata, stamp=_stamp(folder, data, store))


def _path(leaf: LeafMetadata) -> TreePath:
    return tuple([int(key.key) if key.key_type == orbax_index.SEQUENCE_KEY else key.key for key in leaf.key_metadata])


def _optional(path: Path, kind: Any) -> dict[str, Any]:
    return documents.decode(path.read_bytes(), kind, path) if path.exists() else {}


def _shardings(folder: Path) -> dict[str, Sharding | None]:
    path, parse = folder / orbax_index.SHARDINGS, cache(_sharding)
    encoded = _optional(path, dict[str, str])
    try:
        return {_decode_name(name): parse(text) for name, text in encoded.items()}
    except (ValueError, LookupError, TypeError) as error:
        raise CorruptCheckpointError(f"{path} is damaged: {error}.") from None


def _decode_name(encoded: str) -> str:
    try:
        return base64.urlsafe_b64decode(encoded).decode()
    except ValueError:
        return encoded  # early releases wrote the name itself


def _sharding(text: str) -> Sharding | None:
    document = json.loads(text)
    if "device_str" in document:
        return Sharding(device=document["device_str"])
    if "partition_spec" not in document:
        return None
    mesh = (document.get("device_mesh") or {}).get("mesh", [])
    fields = {
        "mesh_shape": document["shape"],
        "axis_names": document["axis_names"],
        "axis_types": [name.rpartition(".")[2] for name in document.get("axis_types") or ()],
        "device_ids": [device["id"] for device in np.array(mesh, object).flat],
        "spec": document["partition_spec"],
    }
    return msgspec.convert(fields, Sharding)


def _key_impls(folder: Path) -> dict[str, str]:
    """The typed PRNG keys. They are stored as their data, and only this tells them from integer arrays."""
    path = folder / orbax_index.ARRAY_METADATA / "process_0"
    listed = _optional(path, dict[str, list[dict[str, _ArrayMetadata]]]).get("array_metadatas", [])
    arrays = [array for entry in listed for array in entry.values()]
    return {a.param_name: impl for a in arrays if (impl := (a.ext_metadata or {}).get("random_key_impl"))}


def _stamp(folder: Path, tree_metadata: bytes, store: dict[str, kvstore.Value]) -> str:
    digest = xxh3_128(tree_metadata)
    if (folder / ocdbt.MANIFEST).exists():  # it holds a random identifier, and the time of the last write
        digest.update((folder / ocdbt.MANIFEST).read_bytes())
    else:
        digest.update(repr(sorted((k, v.file.stamp) for k, v in store.items() if not isinstance(v, bytes))).encode())
    return digest.hexdigest()
