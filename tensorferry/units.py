"""Sizes and times as people type and read them."""

import re

from tensorferry.errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)
_DURATION = re.compile(r"(\d+(?:\.\d*)?)\s*([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)?")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(value: int | str, what: str) -> int:
    """Bytes in `value`: 512MB and 512M are decimal, 2 GiB and 2Gi are binary."""
    match = _SIZE.fullmatch(str(value).strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise UsageError(f"{what} must be a positive size such as 512MB or 2GiB, not {value!r}.")


def parse_duration(value: float | str, what: str) -> float:
    """Seconds in `value`: a number of them, or text such as `90 min`, `36h` or `2 days`."""
    match = _DURATION.fullmatch(str(value).strip().lower())
    if match and (seconds := float(match[1]) * _SECONDS[(match[2] or "s")[0]]):
        return seconds
    raise UsageError(f"{what} must be a positive time such as 36h or 2 days, not {value!r}.")


def format_size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"
