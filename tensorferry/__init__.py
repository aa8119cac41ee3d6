"""Save, convert and export JAX checkpoints.

The names resolve on first use, so that importing the package loads neither JAX nor TensorStore.
"""

import importlib
from typing import TYPE_CHECKING

from tensorferry.errors import (
    CorruptCheckpointError,
    DestinationError,
    MappingError,
    RequestError,
    SourceNotFoundError,
    StageError,
    StorageError,
    TensorferryError,
    UsageError,
)
from tensorferry.types import Ragged

if TYPE_CHECKING:
    from tensorferry.serving.bundle import load_exported
    from tensorferry.stages.convert import convert
    from tensorferry.stages.export import export
    from tensorferry.stages.inspect import inspect
    from tensorferry.stages.load import load
    from tensorferry.stages.save import save

__version__ = "0.1.0"

__all__ = [
    "CorruptCheckpointError",
    "DestinationError",
    "MappingError",
    "Ragged",
    "RequestError",
    "SourceNotFoundError",
    "StageError",
    "StorageError",
    "TensorferryError",
    "UsageError",
    "convert",
    "export",
    "inspect",
    "load",
    "load_exported",
    "save",
]

_MODULES = {
    "DataProcessor": "serving.processor",
    "JaxDataProcessor": "serving.jax_processor",
    "TfDataProcessor": "serving.tf_processor",
    "convert": "stages.convert",
    "diff": "stages.diff",
    "export": "stages.export",
    "inspect": "stages.inspect",
    "load": "stages.load",
    "load_exported": "serving.bundle",
    "save": "stages.save",
    "save_async": "stages.save_async",
    "verify": "stages.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
