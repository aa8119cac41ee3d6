"""JSON requests to a cluster, with the credentials of a Kubernetes connection or of a Google one."""

import json
import os
import threading
import time
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from kubernetes.client import Configuration
from kubernetes.config import ConfigException

from tensorferry.errors import RequestError, StageError
from tensorferry.hooks.google_connection import identity_of
from tensorferry.hooks.pool_settings import PoolSettings
from tensorferry.storage.identity import credentials

_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_PAUSES_S = (0.0, 0.2, 1.0)  # before each try
_GKE_API = "https://container.googleapis.com"


class Cluster:
    def __init__(self, settings: PoolSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._client: Any = None
        self._hook: KubernetesHook | None = None
        gke = (settings.gke_project, settings.gke_location, settings.gke_cluster)
        if any(gke):
            if not all(gke) or settings.kubernetes_conn_id:
                raise RequestError(
                    "Give either kubernetes_conn_id, or all of gke_project, gke_location and gke_cluster."
                )
            self._credentials = credentials(identity_of(settings.gcp_conn_id))
        else:
            self._hook = KubernetesHook(settings.kubernetes_conn_id or KubernetesHook.default_conn_name)
        self.namespace = settings.namespace or (self._hook and self._hook.get_namespace()) or "default"

    def call(self, method: str, path: str, body: Any = None, *, allow: int = 0, **query: Any) -> Any:
        """The answer as JSON, or None if its status is `allow`."""
        answer = self.send(method, path, body, allow=allow, **query)
        return None if answer is None else json.loads(answer)

    def send(self, method: str, path: str, body: Any = None, *, allow: int = 0, **query: Any) -> bytes | None:
        """`path` is absolute, or a resource in the namespace. An error never quotes `body`, which may be a Secret."""
        if not path.startswith("/"):
            group = "/apis/batch/v1" if path.startswith("jobs") else "/api/v1"
            path = f"{group}/namespaces/{quote(self.namespace)}/{path}"
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            client = self._connected()
            headers |= {each["key"]: each["value"] for each in client.configuration.auth_settings().values()}
            try:
                response = client.rest_client.pool_manager.request(
                    method,
                    f"{client.configuration.host.rstrip('/')}{path}?{urlencode(query)}",
                    body=body and json.dumps(body),
                    headers=headers,
                    timeout=_TIMEOUT,
                    retries=False,
                )
            except urllib3.exceptions.HTTPError as error:
                reason = str(error)
                continue
            if response.status < 300 or response.status == allow:
                return None if response.status == allow else response.data
            reason = f"{response.status}, {_message(response.data)}"
            if response.status == 401:
                self._client = None  # the token may have expired
            elif response.status < 500 and response.status not in (408, 409, 429) and "exceeded quota" not in reason:
                raise RequestError(f"Kubernetes refused {method} {path}: {reason}")
        raise StageError(f"Kubernetes did not carry out {method} {path}: {reason}")

    def close(self) -> None:
        if client := self._client:
            client.rest_client.pool_manager.clear()

    def _connected(self) -> Any:
        with self._lock:
            if (client := self._client) is None:
                hook = self._hook or KubernetesHook(kubernetes_conn_id=None, config_dict=self._gke_config())
                # Otherwise the hook goes through a global, which another trigger may set to another cluster.
                # In a cluster it fills only that global.
                hook.client_configuration = None if hook._get_field("in_cluster") else Configuration()
                try:
                    client = self._client = hook.get_conn()
                except ConfigException as error:
                    raise RequestError(f"The pool's Kubernetes connection names no cluster: {error}") from None
            return client

    def _gke_config(self) -> dict[str, Any]:
        """A kubeconfig with a new token."""
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request

        settings = self._settings
        name = f"projects/{settings.gke_project}/locations/{settings.gke_location}/clusters/{settings.gke_cluster}"
        base = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER", _GKE_API).rstrip("/")  # as for gcloud
        try:
            self._credentials.refresh(request := Request())
            self._credentials.apply(headers := dict[str, str]())
            response = request(f"{base}/v1/{quote(name, safe='/:')}", headers=headers, timeout=30)
        except (GoogleAuthError, OSError) as error:
            raise StageError(f"Cannot look up the GKE cluster {name}: {error}") from None
        if response.status != 200:
            kind = RequestError if response.status in (400, 403, 404) else StageError
            raise kind(f"Cannot look up the GKE cluster {name}: {response.status}, {_message(response.data)}")
        found = json.loads(response.data)
        address = {
            "public": found.get("endpoint"),
            "private": found.get("privateClusterConfig", {}).get("privateEndpoint"),
            "dns": found.get("controlPlaneEndpointsConfig", {}).get("dnsEndpointConfig", {}).get("endpoint"),
        }[settings.gke_endpoint]
        if not address:
            raise RequestError(f"The GKE cluster {name} has no {settings.gke_endpoint} endpoint. Set gke_endpoint.")
        cluster = {"server": f"https://{address}"}
        if settings.gke_endpoint != "dns":  # that one has a public certificate
            cluster["certificate-authority-data"] = found["masterAuth"]["clusterCaCertificate"]
        return {
            "current-context": "gke",
            "contexts": [{"name": "gke", "context": {"cluster": "gke", "user": "gke"}}],
            "clusters": [{"name": "gke", "cluster": cluster}],
            "users": [{"name": "gke", "user": {"token": self._credentials.token}}],
        }


def _message(answer: bytes) -> str:
    try:
        document = json.loads(answer)
        return str(document.get("error", document)["message"])
    except (ValueError, KeyError, AttributeError, TypeError):
        return answer[:300].decode(errors="replace")
