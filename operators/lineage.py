"""Tell Airflow's assets and OpenLineage what a task read and wrote."""

import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias, Context
from airflow.sdk.definitions.asset import AssetRef

from tensorferry.types import Result

_EVENT_FIELDS = ("uri", "step", "item", "format", "tensors", "bytes", "skipped", "pointer", "moved", "export")


def describe_events(outlets: Iterable[Any], context: Context, result: Result) -> None:
    """Each outlet's event carries the result, so that it can be a `source`. An alias gets an asset for its path."""
    if (events := context.get("outlet_events")) is None:
        return
    extra = {name: result[name] for name in _EVENT_FIELDS if name in result}
    for outlet in outlets:
        if isinstance(outlet, AssetAlias):
            namespace, name = _split(result["uri"])
            uri = f"file://{quote(name)}" if namespace == "file" else f"{namespace}/{quote(name)}"
            events[outlet].add(Asset(uri), extra=extra)
        elif isinstance(outlet, Asset | AssetRef):
            events[outlet].extra.update(extra)


def datasets(inputs: Iterable[Any], outputs: Iterable[Any]) -> Any:
    """Only the OpenLineage provider asks for this, so it is installed."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import Dataset

    def named(paths: Iterable[Any]) -> list[Any]:
        return [Dataset(*parts) for parts in dict.fromkeys(_split(os.fspath(path)) for path in paths if path)]

    return OperatorLineage(inputs=named(inputs), outputs=named(outputs))


def _split(uri: str) -> tuple[str, str]:
    """OpenLineage's namespace and name: `gs://bucket` and the key, or `file` and the path."""
    scheme, separator, rest = uri.strip().removeprefix("file://").partition("://")
    if not separator:
        return "file", os.path.abspath(os.path.expanduser(scheme))
    host, _, key = rest.partition("/")
    return f"{scheme.lower()}://{host}", key.strip("/") or "/"
