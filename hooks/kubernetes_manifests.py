"""A job's objects: an Indexed Job, which owns a Secret with the order and the environment, and a headless Service."""

import base64
from typing import Any

from tensorferry.errors import RequestError
from tensorferry.hooks.accelerators import Machines, machines_of
from tensorferry.hooks.pool import WORKER_ARGUMENTS, Launch
from tensorferry.hooks.pool_settings import PoolSettings
from tensorferry.stages.worker import COORDINATOR_VARIABLE, INDEX_VARIABLE, is_pathways
from tensorferry.units import parse_size

CONTAINER = "worker"
OWNER_LABEL, JOB_LABEL = "tensorferry/owner", "tensorferry/job"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

_ORDER_FOLDER, _SCRATCH_FOLDER = "/var/run/tensorferry", "/scratch"
_PORT = 8482
_GRACE_S = 15


def job(name: str, launch: Launch, settings: PoolSettings) -> dict[str, Any]:
    if not settings.image:
        raise RequestError("A kubernetes pool needs an image, in its connection or in the task.")
    queue = {"kueue.x-k8s.io/queue-name": settings.queue} if settings.queue else {}
    disrupted = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": _labels(name) | queue},
        "spec": {
            "completionMode": "Indexed",
            "completions": launch.host_count,
            "parallelism": launch.host_count,
            "backoffLimit": 0,  # a lone new pod could not rejoin the others, so Airflow retries them all
            "podFailurePolicy": {"rules": [disrupted]},  # so that the Job names the cause when the pod has gone
            "suspend": bool(queue),
            "activeDeadlineSeconds": settings.abandon_after,
            "ttlSecondsAfterFinished": settings.abandon_after,
            "template": _merged(_pod(name, launch, settings), settings.pod_template),
        },
    }


def secret(name: str, launch: Launch, job_uid: str) -> dict[str, Any]:
    values = {"order": launch.order} | {f"env-{n}": value.encode() for n, value in enumerate(launch.env.values())}
    data = {key: base64.b64encode(value).decode() for key, value in values.items()}
    return _owned("Secret", name, job_uid) | {"immutable": True, "data": data}


def service(name: str, job_uid: str) -> dict[str, Any]:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: name}}
    return _owned("Service", name, job_uid) | {"spec": spec}


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "tensorferry", OWNER_LABEL: name.rpartition("-")[0], JOB_LABEL: name}


def _owned(kind: str, name: str, job_uid: str) -> dict[str, Any]:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid}
    metadata = {"name": name, "labels": _labels(name), "ownerReferences": [owner]}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata}


def _pod(name: str, launch: Launch, settings: PoolSettings) -> dict[str, Any]:
    machines = machines_of(settings)
    env: dict[str, dict[str, Any]] = {"TMPDIR": {"value": _SCRATCH_FOLDER}}
    env |= {key: {"valueFrom": {"secretKeyRef": {"name": name, "key": f"env-{n}"}}} for n, key in enumerate(launch.env)}
    env[INDEX_VARIABLE] = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX_ANNOTATION}']"}}}
    env[COORDINATOR_VARIABLE] = {"value": f"{name}-0.{name}:{_PORT}"}
    if not launch.stage.accelerator or (machines.is_slice and launch.stage.hosts != "all"):
        if machines.limits and not is_pathways(launch.env):
            env["JAX_PLATFORMS"] = {"value": "cpu"}
        machines = Machines()

    volumes: dict[str, dict[str, Any]] = {
        _ORDER_FOLDER: {"secret": {"secretName": name, "items": [{"key": "order", "path": "order"}]}},
        _SCRATCH_FOLDER: {"emptyDir": {}},
        **{path.rstrip("/"): source for path, source in settings.volumes.items()},
    }
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    if any(source.get("csi", {}).get("driver") == "gcsfuse.csi.storage.gke.io" for source in settings.volumes.values()):
        annotations["gke-gcsfuse/volumes"] = "true"  # or GKE does not start the mount's sidecar
    sizes = {"memory": "host_memory", "ephemeral-storage": "scratch_disk"}
    limits = machines.limits | {
        key: str(parse_size(size, field)) for key, field in sizes.items() if (size := getattr(settings, field))
    }
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "command": [settings.python or "python3", *WORKER_ARGUMENTS, f"{_ORDER_FOLDER}/order"],
        "env": [{"name": key, **value} for key, value in env.items()],
        "resources": {"limits": limits, "requests": limits | ({"cpu": settings.cpu} if settings.cpu else {})},
        "volumeMounts": [{"name": f"volume-{n}", "mountPath": path} for n, path in enumerate(volumes)],
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    spec = {
        "restartPolicy": "Never",
        "subdomain": name,
        "serviceAccountName": settings.service_account,
        "automountServiceAccountToken": False,  # workload identity does not need it
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _GRACE_S,
        "nodeSelector": machines.selectors,
        "containers": [container],
        "volumes": [{**source, "name": f"volume-{n}"} for n, source in enumerate(volumes.values())],
    }
    return {"metadata": {"labels": _labels(name), "annotations": annotations}, "spec": spec}


def _merged(ours: Any, theirs: Any) -> Any:
    """Objects merge, and null removes a key. In a list, objects of one name merge and others are added."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list) and all(isinstance(each, dict) for each in ours + theirs):
        named = {each["name"]: each for each in ours}
        for index, each in enumerate(theirs):
            key = each.get("name", index)
            named[key] = each if each.keys() & {"value", "valueFrom"} else _merged(named.get(key), each)
        return list(named.values())
    return theirs
