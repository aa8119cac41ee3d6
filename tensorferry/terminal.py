"""Results and progress, for people."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorferry.types import Progress, Result
from tensorferry.units import format_size


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
    with bars.Progress(label, *columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done_bytes, total_bytes: bar.update(task, completed=done_bytes, total=total_bytes)


def printable(text: str) -> str:
    """Names come from checkpoints, so they must not be able to drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def inspection(result: Result) -> str:
    where = "".join(f", {key} {result[key]}" for key in ("step", "item") if result[key] is not None)
    tensors = result["tensors"]
    rows = [
        [name, each["dtype"], str(tuple(each["shape"])), format_size(each["bytes"]), each.get("sha256", "")]
        for name, each in tensors.items()
    ]
    rows += [[name, each["kind"], "", "", ""] for name, each in result["other"].items()]
    summary = f"{result['format']}{where}: {len(tensors)} tensors, {format_size(result['bytes'])}"
    return _lines([result["uri"], summary, *_table(rows)])


def conversion(result: Result) -> str:
    lines = []
    size = f"{result['tensors']} tensors, {format_size(result['bytes'])}"
    if plan := result.get("plan"):
        lines += _table(
            [[name, e["dtype"], str(tuple(e["shape"])), _origin(e["from"])] for name, e in plan["mapping"].items()]
        )
        lines += ["Files:", *_table([[name, format_size(nbytes)] for name, nbytes in plan["files"].items()])]
        lines += [f"  {name}" for name in plan["side_files"]]
        amounts = {
            "Read": "read_bytes",
            "Write": "write_bytes",
            "Scratch": "scratch_bytes",
            "Peak memory": "peak_memory_bytes",
        }
        lines += [f"{label}: {format_size(plan[key])}" for label, key in amounts.items()]
        lines += ["Tied weights and cropped padding are checked only when the data is read."] * bool(
            plan["data_checks"]
        )
        lines += filter(None, [plan["obstacle"]])
        headline = f"Would write {size}, to load from"
    else:
        headline = (
            f"Already up to date: {size}, at"
            if result["skipped"]
            else f"Wrote {size}, in {result['seconds']:.1f} s. Load"
        )
    if result["left_out"]:
        lines.append(f"Left out: {', '.join(result['left_out'])}")
    return _lines([*lines, *result["notes"], f"{headline} {result['uri']}"])


def _origin(names: Sequence[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"from {names[0]}{more}" if names else ""


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _lines(lines: Sequence[str]) -> str:
    return "\n".join(map(printable, lines))
