"""Objects, their checksums, and what a request about one can answer."""

from typing import NamedTuple

from tensorferry.errors import StorageError

_POLYNOMIAL = 0x82F63B78  # CRC32C's, with the bits reversed
_ONE = 1 << 31


class Object(NamedTuple):
    """One generation of an object."""

    name: str
    generation: int
    size: int
    crc32c: int
    write_id: str | None = None
    """Set on the object whose writing was a commit."""
    is_gzipped: bool = False
    created_at: float = 0.0


class AbsentError(StorageError):
    """The object, or that generation of it, does not exist."""


class ConflictError(StorageError):
    """The object is not at the generation that the request demanded."""


def joined_crc32c(pieces: list[Object]) -> int:
    """The checksum of the pieces end to end. Appending n bytes multiplies what came before by x ** (8 * n)."""
    crc = 0
    for piece in pieces:
        power, exponent = _ONE >> 8, piece.size
        while exponent:
            if exponent & 1:
                crc = _times(crc, power)
            power, exponent = _times(power, power), exponent >> 1
        crc ^= piece.crc32c
    return crc


def _times(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        if a & _ONE >> bit:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
