"""Airflow operators."""

from tensorferry.operators.convert import ConvertCheckpointOperator
from tensorferry.operators.export import ExportModelOperator
from tensorferry.operators.save import SaveCheckpointOperator

__all__ = ["ConvertCheckpointOperator", "ExportModelOperator", "SaveCheckpointOperator"]
