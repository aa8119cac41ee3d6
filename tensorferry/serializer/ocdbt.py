"""Encode a TensorStore OCDBT index whose values are inline bytes or ranges of other files.

The format is specified in TensorStore's `tensorstore/kvstore/ocdbt/index.rst`. This writes one version, with no
compression and no shared key prefixes. The same input gives the same bytes.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import google_crc32c
import numpy as np
from xxhash import xxh3_128

MANIFEST = "manifest.ocdbt"

Range: TypeAlias = tuple[int, int, int]
"""A file's number, an offset and a length."""

_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
_NODE_KEYS = 4096  # a reader decodes a whole node to find one key
_COMMIT_TIME_NS = 1  # it only orders versions
# Orbax's own settings. They bind only a later writer.
_MAX_INLINE_BYTES, _MAX_NODE_BYTES, _VERSION_ARITY_LOG2 = 1024, 100_000_000, 4


class _Node(NamedTuple):
    first_key: bytes
    offset: int
    length: int
    key_count: int
    tree_bytes: int
    indirect_bytes: int


def encode(values: dict[bytes, bytes | Range], file_names: list[str], content: bytes) -> dict[str, bytes]:
    """The files of the index, by relative path. `content` differs whenever the bytes in the ranges do."""
    tree = bytearray()
    keys = sorted(values)
    nodes, height = [], 0
    for start in range(0, len(keys), _NODE_KEYS):
        some = keys[start : start + _NODE_KEYS]
        encoded, indirect_bytes = _leaf(some, [values[key] for key in some], file_names)
        nodes.append(_Node(some[0], len(tree), len(encoded), len(some), len(encoded), indirect_bytes))
        tree += encoded
    (identity := xxh3_128(tree)).update(content)
    tree_name = f"d/{identity.hexdigest()}"
    while len(nodes) > 1:
        height += 1
        children, nodes = nodes, []
        for start in range(0, len(children), _NODE_KEYS):
            first_keys, *columns = zip(*children[start : start + _NODE_KEYS], strict=True)
            encoded = _interior(height, first_keys, columns, tree_name)
            key_count, tree_bytes, indirect_bytes = map(sum, columns[2:])
            nodes.append(
                _Node(first_keys[0], len(tree), len(encoded), key_count, tree_bytes + len(encoded), indirect_bytes)
            )
            tree += encoded
    if not nodes:
        return {}

    config = identity.digest() + _varints([0, _MAX_INLINE_BYTES, _MAX_NODE_BYTES, _VERSION_ARITY_LOG2, 0])
    version = _varints([1, 1, height, 0, *nodes[0][1:]]) + struct.pack("<Q", _COMMIT_TIME_NS)
    manifest = _framed(_MANIFEST_MAGIC, config, _file_table([tree_name]), version, _varints([0]))
    return {tree_name: bytes(tree), MANIFEST: manifest}


def _leaf(keys: list[bytes], values: list[bytes | Range], file_names: list[str]) -> tuple[bytes, int]:
    ranges = [value for value in values if type(value) is tuple]
    files, offsets, lengths = zip(*ranges, strict=True) if ranges else ((), (), ())
    used, file_ids = np.unique(np.array(files, np.int64), return_inverse=True)
    encoded = _framed(
        _NODE_MAGIC,
        b"\0",
        _file_table([file_names[number] for number in used]),
        _key_lengths(keys),
        *keys,
        _varints([len(value) if type(value) is bytes else value[2] for value in values]),
        bytes([type(value) is tuple for value in values]),
        _varints([*file_ids.tolist(), *offsets]),
        *[value for value in values if type(value) is bytes],
    )
    return encoded, sum(lengths)


def _interior(height: int, keys: Sequence[bytes], columns: Sequence[Sequence[int]], tree_name: str) -> bytes:
    zeros = bytes(len(keys))  # first for the subtrees' common prefixes, then for their file
    head = [bytes([height]), _file_table([tree_name]), _key_lengths(keys), zeros]
    return _framed(_NODE_MAGIC, *head, *keys, zeros, *map(_varints, columns))


def _key_lengths(keys: Sequence[bytes]) -> bytes:
    """A count, then no prefix shared with the key before, then each length."""
    return _varints([len(keys)]) + bytes(max(len(keys) - 1, 0)) + _varints(list(map(len, keys)))


def _file_table(names: list[str]) -> bytes:
    paths = [name.encode() for name in names]
    return _key_lengths(paths) + bytes(len(paths)) + b"".join(paths)


def _framed(magic: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    framed = struct.pack(">I", magic) + struct.pack("<QBB", len(body) + 18, 0, 0) + body
    return framed + struct.pack("<I", google_crc32c.value(framed))


def _varints(numbers: Sequence[int]) -> bytes:
    column = np.array(numbers, np.uint64)[:, None]
    width = max(1, -(-int(column.max(initial=0)).bit_length() // 7))
    shifted = column >> (7 * np.arange(width, dtype=np.uint64))
    present = shifted > 0
    present[:, 0] = True
    return ((shifted & 0x7F) | ((shifted > 0x7F) << 7).astype(np.uint64)).astype(np.uint8)[present].tobytes()
