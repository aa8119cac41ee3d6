"""List a checkpoint's tensors, from its metadata."""

from collections.abc import Callable
from typing import Any

import tensorferry
from tensorferry import terminal
from tensorferry.types import Result
from tensorferry.units import format_size


def options(add: Callable[..., object]) -> None:
    add("path", metavar="PATH", help="a manager root, a step, an item, a Hugging Face folder or one file")
    add("--sha256", action="store_true", help="read the data, and add each tensor's digest")


def run(**options: Any) -> Result:
    return tensorferry.inspect(**options)


def show(result: Result) -> str:
    where = "".join(f", {key} {result[key]}" for key in ("step", "item") if result[key] is not None)
    tensors = result["tensors"]
    rows = [
        [name, each["dtype"], str(tuple(each["shape"])), format_size(each["bytes"]), each.get("sha256", "")]
        for name, each in tensors.items()
    ]
    rows += [[name, each["kind"], "", "", ""] for name, each in result["other"].items()]
    summary = f"{result['format']}{where}: {len(tensors)} tensors, {format_size(result['bytes'])}"
    return terminal.lines([result["uri"], summary, *terminal.table(rows)])
