"""The command line. Results go to standard output, and progress and errors to standard error.

The exit status is 0 when done, 1 on failure and 2 for wrong usage. The engine is imported only when a command runs.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorferry
from tensorferry import process, terminal
from tensorferry.errors import TensorferryError, UsageError
from tensorferry.types import Result


def _inspect_options(add: Callable[..., object]) -> None:
    add("path", metavar="PATH", help="a manager root, a step, an item, a Hugging Face folder or one file")
    add("--sha256", action="store_true", help="read the data, and add each tensor's digest")


def _convert_options(add: Callable[..., object]) -> None:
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


def _convert(rename: list[str] | None, **options: Any) -> Result:
    renames: dict[str, str] = {}
    for pair in rename or ():
        old, separator, new = pair.partition("=")
        if not separator or renames.setdefault(old, new) != new:
            raise UsageError(f"--rename takes OLD=NEW, once for each OLD, not {pair!r}.")
    with terminal.progress_bar("Converting") as progress:
        return tensorferry.convert(**options, rename=renames, progress=progress)


def _inspect(**options: Any) -> Result:
    return tensorferry.inspect(**options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorferry", description="Inspect and convert JAX checkpoints.")
    parser.add_argument("--version", action="version", version=tensorferry.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, add_options, run, show in (
        ("inspect", "List a checkpoint's tensors, from its metadata.", _inspect_options, _inspect, terminal.inspection),
        ("convert", "Write a checkpoint in another layout or dtype.", _convert_options, _convert, terminal.conversion),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_options(command.add_argument)
        command.add_argument("--step", metavar="N", type=int, help="the step to read; default: the latest finished one")
        command.add_argument("--item", metavar="NAME", help="the item of the step to read")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=run, show=show)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    run, show, as_json = options.pop("run"), options.pop("show"), options.pop("json")
    process.unwind_on_sigterm()
    process.single_threaded_blas()
    try:
        result = run(**options)
        print(json.dumps(result) if as_json else show(result), flush=True)
    except TensorferryError as error:
        print(f"Error: {terminal.printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as with `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0
