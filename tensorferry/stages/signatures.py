"""An export request's signatures, with their import paths resolved."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorferry import documents
from tensorferry.errors import RequestError, TensorferryError, UsageError, storage_errors, suggestion
from tensorferry.serving.chain import Definition
from tensorferry.serving.description import DEFAULT
from tensorferry.serving.jax_processor import JaxDataProcessor
from tensorferry.serving.processor import DataProcessor
from tensorferry.stages import functions
from tensorferry.storage.paths import source_path

FIELDS = ("function", "inputs", "arguments", "preprocessors", "postprocessors", "constraints", "examples")


def definitions(default: Mapping[str, Any], signatures: Any) -> list[Definition]:
    """`default` has `FIELDS`, as each of `signatures` does. Either may hold objects in place of import paths."""
    named = _document(signatures or {})
    if not isinstance(named, Mapping):
        raise UsageError(f"signatures must map each name to its fields, not be a {type(named).__qualname__}.")
    if any(not _is_unset(value) for value in default.values()) or not named:
        if DEFAULT in named:
            raise UsageError(f"{DEFAULT} is given twice: by `function` and `inputs`, and in `signatures`.")
        named = {DEFAULT: default, **named}
    if len({str(name).lower() for name in named}) < len(named):
        raise UsageError(f"The names of signatures must differ by more than case: {', '.join(named)}.")
    return [_definition(name, named[name]) for name in sorted(named, key=lambda name: name != DEFAULT)]


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _definition(name: str, fields: Any) -> Definition:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
        raise UsageError(f"A signature's name must be a letter and then letters, digits, _ or -, not {name!r}.")
    if not isinstance(fields, Mapping):
        raise UsageError(f"The signature {name} must be a dict of {', '.join(FIELDS)}.")
    if unknown := [key for key in fields if key not in FIELDS]:
        raise UsageError(f"The signature {name} has the unknown field {unknown[0]!r}. {suggestion(unknown[0], FIELDS)}")
    function, inputs, arguments = fields.get("function"), fields.get("inputs"), fields.get("arguments") or {}
    if not function or not (isinstance(function, str) or callable(function)) or not isinstance(arguments, Mapping):
        raise UsageError(
            f"The signature {name} needs `function`, a callable or an import path, and a dict of arguments."
        )
    before, after = ([*map(_processor, _listed(fields.get(key)))] for key in ("preprocessors", "postprocessors"))
    if inputs is None:
        if not (before and before[0].is_prepared):
            raise UsageError(f"The signature {name} needs `inputs`, such as ['int32[batch, 128]'].")
        inputs = before[0].input_signature
    return Definition(
        name,
        function if isinstance(function, str) else getattr(function, "__qualname__", type(function).__qualname__),
        partial(functions.resolve(function) if isinstance(function, str) else function, **arguments),
        _listed(inputs),
        before,
        after,
        _listed(fields.get("constraints")),
        _document(fields.get("examples")),
    )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _document(value: Any) -> Any:
    """Text names a JSON file, or a function that returns the value."""
    if not isinstance(value, str) and not hasattr(value, "__fspath__"):
        return value
    if isinstance(value, str) and not value.strip().lower().endswith(".json"):
        return _called(functions.resolve(value), {})
    with storage_errors():
        return documents.decode_edited(source_path(value).read_bytes(), object, value, UsageError)


def _processor(given: Any) -> DataProcessor:
    """A processor, a function that makes one from keyword arguments, or a JAX function of the inputs."""
    arguments: Mapping[str, Any] = {}
    if isinstance(given, Mapping):
        if "function" not in given or given.keys() - {"function", "arguments"}:
            raise UsageError(f"A processor as a dict has 'function' and may have 'arguments', not {list(given)}.")
        given, arguments = given["function"], given.get("arguments") or {}
    found = functions.resolve(given) if isinstance(given, str) else given
    if isinstance(found, DataProcessor):
        if arguments:
            raise UsageError(f"{found.name} is already a processor, so it takes no arguments.")
        return found
    if not callable(found):
        raise UsageError(f"A processor must be a DataProcessor or a function, not a {type(found).__qualname__}.")
    try:
        parameters = inspect.signature(found)
        parameters.bind(**arguments)
        takes_inputs = any(each.kind is each.VAR_POSITIONAL for each in parameters.parameters.values())
    except (TypeError, ValueError):
        takes_inputs = True
    if takes_inputs:
        return JaxDataProcessor(partial(found, **arguments))
    if not isinstance(made := _called(found, arguments), DataProcessor):
        raise RequestError(f"{given} takes no inputs, so it must return a DataProcessor, not a {type(made).__name__}.")
    return made


def _called(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    try:
        return function(**arguments)
    except TensorferryError:
        raise
    except Exception as error:
        name = getattr(function, "__name__", function)
        raise RequestError(f"{name} failed: {type(error).__name__}: {error}") from error
