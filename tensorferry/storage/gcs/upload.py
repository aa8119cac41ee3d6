"""Write one object as parts that arrive in any order, from many threads."""

import threading
from collections.abc import Sequence

import numpy as np

from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.machine import allocate_bytes
from tensorferry.storage import network
from tensorferry.storage.gcs import journal
from tensorferry.storage.gcs.objects import Object
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.units import MiB

_MAX_SOURCES = 32  # of one compose request
_ONE_REQUEST_BYTES = 1 * MiB  # a second request costs more than copying this much does


class Upload:
    """A file of `size` bytes in a staging folder. A range above `part_bytes` goes over several connections."""

    def __init__(self, path: GcsPath, size: int, part_bytes: int) -> None:
        staging, _ = journal.around(path.key)
        self._bucket, self._name, self._size = path.bucket, path.key, size
        self._parts_prefix = f"{staging}{journal.PARTS}{path.key.removeprefix(staging)}/"
        self._lock, self._missing_bytes = threading.Lock(), size
        self._part_bytes = part_bytes
        self._parts: dict[int, Object] = {}

    def put(self, arrays: Sequence[NDArray], offset: int) -> Object | None:
        """Send one range. The call that completes the file returns it."""
        data = _joined(arrays)
        if len(data) == self._size <= self._part_bytes:
            return self._send(self._name, data)
        size = len(data) if len(data) <= self._part_bytes else self._part_bytes // 2
        starts = range(0, len(data), size)
        sent = network.each(lambda at: self._send(f"{self._parts_prefix}{offset + at}", data[at : at + size]), starts)
        with self._lock:
            self._parts |= {offset + start: part for start, part in zip(starts, sent, strict=True)}
            self._missing_bytes -= len(data)
            if self._missing_bytes:
                return None
        parts = [self._parts[offset] for offset in sorted(self._parts)]
        while len(parts) > _MAX_SOURCES:
            groups = [parts[start : start + _MAX_SOURCES] for start in range(0, len(parts), _MAX_SOURCES)]
            parts = network.each(lambda group: self._bucket.compose(group, f"{group[0].name}+"), groups)
        return self._bucket.compose(parts, self._name)

    def _send(self, name: str, data: memoryview) -> Object:
        return self._bucket.put(name, data if len(data) > _ONE_REQUEST_BYTES else bytes(data))


def _joined(arrays: Sequence[NDArray]) -> memoryview:
    """In memory that goes back to the system when it is freed, which what many threads allocate otherwise does not."""
    pieces = list(map(as_bytes, arrays))
    if len(pieces) == 1:
        return pieces[0].data
    return np.concatenate(pieces, out=allocate_bytes(sum(map(len, pieces)))).data
