"""A part of a report as short ASCII text, to travel in a log and rest in a database."""

import base64
from typing import Any

import msgspec
import zstandard

from tensorferry.units import MiB

MAX_PACKED_BYTES = 4 * MiB  # a kubelet starts a new log at 10 MiB; 100,000 random names take about 2.5
_MAX_JSON_BYTES = 256 * MiB


def pack(document: dict[str, Any]) -> str:
    """If it is too large, its bulk gives way to `too_large`."""
    encoded = msgspec.json.encode(document)
    text = base64.b64encode(zstandard.ZstdCompressor(write_checksum=True).compress(encoded)).decode()
    if len(text) <= MAX_PACKED_BYTES and len(encoded) <= _MAX_JSON_BYTES:
        return text
    largest = max(document, key=lambda key: len(msgspec.json.encode(document[key])))
    return pack(document | {largest: None, "too_large": True})


def unpack(text: str) -> dict[str, msgspec.Raw]:
    """Nothing, if the text did not arrive whole."""
    try:
        data = base64.b64decode(text)
        if not 0 < zstandard.frame_content_size(data) <= _MAX_JSON_BYTES:
            return {}
        return msgspec.json.decode(zstandard.decompress(data), type=dict[str, msgspec.Raw])
    except (ValueError, zstandard.ZstdError, msgspec.DecodeError):
        return {}


def pieces(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(0, len(text), length)]
