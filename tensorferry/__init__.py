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
    StaleCheckpointError,
    StorageError,
    TensorferryError,
    UsageError,
    VerificationError,
)
from tensorferry.types import Ragged

if TYPE_CHECKING:
    from tensorferry.serving.bundle import load_exported
    from tensorferry.serving.jax_processor import JaxDataProcessor
    from tensorferry.serving.processor import DataProcessor
    from tensorferry.serving.tf_processor import TfDataProcessor
    from tensorferry.stages.convert import convert
    from tensorferry.stages.diff import diff
    from tensorferry.stages.export import export
    from tensorferry.stages.inspect import inspect
    from tensorferry.stages.load import load
    from tensorferry.stages.save import save, save_async
    from tensorferry.stages.verify import verify

__version__ = "0.2.0"

__all__ = [
    "CorruptCheckpointError",
    "DataProcessor",
    "DestinationError",
    "JaxDataProcessor",
    "MappingError",
    "Ragged",
    "RequestError",
    "SourceNotFoundError",
    "StageError",
    "StaleCheckpointError",
    "StorageError",
    "TensorferryError",
    "TfDataProcessor",
    "UsageError",
    "VerificationError",
    "convert",
    "diff",
    "export",
    "inspect",
    "load",
    "load_exported",
    "save",
    "save_async",
    "verify",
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
    "save_async": "stages.save",
    "verify": "stages.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
