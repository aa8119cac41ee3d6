"""Export a JAX function and a checkpoint for serving, and check the result."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import tensorferry
from tensorferry import terminal
from tensorferry.errors import UsageError
from tensorferry.types import Result
from tensorferry.units import format_size


def options(add: Callable[..., object]) -> None:
    def repeatable(flag: str, metavar: str, help: str) -> None:
        add(f"--{flag}", f"--{flag}s", dest=f"{flag}s", metavar=metavar, action="append", help=f"{help}; repeatable")

    add("source", metavar="SOURCE", help="a checkpoint")
    add("destination", metavar="DESTINATION", help="the bundle, or the folder that holds a SavedModel's versions")
    add("--function", metavar="MODULE:NAME", help="the model, as function(tree, *inputs, **arguments)")
    repeatable("input", "SPEC", "an input such as 'int32[batch, 128]', or a JSON dict or list of those")
    add("--arguments", metavar="JSON", help="the function's keyword arguments")
    repeatable("preprocessor", "MODULE:NAME", "a step before the model")
    repeatable("postprocessor", "MODULE:NAME", "a step after the model")
    repeatable("constraint", "RULE", "a bound on symbolic sizes, such as 'length <= 512'")
    add("--examples", metavar="FILE", help="the calls to check: a JSON file, or MODULE:NAME; default: generated")
    add("--signatures", metavar="FILE", help="further signatures: a JSON file, or MODULE:NAME")
    add("--format", help="stablehlo or saved_model; default: stablehlo")
    repeatable("platform", "NAME", "cpu, cuda, rocm or tpu, in place of this machine's")
    add("--mesh", metavar="AXES", help="shard over a mesh such as data=2,model=4, or 'saved'")
    repeatable("sharding", "GLOB=SPEC", "split the weights that match, as in '*/kernel=none,model'")
    add("--model-version", dest="version", metavar="N", type=int, help="a SavedModel's number; default: the next")
    add("--no-validate", dest="validate", action="store_false", help="do not run the export before publishing it")
    add("--atol", metavar="X", type=float, help="the largest difference to accept; default: by the dtypes")
    add("--select", metavar="GLOB", action="append", help="keep the names that match; repeatable")
    add("--dtype", help="cast floating tensors, for example to bfloat16")
    add("--memory", metavar="SIZE", help="the memory budget for copying the weights, such as 512MB")
    add("--scratch", metavar="DIR", help="where arrays larger than the budget are re-sorted")
    add("--overwrite", action="store_true", help="replace a bundle, or the version that --model-version names")


def run(arguments: str | None, shardings: list[str] | None, **options: Any) -> Result:
    for name in ("inputs", "preprocessors", "postprocessors"):
        if options[name]:
            options[name] = [_json(text) if text.lstrip().startswith(("{", "[")) else text for text in options[name]]
    if bad := [rule for rule in shardings or () if "=" not in rule]:
        raise UsageError(f"--sharding takes GLOB=SPEC, not {bad[0]!r}.")
    rules = {glob.strip(): spec for glob, _, spec in (rule.rpartition("=") for rule in shardings or ())}
    sys.path.append(os.getcwd())  # the user's modules, which cannot shadow an installed one from here
    with terminal.progress_bar("Exporting") as progress, redirect_stdout(sys.stderr):
        return tensorferry.export(
            **options, arguments=_json(arguments) if arguments else None, shardings=rules, progress=progress
        )


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(f"{text!r} is not JSON: {error}.") from None


def show(result: Result) -> str:
    lines = [f"{name}: {each['inputs']} -> {each['outputs']}" for name, each in result["signatures"].items()]
    if checked := result["validation"]:
        lines.append(
            f"Checked {checked['examples']} calls on {checked['platform']} in a fresh process. "
            f"The largest difference is {checked['max_difference']:.3g}."
        )
    what = f"{result['format']} for {' and '.join(result['platforms'])}, {format_size(result['bytes'])}"
    headline = f"Already up to date: {what}, at" if result["skipped"] else f"Wrote {what}, to"
    return terminal.lines([*lines, *result["notes"], f"{headline} {result['uri']}"])
