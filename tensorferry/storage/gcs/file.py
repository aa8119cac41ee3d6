"""Read one generation of an object: a large range as several requests at once, and tiny neighbours as one."""

import io
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.errors import CorruptCheckpointError, RequestError, StorageError
from tensorferry.machine import allocate_bytes
from tensorferry.storage import network
from tensorferry.storage.gcs.objects import AbsentError, Object
from tensorferry.units import MiB

if TYPE_CHECKING:
    from tensorferry.storage.gcs.path import GcsPath

RANGE_BYTES = 4 * MiB  # a connection takes several round trips' time to carry this
BLOCK_BYTES = MiB // 2  # and less than one to carry this
_CACHED_BLOCKS = 32
_SPARE_RANGES = 12


class Blocks:
    """The blocks that were used last. Threads that want the same one share a request."""

    def __init__(self) -> None:
        self.spare_ranges = threading.Semaphore(_SPARE_RANGES)
        """What all streams together may fetch ahead."""
        self._lock = threading.Lock()
        self._blocks: OrderedDict[object, Future[memoryview]] = OrderedDict()

    def get(self, key: object, start: Callable[[], Future[memoryview]]) -> memoryview:
        with self._lock:
            block = self._blocks.pop(key, None)
            self._blocks[key] = block = start() if block is None or (block.done() and block.exception()) else block
            if len(self._blocks) > _CACHED_BLOCKS:
                self._blocks.popitem(last=False)
        return block.result()


class GcsFile:
    """A file to read. Reading fails once the generation that was listed is gone."""

    def __init__(self, path: "GcsPath", source: Object, blocks: Blocks) -> None:
        if source.is_gzipped:
            raise RequestError(
                f"{path} is stored with Content-Encoding: gzip, so it cannot be read in ranges. "
                "Upload it again without compression."
            )
        self.path, self.source, self._bucket, self._blocks = path, source, path.bucket, blocks
        self.size, self.stamp = source.size, (source.generation, source.size, source.crc32c)

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        length = self.size - offset if length is None else length
        self._require_range(offset, length)
        self._fill([memoryview(data := bytearray(length))], offset)
        return bytes(data)

    def read_into(self, arrays: Sequence[NDArray], offset: int) -> None:
        """Fill C-contiguous arrays with consecutive bytes."""
        self._require_range(offset, sum(array.nbytes for array in arrays))
        self._fill([as_bytes(array).data for array in arrays], offset)

    def stream(self, offset: int, length: int) -> io.RawIOBase:
        """A reader of a long range, which fetches ahead."""
        self._require_range(offset, length)
        network.announce()
        return _Stream(self, offset, length, self._blocks.spare_ranges)

    def copy_to(self, path: "GcsPath") -> None:
        with self._still_there():
            path.bucket.copy(self._bucket, self.source, path.key)

    def require_crc32c(self, found: int) -> None:
        if found != self.source.crc32c:
            raise StorageError(f"The copy of {self.path} does not match its CRC32C checksum.")

    def _require_range(self, offset: int, length: int) -> None:
        if not 0 <= length <= self.size - offset:
            raise CorruptCheckpointError(f"{self.path} is truncated: it ends at byte {self.size}.")

    def _fill(self, buffers: Sequence[memoryview], offset: int) -> None:
        network.announce()
        length = sum(map(len, buffers))
        if length <= BLOCK_BYTES // 8:
            for buffer in buffers:
                self._copy_from_blocks(buffer, offset)
                offset += len(buffer)
        elif length <= RANGE_BYTES:
            self._request(offset, buffers)
        else:
            requests = [self._bucket.readers.submit(self._request, *each) for each in _ranges(buffers, offset)]
            try:
                for request in requests:
                    request.result()
            finally:
                wait([request for request in requests if not request.cancel()])

    def start(self, offset: int, length: int) -> Future[memoryview]:
        """Begin one request."""

        def fetch() -> memoryview:
            self._request(offset, [data := allocate_bytes(length).data])
            return data

        return self._bucket.readers.submit(fetch)

    def _copy_from_blocks(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            first = offset - offset % BLOCK_BYTES
            start = partial(self.start, first, min(BLOCK_BYTES, self.source.size - first))
            found = self._blocks.get((self.source, first), start)[offset - first :][: len(buffer)]
            buffer[: len(found)] = found
            buffer, offset = buffer[len(found) :], offset + len(found)

    def _request(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._still_there():
            self._bucket.read(self.source, offset, buffers)

    @contextmanager
    def _still_there(self) -> Iterator[None]:
        try:
            yield
        except AbsentError:
            raise StorageError(
                f"{self.path} was deleted or replaced while it was being read. "
                "If a trainer removes its old steps, have it keep more of them, or read a later one."
            ) from None


class _Stream(io.RawIOBase):
    """Holds one range, and one more for each of the `spares` that it can get."""

    def __init__(self, file: GcsFile, offset: int, length: int, spares: threading.Semaphore) -> None:
        self._file, self._offset, self._end, self._spares = file, offset, offset + length, spares
        self._current, self._ahead = memoryview(b""), deque[Future[memoryview]]()

    def readinto(self, buffer: Any) -> int:
        if not self._current and (self._ahead or self._offset < self._end):
            self._current = memoryview(b"")
            if self._ahead:
                following = self._ahead.popleft()
                self._spares.release()
            else:
                following = self._start()
            while self._offset < self._end and self._spares.acquire(blocking=False):
                self._ahead.append(self._start())
            self._current = following.result()
        taken, self._current = self._current[: len(buffer)], self._current[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)

    def _start(self) -> Future[memoryview]:
        offset, self._offset = self._offset, min(self._offset + RANGE_BYTES, self._end)
        return self._file.start(offset, self._offset - offset)

    def close(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()
            self._spares.release()
        super().close()


def _ranges(buffers: Sequence[memoryview], offset: int) -> Iterator[tuple[int, list[memoryview]]]:
    pieces, room = [], RANGE_BYTES
    for buffer in buffers:
        while buffer:
            pieces.append(buffer[:room])
            buffer, room = buffer[room:], room - len(pieces[-1])
            if not room:
                yield offset, pieces
                pieces, room, offset = [], RANGE_BYTES, offset + RANGE_BYTES
    if pieces:
        yield offset, pieces
