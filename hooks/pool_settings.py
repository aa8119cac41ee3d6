"""The extras of an `accelerator_pool` connection. The form in Airflow's UI is made from them."""

import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorferry.errors import RequestError, suggestion


class PoolSettings(msgspec.Struct, frozen=True, kw_only=True):
    kind: Annotated[Literal["local", "ssh", "kubernetes"], Meta(title="Kind", description="Where stages run.")] = (
        "local"
    )
    python: Annotated[
        str, Meta(title="Python", description="An interpreter with Tensorferry. Default: Airflow's, or python3.")
    ] = ""
    env: Annotated[dict[str, str], Meta(title="Environment", description="Variables for every stage.")] = {}
    processes: Annotated[
        int,
        Meta(ge=0, title="Processes", description="Local, Kubernetes: how many run a save. Default: 1, or a slice."),
    ] = 0
    poll_interval: Annotated[
        float, Meta(gt=0, title="Poll interval", description="SSH, Kubernetes: seconds between looks. Default: 2.")
    ] = 2.0
    unreachable_after: Annotated[
        float, Meta(gt=0, title="Unreachable after", description="Seconds of silence that fail a try. Default: 300.")
    ] = 300.0
    abandon_after: Annotated[
        int, Meta(gt=0, title="Abandon after", description="Seconds unwatched after which a job ends. Default: 7200.")
    ] = 7200

    ssh_conn_id: Annotated[str, Meta(title="SSH: connection", description="Has the user name and the key.")] = ""
    hosts: Annotated[
        list[str], Meta(title="SSH: hosts", description="[user@]host[:port], one a line. Default: the connection's.")
    ] = []
    known_hosts: Annotated[
        list[str], Meta(title="SSH: host keys", description="Lines as ssh-keyscan prints. Default: ~/.ssh/known_hosts.")
    ] = []
    coordinator: Annotated[
        str, Meta(title="SSH: coordinator", description="host[:port] of the first host, as the others reach it.")
    ] = ""
    folder: Annotated[
        str, Meta(title="SSH: job folder", description="For running jobs' logs. Default: ~/.cache/tensorferry/jobs.")
    ] = "~/.cache/tensorferry/jobs"

    kubernetes_conn_id: Annotated[
        str, Meta(title="Kubernetes: connection", description="Default: kubernetes_default, or Airflow's own cluster.")
    ] = ""
    gke_project: Annotated[str, Meta(title="GKE: project", description="In place of a Kubernetes connection.")] = ""
    gke_location: Annotated[str, Meta(title="GKE: location", description="The cluster's region or zone.")] = ""
    gke_cluster: Annotated[str, Meta(title="GKE: cluster", description="The cluster's name.")] = ""
    gke_endpoint: Annotated[
        Literal["public", "private", "dns"], Meta(title="GKE: endpoint", description="Default: public.")
    ] = "public"
    gcp_conn_id: Annotated[
        str, Meta(title="GKE: Google connection", description="Who reaches the cluster. Default: Airflow's identity.")
    ] = ""
    namespace: Annotated[str, Meta(title="Kubernetes: namespace", description="Default: the connection's.")] = ""
    image: Annotated[str, Meta(title="Kubernetes: image", description="Has this version of Tensorferry.")] = ""
    accelerator: Annotated[
        str, Meta(title="Kubernetes: accelerator", description="Such as v6e, tpu-v5p-slice, nvidia-l4 or gpu.")
    ] = ""
    topology: Annotated[str, Meta(title="Kubernetes: TPU topology", description="Such as 4x4 or 2x2x2.")] = ""
    accelerators_per_host: Annotated[
        int, Meta(ge=0, title="Kubernetes: accelerators per host", description="Default: 1 GPU, or a TPU host's chips.")
    ] = 0
    cpu: Annotated[str, Meta(title="Kubernetes: CPU", description="For each pod, such as 8 or 500m.")] = ""
    host_memory: Annotated[str, Meta(title="Kubernetes: memory", description="For each pod, such as 32GiB.")] = ""
    scratch_disk: Annotated[str, Meta(title="Kubernetes: scratch disk", description="For each pod.")] = ""
    service_account: Annotated[
        str, Meta(title="Kubernetes: service account", description="The pods', for workload identity.")
    ] = ""
    queue: Annotated[str, Meta(title="Kubernetes: Kueue queue", description="A LocalQueue's name.")] = ""
    volumes: Annotated[
        dict[str, dict[str, Any]],
        Meta(title="Kubernetes: volumes", description="From a mount path to a volume source."),
    ] = {}
    pod_template: Annotated[
        dict[str, Any], Meta(title="Kubernetes: pod template", description="Merged over the generated one.")
    ] = {}

    def __repr__(self) -> str:
        return f"the settings of a {self.kind} pool"  # `env` may hold secrets


_FIELDS = {field.name: field for field in msgspec.structs.fields(PoolSettings)}
_NEEDS_KIND = {"ssh_conn_id": "ssh", "hosts": "ssh"} | dict.fromkeys(
    ("kubernetes_conn_id", "gke_cluster", "image", "accelerator"), "kubernetes"
)


def parse(extras: Any, where: str) -> PoolSettings:
    """`extras` is an object or its JSON text. A form sends every field, and those left empty take their defaults."""
    try:
        document = json.loads(extras or "{}") if isinstance(extras, str | None) else extras
        given = {name: value for name, value in document.items() if value not in (None, "", [], {})}
    except (ValueError, AttributeError):
        raise RequestError(f"{where} has extras that are not a JSON object.") from None
    for name, value in given.items():
        if name not in _FIELDS:
            raise RequestError(f"{where} has the unknown extra {name!r}. {suggestion(name, _FIELDS)}")
        try:
            given[name] = _as_typed(name, value)
        except ValueError:
            raise RequestError(f"{where} has an extra, {name}, that is not a JSON object.") from None
    try:
        settings = msgspec.convert(given, PoolSettings, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"{where} has invalid extras: {error}.") from None
    if settings.kind == "local" and (name := next((name for name in given if name in _NEEDS_KIND), "")):
        raise RequestError(f"{where} sets {name}, but its kind is local. Set kind to {_NEEDS_KIND[name]}.")
    return settings


def form_fields() -> dict[str, Any]:
    properties = msgspec.json.schema(PoolSettings)["$defs"]["PoolSettings"]["properties"]
    fields = {}
    for name, schema in properties.items():
        shape = {"type": [schema.get("type", "string"), "null"]} | {
            k: schema[k] for k in ("enum", "items") if k in schema
        }
        fields[name] = {"label": schema["title"], "description": schema["description"], "schema": shape}
    return fields


def _as_typed(name: str, value: Any) -> Any:
    """What a person means by a value that was typed into a form or a URI."""
    default = getattr(PoolSettings(), name)
    if isinstance(default, dict):
        value = json.loads(value) if isinstance(value, str) else value
        return {k: str(v) for k, v in value.items()} if name == "env" and isinstance(value, dict) else value
    if isinstance(default, list):
        if isinstance(value, str) and value.lstrip().startswith('["'):
            value = json.loads(value)
        text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
        return [part.strip() for part in re.split(r"[\s,]" if name == "hosts" else "\n", text) if part.strip()]
    if not isinstance(value, str | int | float):
        return value
    text = str(value).strip()
    if name in ("kind", "gke_endpoint", "accelerator", "topology"):
        text = text.lower()
    return "kubernetes" if name == "kind" and text in ("k8s", "gke") else text
