"""The plugin. Every process of Airflow's loads it, each task's too, so the app is imported on its first request."""

from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

from tensorferry.plugin import URL_PREFIX


async def _app(*call: Any) -> None:
    from tensorferry.plugin.app import app

    await app(*call)


class ReportPlugin(AirflowPlugin):
    name = "tensorferry"
    fastapi_apps = [{"name": "Tensorferry reports", "app": _app, "url_prefix": URL_PREFIX}]  # noqa: RUF012
