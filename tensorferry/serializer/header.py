"""The safetensors header and index, in both directions."""

import struct
from collections.abc import Iterable

import msgspec

from tensorferry import documents
from tensorferry.boxes import Box, StoredShape
from tensorferry.dtypes import TO_SAFETENSORS
from tensorferry.errors import CorruptCheckpointError, MappingError
from tensorferry.limits import MAX_HEADER_BYTES
from tensorferry.storage.paths import File
from tensorferry.tensor import Tensor

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_METADATA = "__metadata__"
_DATA_ALIGNMENT_BYTES = 64


class HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: StoredShape
    data_offsets: tuple[int, int]


class Index(msgspec.Struct):
    weight_map: dict[str, str]


def encode(tensors: Iterable[tuple[str, Tensor]]) -> bytes:
    """The bytes that come before these tensors' data."""
    entries: dict[str, object] = {_METADATA: {"format": "pt"}}  # transformers has refused files without this
    start = 0
    for name, tensor in tensors:
        if name == _METADATA:
            raise MappingError(f"safetensors reserves the name {name!r}. Rename that tensor.")
        stop = start + tensor.nbytes
        if code := TO_SAFETENSORS.get(tensor.dtype):
            entries[name] = HeaderEntry(code, tensor.shape, (start, stop))
        else:
            size = tensor.dtype.itemsize
            entries[name] = HeaderEntry("U8", tensor.shape if size == 1 else (*tensor.shape, size), (start, stop))
        start = stop
    text = msgspec.json.encode(entries)
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT_BYTES)
    return struct.pack("<Q", len(text)) + text


def shard_name(name: str, box: Box) -> str:
    """The entry for a part of a tensor, which no reader will take for the whole."""
    return f"{name}@{','.join(str(start) for start, _ in box)}"


def encode_index(weight_map: dict[str, str], total_bytes: int) -> bytes:
    return msgspec.json.format(msgspec.json.encode({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}))


def read(file: File) -> tuple[dict[str, HeaderEntry], int]:
    """A file's entries, and where its data starts."""
    start = file.read(0, min(file.size, 64))
    if start.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError(f"{file.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if len(start) < 10 or start[8:9] != b"{":
        raise CorruptCheckpointError(f"{file.path} is not a safetensors file: it has no valid header.")
    if (length := struct.unpack_from("<Q", start)[0]) > MAX_HEADER_BYTES:
        raise CorruptCheckpointError(
            f"{file.path} has no valid header: it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}."
        )
    where = f"The header of {file.path}"
    raw = documents.decode(file.read(8, length), dict[str, msgspec.Raw], where)
    raw.pop(_METADATA, None)
    return {name: documents.decode(bytes(entry), HeaderEntry, where) for name, entry in raw.items()}, 8 + length
