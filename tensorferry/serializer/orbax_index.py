"""The files that let stock Orbax restore a checkpoint from its safetensors data."""

import binascii
import json
import math
import time
from functools import cache, lru_cache
from typing import Any

import msgspec

from tensorferry import boxes
from tensorferry.boxes import Box, Shape
from tensorferry.checkpoint import Array, Checkpoint, Key, Leaf, NumberKey, Sharding, TreePath
from tensorferry.dtypes import NAMES, DType
from tensorferry.errors import MappingError
from tensorferry.serializer import ocdbt
from tensorferry.serializer.manifest import Record
from tensorferry.types import TensorKind
from tensorferry.units import MiB

TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
SHARDINGS = "_sharding"
STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas"

SEQUENCE_KEY, DICT_KEY = 1, 2
EMPTY_TYPES = {"none": "None", "dict": "Dict", "list": "List", "tuple": "Tuple"}

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_CHUNK_BYTES = 32 * MiB  # Orbax reads a whole chunk for each shard that touches it
_MIN_CHUNK_BYTES = _CHUNK_BYTES // 64
_SHARED_KEYS = 4096  # the keys of inner nodes repeat from leaf to leaf
_SCALAR_KINDS = (TensorKind.SCALAR, TensorKind.NUMPY_SCALAR)
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class KeyMetadata(msgspec.Struct, gc=False):
    key: str
    key_type: int


class ValueMetadata(msgspec.Struct, gc=False):
    value_type: str
    skip_deserialize: bool = False


class LeafMetadata(msgspec.Struct, gc=False):
    key_metadata: list[KeyMetadata]
    value_metadata: ValueMetadata


_VALUES = {
    name: ValueMetadata(name, skip_deserialize=name in EMPTY_TYPES.values())
    for name in ("scalar", "np.ndarray", "jax.Array", "string", *EMPTY_TYPES.values())
}


def storage_names(paths: list[TreePath]) -> list[str]:
    """The name under which Orbax stores each leaf. It would keep only one of two leaves that share a name."""
    names = [".".join(map(str, path)) for path in paths]
    if len(set(map(key_prefix, names))) < len(names):
        seen: dict[str, TreePath] = {}
        for name, path in zip(names, paths, strict=True):
            if (other := seen.setdefault(key_prefix(name), path)) is not path:
                raise MappingError(f"The names of the leaves {other} and {path} collide: Orbax calls both {name!r}.")
    return names


def key_prefix(storage_name: str) -> str:
    return storage_name if not storage_name or storage_name[-1] == "/" else storage_name + "/"


def encode(
    checkpoint: Checkpoint, names: list[str], records: list[Record], file_names: list[str], content: bytes
) -> dict[str, bytes]:
    """One item's files, by relative path. They are built one by one, since each needs a record for every leaf."""
    files = ocdbt.encode(_store(checkpoint, names, records), file_names, content)
    return files | {TREE_METADATA: _tree_metadata(checkpoint)} | _leaf_documents(checkpoint, names)


def _store(checkpoint: Checkpoint, names: list[str], records: list[Record]) -> dict[bytes, bytes | ocdbt.Range]:
    store: dict[bytes, bytes | ocdbt.Range] = {}
    describe = cache(_zarr_array)
    for leaf, name, record in zip(checkpoint.leaves.values(), names, records, strict=True):
        if isinstance(leaf, Array):
            tensor, prefix = leaf.tensor, key_prefix(name).encode()
            zarray, chunk_keys, chunk_bytes = describe(tensor.dtype, tensor.shape, record.shard or tensor.shape)
            store[prefix + b".zarray"] = zarray
            places = [(record.file, record.offset), *(record.other_shards or ())]
            for chunk_key, shard, offset in chunk_keys:
                store[prefix + chunk_key] = (places[shard][0], places[shard][1] + offset, chunk_bytes)
    return store


def _tree_metadata(checkpoint: Checkpoint) -> bytes:
    describe_key = lru_cache(_SHARED_KEYS)(_key)
    tree = {
        repr(tuple(map(str, path))): LeafMetadata(list(map(describe_key, path)), _VALUES[_value_type(leaf)])
        for path, leaf in checkpoint.leaves.items()
    }
    document = {
        "tree_metadata": tree,
        "use_ocdbt": True,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": checkpoint.metadata or None,
    }
    return msgspec.json.encode(document)


def _value_type(leaf: Leaf) -> str:
    if not isinstance(leaf, Array):
        return EMPTY_TYPES.get(leaf.kind, "string")
    if leaf.kind in _SCALAR_KINDS:
        return "scalar"
    return "np.ndarray" if leaf.sharding is None else "jax.Array"  # Orbax needs a target for one with no sharding


def _leaf_documents(checkpoint: Checkpoint, names: list[str]) -> dict[str, bytes]:
    shardings: dict[str, str] = {}
    strings: dict[str, str] = {}
    key_arrays, describe = [], cache(_sharding)
    for leaf, name in zip(checkpoint.leaves.values(), names, strict=True):
        if isinstance(leaf, Array):
            if leaf.sharding is not None and leaf.kind not in _SCALAR_KINDS:
                encoded_name = binascii.b2a_base64(name.encode(), newline=False).translate(_URL_SAFE).decode()
                shardings[encoded_name] = describe(leaf.sharding)
            if leaf.key_impl:
                key_arrays.append(_key_array(name, leaf.tensor.shape, leaf.key_impl))
        elif leaf.kind == "string":
            strings[name] = leaf.text
    documents = {
        SHARDINGS: shardings,
        STRINGS: strings,
        f"{ARRAY_METADATA}/process_0": key_arrays and {"array_metadatas": key_arrays},
    }
    return {name: msgspec.json.encode(document) for name, document in documents.items() if document}


def step_metadata(item: str | None, metadata: dict[str, Any], earlier: dict[str, Any] | None = None) -> bytes:
    """`_CHECKPOINT_METADATA` for a flat checkpoint, or for a step that holds `item` and what `earlier` lists."""
    earlier, now = earlier or {}, time.time_ns()
    others = earlier.get("item_handlers")
    document = {
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": now,
        **earlier,
        "item_handlers": _HANDLER if item is None else {**(others if isinstance(others, dict) else {}), item: _HANDLER},
        "commit_timestamp_nsecs": now,
        "custom_metadata": (earlier.get("custom_metadata") or {}) | metadata,
    }
    return json.dumps(document).encode()


def _key(key: Key) -> KeyMetadata:
    in_sequence = isinstance(key, int) or (isinstance(key, NumberKey) and key.of == "tuple")
    return KeyMetadata(str(key), SEQUENCE_KEY if in_sequence else DICT_KEY)


def _zarr_array(dtype: DType, shape: Shape, shard: Shape) -> tuple[bytes, list[tuple[bytes, int, int]], int]:
    """An array's `.zarray`; each chunk's key, shard and offset in that shard; and the bytes in a chunk."""
    # zarr stores even the last chunk at full size, so chunks must divide the shape.
    chunk = boxes.even_cell(shard, _CHUNK_BYTES // dtype.itemsize, _MIN_CHUNK_BYTES // dtype.itemsize)
    chunk_bytes = math.prod(chunk) * dtype.itemsize
    zarray = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunk,
        "dtype": dtype.str if dtype.type.__module__ == "numpy" else NAMES[dtype],
        "order": "C",
        "compressor": None,
        "filters": None,
        "fill_value": None,
        "dimension_separator": ".",
    }
    keys = [
        (_chunk_key(box, chunk), shard_number, number * chunk_bytes)
        for shard_number, shard_box in enumerate(boxes.tiles(boxes.whole(shape), shard))
        for number, box in enumerate(boxes.tiles(shard_box, chunk))
    ]
    return msgspec.json.encode(zarray), keys, chunk_bytes


def _chunk_key(box: Box, chunk: Shape) -> bytes:
    return ".".join(str(start // size) for (start, _), size in zip(box, chunk, strict=True)).encode() or b"0"


def _sharding(sharding: Sharding) -> str:
    if sharding.device is not None:
        return json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": sharding.device})
    mesh: list[Any] = [{"id": device_id} for device_id in sharding.device_ids]
    for size in reversed(sharding.mesh_shape[1:]):
        mesh = [mesh[start : start + size] for start in range(0, len(mesh), size)]
    document = {
        "sharding_type": "NamedSharding",
        "shape": sharding.mesh_shape,
        "axis_names": sharding.axis_names,
        "axis_types": [f"AxisType.{name}" for name in sharding.axis_types],
        "partition_spec": sharding.spec,
        "device_mesh": {"mesh": mesh} if mesh else None,
    }
    return json.dumps(document)


def _key_array(name: str, shape: Shape, key_impl: str) -> dict[str, Any]:
    described = {"param_name": name, "write_shape": shape, "chunk_shape": shape}
    return {"array_metadata": described | {"ext_metadata": {"random_key_impl": key_impl}}}
