"""Write one object as parts that arrive in any order, from many threads."""

import threading
from collections.abc import Sequence

from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.storage import network
from tensorferry.storage.gcs import journal
from tensorferry.storage.gcs.objects import Object
from tensorferry.storage.gcs.path import GcsPath

_MAX_SOURCES = 32  # of one compose request


class Upload:
    """A file of `size` bytes in a staging folder."""

    def __init__(self, path: GcsPath, size: int) -> None:
        staging, _ = journal.around(path.key)
        self._bucket, self._name, self._size = path.bucket, path.key, size
        self._parts_prefix = f"{staging}{journal.PARTS}{path.key.removeprefix(staging)}/"
        self._lock, self._missing_bytes = threading.Lock(), size
        self._parts: dict[int, Object] = {}

    def put(self, arrays: Sequence[NDArray], offset: int) -> Object | None:
        """Send one range. The call that completes the file returns it."""
        data = b"".join([as_bytes(array).data for array in arrays])
        if len(data) == self._size:
            return self._bucket.put(self._name, data)
        part = self._bucket.put(f"{self._parts_prefix}{offset}", data)
        del data
        with self._lock:
            self._parts[offset] = part
            self._missing_bytes -= part.size
            if self._missing_bytes:
                return None
        parts = [self._parts[offset] for offset in sorted(self._parts)]
        while len(parts) > _MAX_SOURCES:
            groups = [parts[start : start + _MAX_SOURCES] for start in range(0, len(parts), _MAX_SOURCES)]
            parts = network.each(lambda group: self._bucket.compose(group, f"{group[0].name}+"), groups)
        return self._bucket.compose(parts, self._name)
