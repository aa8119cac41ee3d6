"""Stands for the scheduler, a kubelet and the cluster's DNS: it runs each pod's command as a process of this machine.

An image is a set of environment variables. A volume is a folder, whose path replaces the mount's in the command and the
environment. A pod's DNS name becomes a loopback port, provided that a headless Service would really publish it.
"""

import base64
import os
import re
import signal
import ssl
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import parse_qs, urlsplit

import psutil
from kubernetes.utils import parse_quantity

from tests.processes import free_port, worker_environment

_NAME = "test-node"


class Node:
    def __init__(self, cluster):
        self.cluster, self.is_full, self.serves_logs, self.faults = cluster, False, True, []
        self.images = {"worker": worker_environment() | {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"}}
        self.containers, self.ports, self._closed = {}, {}, Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _log_handler(self))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cluster.certificate, cluster.key)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_port}},
        }
        cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": _NAME}, "status": status})
        Thread(target=self._server.serve_forever, daemon=True).start()
        self._loop = Thread(target=self._run, daemon=True)
        self._loop.start()

    def close(self):
        self._closed.set()
        self._loop.join()
        self._server.shutdown()
        self._server.server_close()
        for container in self.containers.values():
            container.kill()
        assert not self.faults, self.faults[0]

    def _run(self):
        while not self._closed.wait(0.15):
            try:
                for pod in self.cluster.items("pods"):
                    self._tend(pod)
            except Exception:
                self.faults.append(traceback.format_exc())

    def _tend(self, pod):
        name, container = pod["metadata"]["name"], self.containers.get(pod["metadata"]["name"])
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if pod["status"]["phase"] in ("Succeeded", "Failed"):
            if is_deleted:
                self.cluster.call("DELETE", f"pods/{name}", gracePeriodSeconds=0)
        elif container:
            if ended := container.tend(pod["metadata"].get("deletionGracePeriodSeconds")):
                self._report(pod, "Failed" if ended["exitCode"] else "Succeeded", {"terminated": ended})
        elif is_deleted:
            self._patch(pod, {"phase": "Failed"})
        elif self.is_full:
            why = {"reason": "Unschedulable", "message": "0/1 nodes are available: 1 Insufficient google.com/tpu."}
            self._patch(pod, {"conditions": [{"type": "PodScheduled", "status": "False", **why}]})
        elif not pod["spec"].get("nodeName"):
            with suppress(AssertionError):  # it was deleted meanwhile
                self.cluster.call(
                    "POST", f"pods/{name}/binding", {"metadata": {"name": name}, "target": {"name": _NAME}}
                )
        else:
            self._start(pod)

    def _start(self, pod):
        name, (spec,) = pod["metadata"]["name"], pod["spec"]["containers"]
        if spec["image"] not in self.images:
            why = {"reason": "ErrImagePull", "message": f'failed to resolve reference "{spec["image"]}": not found'}
            return self._report(pod, "Pending", {"waiting": why})
        mounts = {each["mountPath"]: self._volume(pod, each["name"]) for each in spec["volumeMounts"]}
        if None in mounts.values():
            return self._report(pod, "Pending", {"waiting": {"reason": "ContainerCreating"}})

        def on_host(text):
            mount = next((path for path in mounts if f"{text}/".startswith(f"{path}/")), None)
            return f"{mounts[mount]}{text.removeprefix(mount)}" if mount else self._resolved(pod, text)

        env = self.images[spec["image"]] | {each["name"]: on_host(self._value(pod, each)) for each in spec["env"]}
        memory = parse_quantity(spec["resources"].get("limits", {}).get("memory", "1Ei"))
        try:
            self.containers[name] = _Container(list(map(on_host, spec["command"])), env, memory, self.cluster.folder)
        except FileNotFoundError as error:
            message = f'exec: "{error.filename}": executable file not found in $PATH'
            self._report(pod, "Failed", {"terminated": {"exitCode": 128, "reason": "StartError", "message": message}})
        else:
            self._report(pod, "Running", {"running": {}})

    def _secret(self, name):
        secret = self.cluster.call("GET", f"secrets/{name}")
        return secret and {key: base64.b64decode(value or "") for key, value in secret["data"].items()}

    def _volume(self, pod, name):
        volume = next(each for each in pod["spec"]["volumes"] if each["name"] == name)
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        folder = self.cluster.folder / "pods" / pod["metadata"]["name"] / name
        folder.mkdir(parents=True, exist_ok=True)
        if source := volume.get("secret"):
            if not (data := self._secret(source["secretName"])):
                return None
            for item in source["items"]:
                (folder / item["path"]).write_bytes(data[item["key"]])
        return folder

    def _value(self, pod, variable):
        source = variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            return (self._secret(reference["name"]) or {}).get(reference["key"], b"").decode()
        if reference := source.get("fieldRef"):
            field, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", reference["fieldPath"]).groups()
            return pod["metadata"][field][key]
        return variable.get("value", "")

    def _resolved(self, pod, text):
        """`<hostname>.<subdomain>:port` of host 0. Each Job has the whole of loopback, so it gets a port of its own."""
        hostname = re.sub(r"\d+$", "0", pod["spec"]["hostname"])
        if not text.startswith(f"{hostname}.{pod['spec']['subdomain']}:"):
            return text
        service = (self.cluster.call("GET", f"services/{pod['spec']['subdomain']}") or {}).get("spec", {})
        is_headless = service.get("clusterIP") == "None" and service.get("publishNotReadyAddresses")
        if not (is_headless and service["selector"].items() <= pod["metadata"]["labels"].items()):
            return "no such name"
        return f"127.0.0.1:{self.ports.setdefault(text, free_port())}"

    def _report(self, pod, phase, state):
        (spec,) = pod["spec"]["containers"]
        self._patch(
            pod, {"phase": phase, "containerStatuses": [{"name": spec["name"], "image": spec["image"], "state": state}]}
        )

    def _patch(self, pod, status):
        self.cluster.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})


class _Container:
    def __init__(self, command, env, memory_bytes, folder):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(command, env=env, cwd=folder, start_new_session=True, **options)
        self.lines, self._memory_bytes, self._reason, self._deadline = [], memory_bytes, None, None
        self._reader = Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.append((datetime.now(UTC), line))

    def kill(self):
        if self.process.returncode is None:  # until it is waited for, the group's number cannot be reused
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def tend(self, grace_s):
        """Its terminated state, once it has one."""
        process = psutil.Process(self.process.pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            if grace_s is not None and self._deadline is None:
                self._deadline = time.monotonic() + grace_s
                process.terminate()
            if process.memory_info().rss > self._memory_bytes:
                self._reason = "OOMKilled"
            elif self._deadline is None or time.monotonic() < self._deadline:
                return None
        self.kill()
        self._reader.join()
        code = self.process.returncode
        return {
            "exitCode": 128 - code if code < 0 else code,
            "reason": self._reason or ("Error" if code else "Completed"),
        }


def _log_handler(node):
    class Handler(BaseHTTPRequestHandler):
        """The API server asks for /containerLogs/<namespace>/<pod>/<container>."""

        def do_GET(self):
            url = urlsplit(self.path)
            query, container = parse_qs(url.query), node.containers.get(url.path.split("/")[3])
            self.send_response(200 if container and node.serves_logs else 500)
            self.end_headers()
            since = datetime.fromisoformat(query.get("sinceTime", ["2000-01-01T00:00:00Z"])[0])
            for when, line in list(container.lines if container and node.serves_logs else ()):
                if when >= since:
                    self.wfile.write(f"{when:%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() * ("timestamps" in query) + line)

        def log_message(self, *_):
            pass

    return Handler
