"""A real Kubernetes API server and Job controller on loopback. Pools have only the rights in docker/rbac.yaml."""

import base64
import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress

import httpx
import yaml

from tests.pools.google import Google
from tests.pools.node import Node
from tests.processes import Server, free_port, program, wait_until
from tests.support import ROOT

NAMESPACE = "tensorferry"
_POOL_USER = "system:serviceaccount:airflow:airflow-worker"


class Cluster:
    def __init__(self, folder):
        etcd, api_server, controllers = map(program, ("etcd", "kube-apiserver", "kube-controller-manager"))
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex(8)
        self.certificate, self.key, admin = folder / "tls.crt", folder / "tls.key", secrets.token_hex(8)
        make = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        files = ["-keyout", self.key, "-out", self.certificate]
        subprocess.run([program("openssl"), *make.split(), *files], check=True, capture_output=True)
        (folder / "tokens").write_text(f"{admin},admin,1,system:masters\n{self.token},{_POOL_USER},2\n")
        (folder / "admin").write_text(json.dumps(self.kubeconfig(admin)))
        self._client = httpx.Client(
            base_url=f"https://127.0.0.1:{self.port}",
            headers={"Authorization": f"Bearer {admin}"},
            verify=ssl.create_default_context(cafile=self.certificate),
            timeout=60,
            trust_env=False,
        )
        with ExitStack() as self._stack:
            self.google = Google(self, _POOL_USER)
            self._stack.callback(self.google.close)
            (folder / "webhook").write_text(json.dumps(self.kubeconfig("", f"{self.google.url}/review")))
            store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
            urls = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peer}
            urls |= {"initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
            self._start(etcd, urls | {"data-dir": folder / "etcd", "unsafe-no-fsync": "true"})
            server = self._start(api_server, self._api_server_options(store))
            wait_until(self._is_ready, explain=server.output)
            loops = "job,garbagecollector,ttl-after-finished,serviceaccount"
            options = {"kubeconfig": folder / "admin", "secure-port": 0, "leader-elect": "false", "controllers": loops}
            self._start(controllers, options)
            for item in yaml.safe_load_all((ROOT / "docker/rbac.yaml").read_text()):
                group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
                where = f"/namespaces/{name}" if (name := item["metadata"].get("namespace")) else ""
                self.call("POST", f"{group}{where}/{item['kind'].lower()}s", item)
            wait_until(lambda: self.call("GET", "serviceaccounts/default"))
            self.node = Node(self)
            self._stack.callback(self.node.close)
            self._stack = self._stack.pop_all()

    def close(self):
        self._stack.close()
        self._client.close()

    def call(self, method, path, body=None, **query):
        """As the administrator. `path` is absolute, or in the namespace. None stands for "not found"."""
        if not path.startswith("/"):
            path = f"{'/apis/batch/v1' if path.startswith('jobs') else '/api/v1'}/namespaces/{NAMESPACE}/{path}"
        headers = {"Content-Type": "application/strategic-merge-patch+json"} if method == "PATCH" else {}
        response = self._client.request(method, path, json=body, params=query, headers=headers)
        assert response.is_success or response.status_code == 404, response.text
        return response.json() if response.is_success else None

    def items(self, resource):
        return self.call("GET", resource)["items"]

    def evict(self, pod):
        self.call(
            "POST", f"pods/{pod}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        )

    def authority(self):
        return base64.b64encode(self.certificate.read_bytes()).decode()

    def kubeconfig(self, token, server=None):
        cluster = {"server": server or f"https://127.0.0.1:{self.port}", "certificate-authority-data": self.authority()}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }

    def connections(self):
        extra = {"kube_config": json.dumps(self.kubeconfig(self.token)), "namespace": NAMESPACE}
        return {
            "test_kubernetes": {"conn_type": "kubernetes", "extra": extra},
            "test_gke": {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": self.google.key()}},
        }

    def extras(self, hosts):
        pool = {"kind": "kubernetes", "kubernetes_conn_id": "test_kubernetes", "image": "worker", "poll_interval": 0.3}
        return pool | {"processes": hosts, "service_account": "tensorferry-worker"}

    def leftovers(self):
        kinds = ("jobs", "pods", "services", "secrets")
        return [f"{kind}/{item['metadata']['name']}" for kind in kinds for item in self.items(kind)]

    def has_settled(self):
        return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in self.items("pods"))

    def _start(self, command, options):
        log = self.folder / f"{command.rpartition('/')[2]}.log"
        server = Server([command, *(f"--{name}={value}" for name, value in options.items())], log)
        self._stack.callback(server.stop)
        return server

    def _api_server_options(self, store):
        return {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self.key,
            "service-account-issuer": "test",
            "service-account-key-file": self.key,
            "service-account-signing-key-file": self.key,
            "service-cluster-ip-range": "10.0.0.0/24",
            "authorization-mode": "RBAC",
            "token-auth-file": self.folder / "tokens",
            "authentication-token-webhook-config-file": self.folder / "webhook",
            "authentication-token-webhook-version": "v1",
            "authentication-token-webhook-cache-ttl": "0s",
            "kubelet-preferred-address-types": "InternalIP",
        }

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self._client.get("/readyz").is_success
