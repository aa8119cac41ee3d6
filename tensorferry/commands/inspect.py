"""Show a checkpoint's tree and sizes, from its metadata."""

from collections.abc import Callable
from typing import Any

import tensorferry
from tensorferry import outline, terminal
from tensorferry.errors import listing
from tensorferry.types import Result
from tensorferry.units import format_size

_TEXT_CHARACTERS = 40


def options(add: Callable[..., object]) -> None:
    add("path", metavar="PATH", help="a manager root, a step, an item, a Hugging Face folder or one file")
    add("--select", metavar="GLOB", action="append", help="show only the names that match; repeatable")
    add("--all", action="store_true", dest="unfolded", help="show every tensor, and not one of each run of like layers")
    add("--html", metavar="FILE", help="also write a page to open in a browser, with a search and charts")
    add("--sha256", action="store_true", help="read the data, and add each tensor's digest")
    add("--memory", metavar="SIZE", help="the memory budget for --sha256, such as 512MB")
    add("--scratch", metavar="DIR", help="where --sha256 re-sorts arrays larger than the budget")


def run(unfolded: bool, **options: Any) -> Result:
    with terminal.progress_bar("Hashing", shown=options["sha256"]) as progress:
        result = tensorferry.inspect(**options, progress=progress)
    return _Unfolded(result) if unfolded or options["sha256"] else result


class _Unfolded(dict[str, Any]):
    """A result of which every tensor is to be shown."""


def show(result: Result) -> str:
    tensors = result["tensors"]
    leaves = {
        name: outline.Leaf(each["bytes"], f"{each['dtype']} {tuple(each['shape'])}", each.get("sha256", ""))
        for name, each in tensors.items()
    }
    leaves |= {name: outline.Leaf(None, _constant(each)) for name, each in result["other"].items()}
    where = "".join(f", {key} {result[key]}" for key in ("step", "item") if result[key] is not None)
    summary = f"{result['format']}{where}: {terminal.count(len(tensors), 'tensor')}, {format_size(result['bytes'])}"
    files = {"Files": result["files"], "Also in the step": result["beside"]}
    return terminal.lines(
        [
            result["uri"],
            summary,
            *terminal.table(outline.rows(leaves, fold=not isinstance(result, _Unfolded))),
            *(f"{label}: {listing(names)}" for label, names in files.items() if names),
        ]
    )


def _constant(described: dict[str, str]) -> str:
    if described["kind"] != "string":
        return "None" if described["kind"] == "none" else f"empty {described['kind']}"
    text = described.get("text", "")
    return repr(text[:_TEXT_CHARACTERS]) + "..." * (len(text) > _TEXT_CHARACTERS)
