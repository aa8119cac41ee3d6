"""What this process may use of the machine, and how it uses it."""

import gc
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tensorferry.boxes import Shape
from tensorferry.dtypes import DType, NDArray
from tensorferry.errors import UsageError
from tensorferry.units import GiB, KiB, MiB, parse_size

MIN_BUDGET_BYTES = 16_000_000
_MAX_DEFAULT_BUDGET_BYTES = 8 * GiB  # holds every stacked array of an 8B model
_MAX_WORKERS = 16  # past this, threads wait for the GIL or the disk
_HUGE_PAGE_BYTES = 2 * MiB
_ALIGNMENT_BYTES = 64  # JAX on CPU adopts a host buffer without a copy only at this alignment


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(2, min(cores, _MAX_WORKERS))


def usable_memory_bytes(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical memory, or the tightest limit on this process's cgroup or one above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            mount, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((cgroup_root / mount / folder.relative_to("/") / name).read_text()))
    return min(limits)


def free_memory_bytes() -> int:
    """What this process can still take. Where there is no /proc, half of what it may use."""
    try:
        lines = (Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()).splitlines()
    except OSError:
        return usable_memory_bytes() // 2
    sizes = {words[0]: int(words[1]) * KiB for words in map(str.split, lines) if words[2:] == ["kB"]}
    return min(sizes.get("MemAvailable:", sizes["MemFree:"]), usable_memory_bytes() - sizes["VmRSS:"])


def memory_budget(requested: int | str | None = None) -> int:
    if requested is None:
        return max(MIN_BUDGET_BYTES, min(usable_memory_bytes() // 4, _MAX_DEFAULT_BUDGET_BYTES))
    budget = parse_size(requested, "memory")
    if budget < MIN_BUDGET_BYTES:
        raise UsageError(f"memory must be at least 16MB, not {requested!r}. A bare number counts bytes.")
    return budget


def _huge_pages(size: int) -> tuple[mmap.mmap, int]:
    """A mapping, and where in it `size` bytes start. Filling small pages costs more than the read that fills them."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -np.frombuffer(mapping, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
    with suppress(AttributeError, OSError):  # a system without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return mapping, start


def allocate_bytes(size: int) -> NDArray:
    """Uninitialised memory that JAX can adopt. A large block goes back to the system as soon as it is freed."""
    if size < _HUGE_PAGE_BYTES:
        raw = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
        return raw[-raw.ctypes.data % _ALIGNMENT_BYTES :][:size]
    mapping, start = _huge_pages(size)
    return np.frombuffer(mapping, np.uint8, size, start)


def allocate_large(specs: Sequence[tuple[Shape, DType]]) -> list[NDArray]:
    """Arrays that lie end to end, so that none wastes or misses a huge page, but that are freed one by one."""
    sizes = [max(math.prod(shape) * dtype.itemsize, 1) for shape, dtype in specs]
    sizes = [size + -size % mmap.PAGESIZE for size in sizes]
    mapping, offset = _huge_pages(sum(sizes))
    arrays = []
    for (shape, dtype), size in zip(specs, sizes, strict=True):
        owner = np.frombuffer(mapping, np.uint8, size, offset)  # every view of the array keeps this alive
        weakref.finalize(owner, mapping.madvise, mmap.MADV_DONTNEED, offset, size).atexit = False
        arrays.append(np.ndarray(shape, dtype, owner))
        offset += size
    return arrays


def allocate_small(specs: Sequence[tuple[Shape, DType, int]]) -> list[NDArray]:
    """One array for each `(shape, dtype, nbytes)`, cut from one allocation that lasts as long as any of them."""
    offsets, end = [], 0
    for _, _, nbytes in specs:
        offsets.append(end)
        end += nbytes + -nbytes % _ALIGNMENT_BYTES
    slab = allocate_bytes(end)
    return [np.ndarray(shape, dtype, slab, offset) for (shape, dtype, _), offset in zip(specs, offsets, strict=True)]


def reuse_freed_memory(size: int) -> None:
    """Let each thread keep `size` freed bytes, so that the kernel need not clear new pages for every job.

    glibc keeps twice the largest mapped block that has been freed (see mallopt(3)). This one is never touched.
    """
    np.empty(size // 2, np.uint8)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Hold off the cycle collector, which would walk every per-tensor object many times and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
