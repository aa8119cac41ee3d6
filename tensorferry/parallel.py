"""Run jobs on threads, within a memory budget, reading each shared chunk once."""

import queue
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorferry import boxes
from tensorferry.boxes import Box
from tensorferry.copying import copy_into
from tensorferry.dtypes import NDArray, as_bytes
from tensorferry.machine import allocate_bytes, worker_count
from tensorferry.storage import network
from tensorferry.tensor import Need, Stored
from tensorferry.threads import settle
from tensorferry.units import MiB

_MAX_SPARES = 64
_NETWORK_BUFFER_BYTES = 8 * MiB  # what a job that streams from a network holds beside its own work


@dataclass(slots=True, eq=False)
class Job:
    run: Callable[[], object]
    work_bytes: int = 0
    """Memory that the job holds while it runs."""
    progress_bytes: int = 0
    chunks: Sequence[Need] = ()
    """Chunks that must be in the cache while it runs."""


def cache_budget(budget_bytes: int) -> int:
    """The part of a budget that may hold chunks. The rest is for running jobs."""
    return budget_bytes * 3 // 4


class Runner:
    """Starts jobs in order. A chunk is read before the first job that lists it, and dropped after the last."""

    def __init__(self, budget_bytes: int, advance: Callable[[int], None] = lambda _: None) -> None:
        self._budget_bytes = budget_bytes
        self._advance = advance
        self._cache: dict[Need, NDArray] = {}
        self._spares: deque[NDArray] = deque(maxlen=_MAX_SPARES)

    def fetch(self, tensor: Stored, box: Box) -> NDArray:
        """Stored values for a running job, from the cache where they are in it."""
        if tensor.random_access:
            return tensor.read(box)
        chunks = list(tensor.chunks(box))
        if len(chunks) == 1 and (cached := self._cache.get((tensor, chunks[0]))) is not None:
            return cached[boxes.index(box, chunks[0])]
        out = np.empty(boxes.shape_of(box), tensor.dtype)
        for chunk in chunks:
            if (cached := self._cache.get((tensor, chunk))) is None:
                tensor.deliver(chunk, {box: out})
            elif (common := boxes.intersect(box, chunk)) is not None:
                copy_into(out[boxes.index(common, box)], cached[boxes.index(common, chunk)])
        return out

    def run(self, jobs: Sequence[Job]) -> None:
        """Return when all are done. On an error, raise it once the jobs already started have ended."""
        users = Counter(chunk for job in jobs for chunk in job.chunks)
        steps = deque(_with_loads(jobs))
        ready: deque[Job] = deque()
        waiting: defaultdict[Need, list[Job]] = defaultdict(list)
        missing: Counter[Job] = Counter()
        running: dict[Future[object], Job | Need] = {}
        finished: queue.SimpleQueue[Future[object] | None] = queue.SimpleQueue()
        cached_bytes = work_bytes = 0
        workers = worker_count()

        # Jobs that turn out to wait on a network get threads beyond the cores, for as long as the budget allows.
        with closing(_Threads(workers, partial(finished.put, None))) as threads:

            def start(step: Job | Need, call: Callable[[], object]) -> None:
                future = threads.submit(call)
                running[future] = step
                future.add_done_callback(finished.put)

            while steps or ready or running:
                # One more than the workers, so that none waits for this thread.
                while (ready or steps) and len(running) <= threads.count:
                    if len(running) > workers:
                        buffer_bytes = len(running) * _NETWORK_BUFFER_BYTES
                        if cached_bytes + work_bytes + buffer_bytes > self._budget_bytes:
                            break
                    step = ready[0] if ready else steps[0]
                    if not isinstance(step, Job):
                        size = step[0].bytes_in(step[1])
                        room = min(cache_budget(self._budget_bytes), self._budget_bytes - work_bytes)
                        if running and cached_bytes + size > room:
                            break
                        cached_bytes += size
                        start(steps.popleft(), partial(self._load, step, self._buffer(size)))
                    elif ready:
                        if running and cached_bytes + work_bytes + step.work_bytes > self._budget_bytes:
                            break
                        work_bytes += step.work_bytes
                        self._trim_spares(self._budget_bytes - cached_bytes - work_bytes)
                        start(ready.popleft(), step.run)
                    else:
                        steps.popleft()
                        for chunk in step.chunks:
                            if chunk not in self._cache:
                                waiting[chunk].append(step)
                                missing[step] += 1
                        if not missing[step]:
                            ready.append(step)

                if (future := finished.get()) is None:
                    # The allocator keeps for each thread as much as that thread has ever held.
                    each_bytes = max(job.work_bytes for job in jobs) + _NETWORK_BUFFER_BYTES
                    threads.widen(min(network.THREADS, self._budget_bytes // each_bytes))
                    continue
                step, result = running.pop(future), future.result()
                if isinstance(step, Job):
                    work_bytes -= step.work_bytes
                    self._advance(step.progress_bytes)
                    for chunk in step.chunks:
                        users[chunk] -= 1
                        if not users[chunk]:
                            self._spares.append(as_bytes(self._cache.pop(chunk)))
                            cached_bytes -= self._spares[-1].nbytes
                else:
                    assert isinstance(result, list)
                    self._cache[step] = result.pop()  # the future must not keep the chunk alive
                    for job in waiting.pop(step, ()):
                        missing[job] -= 1
                        if not missing[job]:
                            ready.append(job)

        self._spares.clear()

    def _buffer(self, size: int) -> NDArray:
        """Memory for a chunk. Reusing a dropped chunk's saves the kernel clearing new pages."""
        while self._spares:
            if (spare := self._spares.pop()).nbytes == size:
                return spare
        return allocate_bytes(size)

    def _trim_spares(self, room_bytes: int) -> None:
        if sum(spare.nbytes for spare in self._spares) > room_bytes:
            self._spares.clear()

    @staticmethod
    def _load(need: Need, buffer: NDArray) -> list[NDArray]:
        tensor, chunk = need
        out = buffer.view(tensor.dtype).reshape(boxes.shape_of(chunk))
        tensor.read_chunk(chunk, out)
        return [out]


class _Threads:
    """A thread for each core, and many more once `widen` is called. All take from one queue.

    If Python will start none, each call is made as it is submitted.
    """

    def __init__(self, count: int, on_network: Callable[[], None]) -> None:
        self.count, self._is_served = 0, False
        self._calls: queue.SimpleQueue[tuple[Future[object], Callable[[], object]] | None] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(max(count, network.THREADS), "tensorferry", network.listen, (on_network,))
        self.widen(count)

    def submit(self, call: Callable[[], object]) -> Future[object]:
        future: Future[object] = Future()
        if self._is_served:
            self._calls.put((future, call))
        else:
            settle(future, call)
        return future

    def widen(self, count: int) -> None:
        while self.count < count:
            self.count += 1
            with suppress(RuntimeError):
                self._pool.submit(self._work)
                self._is_served = True

    def close(self) -> None:
        for _ in range(self.count):
            self._calls.put(None)
        self._pool.shutdown()

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            settle(future, call)
            del future, call  # they hold the job's memory


def _with_loads(jobs: Sequence[Job]) -> Iterator[Job | Need]:
    seen: set[Need] = set()
    for job in jobs:
        for chunk in job.chunks:
            if chunk not in seen:
                seen.add(chunk)
                yield chunk
        yield job
