"""Airflow operators."""

from tensorferry.operators.convert import ConvertCheckpointOperator
from tensorferry.operators.export import ExportModelOperator
from tensorferry.operators.pipeline import checkpoint_pipeline
from tensorferry.operators.prune import PruneCheckpointsOperator
from tensorferry.operators.publishing import CopyCheckpointOperator, PinCheckpointOperator, PublishCheckpointOperator
from tensorferry.operators.save import SaveCheckpointOperator
from tensorferry.operators.sensor import CheckpointSensor
from tensorferry.operators.verify import VerifyCheckpointOperator

__all__ = [
    "CheckpointSensor",
    "ConvertCheckpointOperator",
    "CopyCheckpointOperator",
    "ExportModelOperator",
    "PinCheckpointOperator",
    "PruneCheckpointsOperator",
    "PublishCheckpointOperator",
    "SaveCheckpointOperator",
    "VerifyCheckpointOperator",
    "checkpoint_pipeline",
]
