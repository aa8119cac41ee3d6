"""Users' functions, named by import path so that a request stays JSON."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from tensorferry.errors import RequestError
from tensorferry.report import record


def resolve(path: str) -> Callable[..., Any]:
    """The function that `package.module:name` or `package.module.name` names."""
    try:
        function = pkgutil.resolve_name(path.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise RequestError(
            f"Cannot import the function {path!r}: {error}. Write it as package.module:function, "
            "and install its module or put it beside the DAG."
        ) from error
    if not callable(function):
        raise RequestError(f"{path!r} is a {type(function).__qualname__}, not a function.")
    return function


def call(path: str, arguments: Mapping[str, Any]) -> Any:
    with record.into(None):  # what the function itself saves or converts is not the stage's work
        return resolve(path)(**arguments)
