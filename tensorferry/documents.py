"""JSON documents, read with errors that name the file."""

import json
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from tensorferry.errors import CorruptCheckpointError, TensorferryError
from tensorferry.limits import MAX_DEPTH

T = TypeVar("T")

_TOO_DEEP = f"it is more than {MAX_DEPTH} levels deep"


def decode(data: bytes, kind: type[T], where: object) -> T:
    """Parse a document that a program wrote. This is the fast path for large ones."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where} is damaged: {_reason(error)}.") from None


def decode_edited(data: bytes, kind: type[T], where: object, raises: type[TensorferryError]) -> T:
    """Parse a document that may have a byte-order mark or UTF-16 from an editor, or NaN from Python's `json`."""
    try:
        require_plain(document := json.loads(data))
        return msgspec.convert(document, kind, str_keys=True)
    except (ValueError, RecursionError) as error:
        raise raises(f"{where} is not valid: {_reason(error)}.") from None


def as_utf8(data: bytes) -> bytes:
    """A document without what an editor did to its encoding, which transformers cannot read."""
    if (encoding := json.detect_encoding(data)) != "utf-8":
        with suppress(UnicodeError):
            return data.decode(encoding).encode()
    return data


def require_plain(document: Any) -> None:
    """Raise ValueError for what Python's `json` lets through, and could not be written again."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for node in level:
            if isinstance(node, str):
                node.encode()
            elif isinstance(node, dict):
                below += [*node, *node.values()]
            elif isinstance(node, list | tuple):
                below += node
        if not (level := below):
            return
    raise ValueError(_TOO_DEEP)


def pretty(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line} is not {error.encoding.upper()}. Save the file as UTF-8"
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP if isinstance(error, RecursionError) else str(error)
    text, position = error.doc, error.pos
    before, after = text[:position].rstrip(), text[position:]
    if before.endswith(",") and after.startswith(("}", "]")):
        return str(json.JSONDecodeError("JSON allows no comma after the last item", text, len(before) - 1))
    if after.startswith(("//", "/*", "#")):
        return str(json.JSONDecodeError("JSON allows no comments", text, position))
    return str(error)
