"""TensorFlow, which is optional and slow to import."""

import importlib
from typing import Any

from tensorferry.errors import RequestError


def tensorflow() -> Any:
    try:
        return importlib.import_module("tensorflow")
    except ImportError as error:
        raise RequestError(
            f"SavedModels and TensorFlow processors need TensorFlow, which cannot be imported ({error}). "
            "Install it with: pip install 'tensorferry[tensorflow]'"
        ) from None
