"""The command line. Results go to standard output, and progress and errors to standard error.

The exit status is 0 when done, 1 on failure or a difference and 2 for wrong usage.
"""

import argparse
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Sequence

import tensorferry
from tensorferry import commands, process, terminal
from tensorferry.errors import TensorferryError, UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorferry", description="Work with JAX checkpoints.")
    parser.add_argument("--version", action="version", version=tensorferry.__version__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = choices.add_parser(found.name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.options(command.add_argument)
        command.add_argument("--step", metavar="N", type=int, help="the step to read; default: the latest finished one")
        command.add_argument("--item", metavar="NAME", help="the item of the step to read")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(command=module)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command, as_json = options.pop("command"), options.pop("json")
    process.unwind_on_sigterm()
    process.single_threaded_blas()
    process.quick_exit()
    status = 0
    try:
        result = command.run(**options)
        status = int(hasattr(command, "failed") and command.failed(result))
        print(json.dumps(result) if as_json else command.show(result), flush=True)
    except TensorferryError as error:
        print(f"Error: {terminal.printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as with `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return status
