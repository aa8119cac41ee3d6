"""Compare two checkpoints, in any formats."""

from collections.abc import Callable
from typing import Any

from tensorferry import terminal
from tensorferry.types import Result


def options(add: Callable[..., object]) -> None:
    add("a", metavar="A", help="a checkpoint")
    add("b", metavar="B", help="another")
    add("--atol", metavar="X", type=float, help="allow values this far apart, and other dtypes; default: the same bits")
    add("--step-b", metavar="N", type=int, help="the step of B, if it is not --step")
    add("--item-b", metavar="NAME", help="the item of B, if it is not --item")
    add("--select", metavar="GLOB", action="append", help="compare only the names that match; repeatable")
    add("--memory", metavar="SIZE", help="the memory budget, such as 512MB")
    add("--scratch", metavar="DIR", help="where arrays larger than the budget are re-sorted")


def run(**options: Any) -> Result:
    from tensorferry.stages.diff import diff

    with terminal.progress_bar("Comparing") as progress:
        return diff(**options, progress=progress)


def failed(result: Result) -> bool:
    return not result["same"]


def show(result: Result) -> str:
    rows = [[name, _difference(found)] for name, found in result["different"].items()]
    rows += [[name, f"only in {side.upper()}"] for side in "ab" for name in result[f"only_in_{side}"]]
    if result["same"]:
        within = f", at most {result['max_difference']:.3g} apart" if result["max_difference"] else ""
        verdict = f"Same: {terminal.count(result['compared'], 'name')}{within}"
    else:
        verdict = (
            f"Different: {len(result['different'])} of {terminal.count(result['compared'], 'shared name')}, "
            f"{len(result['only_in_a'])} only in A, {len(result['only_in_b'])} only in B"
        )
    return terminal.lines([f"A: {result['a']['uri']}", f"B: {result['b']['uri']}", *terminal.table(rows), verdict])


def _difference(found: dict[str, Any]) -> str:
    a, b = _side(found["a"]), _side(found["b"])
    parts = [f"{a} in A, {b} in B"] if a != b else []
    if found.get("count"):
        gap = f", largest finite difference {found['max_difference']:.3g}" if found["max_difference"] else ""
        parts.append(f"differs in {terminal.count(found['count'], 'value')}{gap}")
    return "; ".join(parts)


def _side(leaf: dict[str, Any]) -> str:
    if "text" in leaf:
        return repr(leaf["text"])
    return f"{leaf['dtype']} {tuple(leaf['shape'])}" + (f" ({leaf['kind']})" if "kind" in leaf else "")
