"""Read all of a checkpoint, and report damage, NaN and infinity."""

from collections.abc import Callable
from typing import Any

from tensorferry import terminal
from tensorferry.types import Result
from tensorferry.units import format_size


def options(add: Callable[..., object]) -> None:
    add("path", metavar="PATH", help="a manager root, a step, an item, a Hugging Face folder or one file")
    add("--select", metavar="GLOB", action="append", help="read only the names that match; repeatable")
    add("--allow-non-finite", action="store_true", help="report NaN and infinity, but do not fail for them")
    add("--memory", metavar="SIZE", help="the memory budget, such as 512MB")


def run(**options: Any) -> Result:
    from tensorferry.stages.verify import verify

    with terminal.progress_bar("Verifying") as progress:
        return verify(**options, progress=progress)


def failed(result: Result) -> bool:
    return not result["ok"]


def show(result: Result) -> str:
    found = result["non_finite"]
    rows = [[name, f"{counts['nan']} NaN", f"{counts['inf']} infinite"] for name, counts in found.items()]
    size = f"{terminal.count(result['tensors'], 'tensor')}, {format_size(result['bytes'])}"
    how = "Checksums match." if result["checksums"] else "All of it decodes; this format has no checksums."
    verdict = "OK" if result["ok"] else f"FAILED: NaN or infinity in {terminal.count(len(found), 'tensor')}"
    return terminal.lines([*terminal.table(rows), f"Read {size}, from {result['uri']}. {how}", verdict])
