"""Airflow hooks and triggers. The names resolve on first use, so that none pays for another's imports."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorferry.hooks.accelerator_pool import AcceleratorPoolHook as AcceleratorPoolHook
    from tensorferry.hooks.gcs import GCSCheckpointHook as GCSCheckpointHook
    from tensorferry.hooks.new_checkpoint import NewCheckpointTrigger as NewCheckpointTrigger
    from tensorferry.hooks.stage_trigger import StageTrigger as StageTrigger

_MODULES = {
    "AcceleratorPoolHook": "accelerator_pool",
    "GCSCheckpointHook": "gcs",
    "NewCheckpointTrigger": "new_checkpoint",
    "StageTrigger": "stage_trigger",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
