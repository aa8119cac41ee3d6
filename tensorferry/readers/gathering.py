"""Read many small ranges of files in few calls, since each call may be a request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tensorferry.readers.kvstore import Extent
from tensorferry.tensor import IO_BYTES

_MAX_GAP_BYTES = 32768  # reading this much that is not wanted costs less than another call


def gather(extents: Iterable[Extent]) -> dict[Extent, bytes]:
    by_file: defaultdict[object, list[Extent]] = defaultdict(list)
    for extent in extents:
        by_file[extent.file].append(extent)
    found = {}
    for in_file in by_file.values():
        for run, end in _runs(sorted(in_file, key=lambda extent: extent.offset)):
            start = run[0].offset
            data = run[0].file.read(start, end - start)
            for extent in run:
                found[extent] = data[extent.offset - start : extent.offset - start + extent.length]
    return found


def _runs(extents: list[Extent]) -> Iterator[tuple[list[Extent], int]]:
    run: list[Extent] = []
    end = 0
    for extent in extents:
        if run and (extent.offset - end > _MAX_GAP_BYTES or end - run[0].offset >= IO_BYTES):
            yield run, end
            run = []
        run.append(extent)
        end = max(end, extent.offset + extent.length)
    yield run, end
