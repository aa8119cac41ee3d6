"""The command line. Results go to standard output, and progress and errors to standard error.

The exit status is 0 when done, 1 on failure and 2 for wrong usage. The engine is imported only when a command runs.
"""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Argument, Option

import tensorferry
from tensorferry import terminal
from tensorferry.errors import TensorferryError, UsageError

app = typer.Typer(
    help="Inspect and convert JAX checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Step = Annotated[int | None, Option(help="The step to read from a manager root. Default: the latest finished one.")]
Item = Annotated[str | None, Option(help="The item to read from a step.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(tensorferry.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    pass


@app.command()
def inspect(
    path: Annotated[str, Argument(help="A manager root, a step, an item, a Hugging Face folder or one file.")],
    step: Step = None,
    item: Item = None,
    as_json: Json = False,
    sha256: Annotated[bool, Option("--sha256", help="Read the data, and add each tensor's digest.")] = False,
) -> None:
    """List a checkpoint's tensors, from its metadata alone."""
    with _reported_errors():
        result = tensorferry.inspect(path, step=step, item=item, sha256=sha256)
    print(json.dumps(result) if as_json else terminal.inspection(result))


@app.command()
def convert(
    source: Annotated[str, Argument(help="A checkpoint, or hf://org/model[@revision].")],
    destination: Annotated[str, Argument(help="The folder to write.")],
    to: Annotated[
        str | None, Option(help="huggingface, maxtext, maxtext-unscanned, tunix or peft. Default: keep the tree.")
    ] = None,
    base: Annotated[
        str | None, Option(help="A Hugging Face folder or hf://org/model, for config.json and the tokenizer.")
    ] = None,
    step: Step = None,
    item: Item = None,
    select: Annotated[list[str] | None, Option(metavar="GLOB", help="Keep the names that match. Repeatable.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a tensor or a subtree. Repeatable.")
    ] = None,
    dtype: Annotated[str | None, Option(help="Cast floating tensors, for example to bfloat16.")] = None,
    mapping: Annotated[str | None, Option(metavar="FILE", help="A JSON table for a model of your own.")] = None,
    vocab_size: Annotated[int | None, Option(help="The vocabulary size of the result, where layouts pad it.")] = None,
    rope_order: Annotated[
        str | None, Option(help="MaxText's RoPE lanes: interleaved or split. Default: by the config.")
    ] = None,
    lora: Annotated[str | None, Option(metavar="PATH", help="A Tunix, MaxText or PEFT adapter to merge.")] = None,
    lora_alpha: Annotated[float | None, Option(help="The adapter's alpha, if it records none.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The memory budget, such as 512MB.")] = None,
    max_file_size: Annotated[
        str | None, Option(metavar="SIZE", help="The most data in one file. Default: 5GB.")
    ] = None,
    scratch: Annotated[
        str | None, Option(metavar="DIR", help="Where arrays larger than the budget are re-sorted.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and write nothing.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint at the destination.")] = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another layout, dtype or format, in bounded memory."""
    fields = dict(locals())
    del fields["as_json"]
    with _reported_errors(), terminal.progress_bar("Converting") as progress:
        fields["rename"] = _renames(rename or [])
        result = tensorferry.convert(**fields, progress=progress)
    print(json.dumps(result) if as_json else terminal.conversion(result))


def _renames(pairs: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, separator, new = pair.partition("=")
        if not separator or renames.setdefault(old, new) != new:
            raise UsageError(f"--rename takes OLD=NEW, once for each OLD, not {pair!r}.")
    return renames


@contextmanager
def _reported_errors() -> Iterator[None]:
    try:
        yield
    except TensorferryError as error:
        print(f"Error: {terminal.printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes the unfinished write
    app(prog_name="tensorferry")
