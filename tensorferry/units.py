"""Sizes as people type and read them."""

import re

from tensorferry.errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_size(value: int | str, what: str) -> int:
    """Bytes in `value`: 512MB and 512M are decimal, 2 GiB and 2Gi are binary."""
    match = _SIZE.fullmatch(str(value).strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise UsageError(f"{what} must be a positive size such as 512MB or 2GiB, not {value!r}.")


def format_size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"
