"""Write a checkpoint in another layout or dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorferry
from tensorferry import terminal
from tensorferry.errors import UsageError
from tensorferry.types import Result
from tensorferry.units import format_size


def options(add: Callable[..., object]) -> None:
    add("source", metavar="SOURCE", help="a checkpoint, or hf://org/model[@revision]")
    add("destination", metavar="DESTINATION", help="the folder to write")
    add("--to", metavar="LAYOUT", help="huggingface, maxtext, maxtext-unscanned, tunix or peft; default: keep the tree")
    add("--base", metavar="HF_MODEL", help="a Hugging Face folder or hf://org/model, for config.json and the tokenizer")
    add("--select", metavar="GLOB", action="append", help="keep the names that match; repeatable")
    add("--rename", metavar="OLD=NEW", action="append", help="rename a tensor or a subtree; repeatable")
    add("--dtype", help="cast floating tensors, for example to bfloat16")
    add("--mapping", metavar="FILE", help="a JSON table for a model of your own")
    add("--vocab-size", metavar="N", type=int, help="the vocabulary size of the result, where layouts pad it")
    add("--rope-order", metavar="ORDER", help="MaxText's RoPE lanes, interleaved or split; default: by the config")
    add("--lora", metavar="PATH", help="a Tunix, MaxText or PEFT adapter to merge")
    add("--lora-alpha", metavar="A", type=float, help="the adapter's alpha, if it records none")
    add("--memory", metavar="SIZE", help="the memory budget, such as 512MB")
    add("--max-file-size", metavar="SIZE", help="the most tensor data in one file; default: 5GB")
    add("--scratch", metavar="DIR", help="where arrays larger than the budget are re-sorted")
    add("--dry-run", action="store_true", help="print the plan and write nothing")
    add("--overwrite", action="store_true", help="replace a checkpoint at the destination")


def run(rename: list[str] | None, **options: Any) -> Result:
    renames: dict[str, str] = {}
    for pair in rename or ():
        old, separator, new = pair.partition("=")
        if not separator or renames.setdefault(old, new) != new:
            raise UsageError(f"--rename takes OLD=NEW, once for each OLD, not {pair!r}.")
    with terminal.progress_bar("Converting") as progress:
        return tensorferry.convert(**options, rename=renames, progress=progress)


def show(result: Result) -> str:
    lines = []
    size = f"{result['tensors']} tensors, {format_size(result['bytes'])}"
    if plan := result.get("plan"):
        lines += terminal.table(
            [[name, e["dtype"], str(tuple(e["shape"])), _origin(e["from"])] for name, e in plan["mapping"].items()]
        )
        lines += ["Files:", *terminal.table([[name, format_size(nbytes)] for name, nbytes in plan["files"].items()])]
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
    return terminal.lines([*lines, *result["notes"], f"{headline} {result['uri']}"])


def _origin(names: Sequence[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"from {names[0]}{more}" if names else ""
