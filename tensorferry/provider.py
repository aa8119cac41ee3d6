"""What Airflow reads to register the provider."""

from typing import Any

from tensorferry import __version__
from tensorferry.hooks.pool_settings import form_fields


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "tensorferry",
        "name": "Tensorferry",
        "description": "Save, convert and export JAX checkpoints.",
        "versions": [__version__],
        "operators": [{"integration-name": "Tensorferry", "python-modules": ["tensorferry.operators"]}],
        "hooks": [{"integration-name": "Tensorferry", "python-modules": ["tensorferry.hooks"]}],
        "extra-links": ["tensorferry.plugin.reporting.ReportLink"],
        "sensors": [{"integration-name": "Tensorferry", "python-modules": ["tensorferry.operators.sensor"]}],
        "task-decorators": [
            {"name": "save_checkpoint", "class-name": "tensorferry.operators.decorator.save_checkpoint"}
        ],
        "triggers": [
            {
                "integration-name": "Tensorferry",
                "python-modules": ["tensorferry.hooks.stage_trigger", "tensorferry.hooks.new_checkpoint"],
            }
        ],
        "connection-types": [
            {
                "connection-type": "accelerator_pool",
                "hook-class-name": "tensorferry.hooks.AcceleratorPoolHook",
                "hook-name": "Accelerator pool",
                "ui-field-behaviour": {
                    "hidden-fields": ["host", "schema", "login", "password", "port"],
                    "relabeling": {},
                    "placeholders": {},
                },
                "conn-fields": form_fields(),
            }
        ],
    }
