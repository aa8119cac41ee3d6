"""Every verb through every interface, on a disk and in the emulated bucket, at two sizes, beside the bare I/O.

Every tree goes through Python on the disk, and one tree through all the rest. `--all` takes every tree everywhere.
"""

import argparse
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.cell import TINY_TENSORS
from benchmarks.chart import draw
from benchmarks.timing import describe_machine, run
from tensorferry.limits import MAX_PROGRAM_ARGUMENTS
from tensorferry.units import format_size

SHAPES = ("mixed dtypes", "one tensor", "tiny tensors", "prime sizes", "deep nesting", "many experts", "column shards")
VERBS = {
    "save": ("Python", "operator"),
    "load": ("Python",),
    "inspect": ("Python", "CLI"),
    "verify": ("Python", "CLI", "operator"),
    "convert": ("Python", "CLI", "operator"),
    "diff": ("Python", "CLI", "operator"),
    "export": ("Python", "CLI", "operator"),
}


class Cell(NamedTuple):
    seconds: float
    floor_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        ratio = self.seconds / self.floor_seconds
        times = f"{self.seconds:.3g} s | {self.floor_seconds:.2g} s"
        return f"{times} | {ratio:.{int(ratio < 10)}f} | {format_size(self.peak_bytes)}"


def measure(
    root: str, remove: Callable[[str], None], shape: str, scale: int, wanted: dict[str, tuple[str, ...]], rounds: int
) -> Iterator[tuple[str, str, Cell | str]]:
    def once(interface: str, verb: str, other: str = "other") -> tuple[float, int]:
        usage = run("benchmarks.cell", interface, verb, f"{root}/source", f"{root}/{other}", shape, scale)
        remove("other")
        return float(usage["output"].split()[-1]), usage["peak_bytes"]

    once("Python", "save", "source")
    if "diff" in wanted:
        once("Python", "save", "copy")  # a conversion would leave it out of the page cache
    for verb, interfaces in wanted.items():
        if (verb, shape) == ("export", "tiny tensors") and TINY_TENSORS * scale >= MAX_PROGRAM_ARGUMENTS:
            yield from ((verb, each, "refused | | |") for each in interfaces)
            continue
        other = "copy" if verb == "diff" else "other"
        runs = [{each: once(each, verb, other) for each in ("bare", *interfaces)} for _ in range(rounds)]
        seconds = {each: statistics.median(found[each][0] for found in runs) for each in runs[0]}
        for each in interfaces:
            yield verb, each, Cell(seconds[each], seconds["bare"], max(found[each][1] for found in runs))
    remove("source")
    remove("copy")


def open_store(store: str, folder: Path, stack: ExitStack) -> tuple[str, Callable[[str], None]]:
    if store == "disk":
        return str(folder), lambda name: shutil.rmtree(folder / name, ignore_errors=True)
    from benchmarks.gcs import served
    from tests.gcs.fixtures import new_bucket

    os.environ["STORAGE_EMULATOR_HOST"] = url = stack.enter_context(served()).recv()
    bucket = new_bucket(url)
    return f"gs://{bucket.name}", lambda name: bucket.delete_blobs(list(bucket.list_blobs(prefix=f"{name}/")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the file system to measure")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--verbs", nargs="+", choices=VERBS, default=list(VERBS))
    parser.add_argument("--stores", nargs="+", choices=("disk", "bucket"), default=("disk", "bucket"))
    parser.add_argument("--scales", nargs="+", type=int, default=(1, 10))
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    ratios: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as name, ExitStack() as stack:
        folder = Path(name).resolve()
        os.environ.update(AIRFLOW_HOME=str(folder / "airflow"), PYTHONPATH=str(Path(__file__).parents[1]))
        print(describe_machine(folder.parent))
        columns = "".join(f" Time, x{scale} | Bare | Ratio | Peak |" for scale in arguments.scales)
        print(f"\n| Store | Tree | Verb | Through |{columns}\n|{'---|' * (4 + 4 * len(arguments.scales))}")
        for store in arguments.stores:
            root, remove = open_store(store, folder, stack)
            for shape in arguments.shapes:
                everywhere = arguments.all or shape == SHAPES[0]
                if store != "disk" and not everywhere:
                    continue
                wanted = {verb: VERBS[verb] if everywhere else ("Python",) for verb in arguments.verbs}
                by_scale = [list(measure(root, remove, shape, n, wanted, arguments.rounds)) for n in arguments.scales]
                for cells in zip(*by_scale, strict=True):
                    verb, interface, largest = cells[-1]
                    print(
                        f"| {store}", shape, verb, interface, *(c for *_, c in cells), sep=" | ", end=" |\n", flush=True
                    )
                    if (store, interface) == ("disk", "Python") and verb != "inspect" and isinstance(largest, Cell):
                        ratios.setdefault(shape, {})[verb] = largest.seconds / largest.floor_seconds
    if arguments.chart and ratios:
        arguments.chart.write_text(draw(ratios))


if __name__ == "__main__":
    main()
