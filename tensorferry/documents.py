"""JSON documents, read with errors that name the file."""

import json
from typing import Any, TypeVar

import msgspec

from tensorferry.errors import CorruptCheckpointError, TensorferryError

T = TypeVar("T")


def decode(data: bytes, kind: type[T], where: object) -> T:
    """Parse a document that a program wrote. This is the fast path for large ones."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where} is damaged: {error}.") from None


def decode_edited(data: bytes, kind: type[T], where: object, raises: type[TensorferryError]) -> T:
    """Parse a document that may have a byte-order mark from an editor, or NaN from Python's `json`."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError) as error:
        raise raises(f"{where} is not valid: {error}.") from None


def pretty(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()
