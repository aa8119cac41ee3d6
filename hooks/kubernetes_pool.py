"""An Indexed Job for each stage."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import structs

from tensorferry.errors import RequestError, TensorferryError
from tensorferry.hooks import kubernetes_manifests as manifests
from tensorferry.hooks.accelerators import machines_of
from tensorferry.hooks.kubernetes_api import Cluster
from tensorferry.hooks.kubernetes_status import Object, judge, with_warning, worker_state
from tensorferry.hooks.pool import REMOVED, Blame, Ending, Launch, Pool, Report, on_each
from tensorferry.hooks.pool_settings import PoolSettings
from tensorferry.stages.worker import STAGES

# All that a pool does in its namespace, as (API group, resource): verbs. docker/rbac.yaml grants exactly these.
PERMISSIONS = {
    ("batch", "jobs"): ("create", "get", "list", "patch", "delete"),
    ("", "secrets"): ("create",),
    ("", "services"): ("create",),
    ("", "pods"): ("list",),
    ("", "pods/log"): ("get",),
    ("", "events"): ("list",),
}

_WHOLE = "tensorferry/whole"  # an annotation: the Job's Secret and Service were created too
_LOG_OVERLAP = timedelta(seconds=2)  # a log is asked for by whole seconds, and its two streams are not quite in order
_RENEW_AT = 0.9  # of abandon_after, left before the Job's deadline


@dataclass
class _LogCursor:
    since: dict[str, Any] = field(default_factory=dict)
    seen: Counter[bytes] = field(default_factory=Counter)


class KubernetesPool(Pool):
    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        self._cluster = Cluster(settings)
        self._cursors = defaultdict[str, _LogCursor](_LogCursor)

    def size(self) -> int:
        return machines_of(self.settings).host_count

    def find(self, prefix: str) -> list[str]:
        jobs = self._cluster.call("GET", "jobs", labelSelector=f"{manifests.OWNER_LABEL}={prefix}")
        return [job["metadata"]["name"] for job in jobs["items"]]

    def start(self, name: str, launch: Launch) -> None:
        """The Job comes first, so that whatever is created after it is deleted with it."""
        call = self._cluster.call
        # A conflict means that the answer to an earlier try of the same request was lost.
        job = call("POST", "jobs", manifests.job(name, launch, self.settings), allow=409, fieldValidation="Strict")
        uid = (job or call("GET", f"jobs/{name}"))["metadata"]["uid"]
        if launch.host_count > 1:
            call("POST", "services", manifests.service(name, uid), allow=409)
        call("POST", "secrets", manifests.secret(name, launch, uid), allow=409)
        call("PATCH", f"jobs/{name}", {"metadata": {"annotations": {_WHOLE: "true"}}})

    def poll(self, name: str, host_count: int) -> list[Report]:
        try:
            # Pods first. If a queue takes the job back in between, their ends are then not taken for failures.
            pods = self._cluster.call("GET", "pods", labelSelector=f"{manifests.JOB_LABEL}={name}")["items"]
            job = self._cluster.call("GET", f"jobs/{name}", allow=404)
            if job is None or "deletionTimestamp" in job["metadata"]:
                return [Report(ending=REMOVED)] * host_count
            if _WHOLE not in job["metadata"].get("annotations", {}):
                return [Report(ending=Ending("was only partly created"))] * host_count
            self._renew(job)
        except TensorferryError as error:
            return [Report(unreachable=str(error))] * host_count
        pods.sort(key=lambda pod: ("deletionTimestamp" not in pod["metadata"], pod["metadata"]["creationTimestamp"]))
        newest = {int(pod["metadata"]["annotations"][manifests.INDEX_ANNOTATION]): pod for pod in pods}
        return on_each(host_count, lambda index: self._report(job, newest.get(index), index))

    def remove(self, name: str) -> None:
        self._cluster.call("DELETE", f"jobs/{name}", allow=404, propagationPolicy="Background")

    def check(self) -> str:
        namespace = self._cluster.namespace
        wanted = [(group, resource, verb) for (group, resource), verbs in PERMISSIONS.items() for verb in verbs]
        if denied := [f"{verb} {resource}" for group, resource, verb in wanted if not self._may(group, resource, verb)]:
            raise RequestError(f"In the namespace {namespace}, the connection may not: {', '.join(denied)}.")
        settings = structs.replace(self.settings, image=self.settings.image or "given-by-each-task")
        job = manifests.job("tf-connection-test", Launch(STAGES["save"], self.size(), b"", settings.env), settings)
        self._cluster.call("POST", "jobs", job, dryRun="All", fieldValidation="Strict")
        return f"The namespace {namespace} accepts a Job of {self.size()} pod(s). The image was not tried."

    def close(self) -> None:
        self._cluster.close()

    def _may(self, group: str, resource: str, verb: str) -> bool:
        resource, _, subresource = resource.partition("/")
        asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        review = {"spec": {"resourceAttributes": asked | {"namespace": self._cluster.namespace}}}
        answer = self._cluster.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return answer["status"]["allowed"]

    def _renew(self, job: Object) -> None:
        """Keep the Job's deadline ahead of it. The deadline counts from its start, which a queue can put off."""
        if (started := job["status"].get("startTime")) and not job["spec"].get("suspend"):
            elapsed_s = max((datetime.now(UTC) - datetime.fromisoformat(started)).total_seconds(), 0)
            if job["spec"].get("activeDeadlineSeconds", 0) - elapsed_s < _RENEW_AT * self.settings.abandon_after:
                spec = {"activeDeadlineSeconds": int(elapsed_s) + 1 + self.settings.abandon_after}
                self._cluster.call("PATCH", f"jobs/{job['metadata']['name']}", {"spec": spec})

    def _report(self, job: Object, pod: Object | None, index: int) -> Report:
        report = judge(job, pod, index)
        try:
            if pod and worker_state(pod).keys() & {"running", "terminated"}:
                return replace(report, output=self._new_output(pod, is_last=report.ending is not None))
            if report.waiting and not job["spec"].get("suspend"):
                selector = f"involvedObject.uid={(pod or job)['metadata']['uid']},type=Warning,reason!=FailedScheduling"
                if events := self._cluster.call("GET", "events", fieldSelector=selector)["items"]:
                    return with_warning(report, max(events, key=lambda event: event.get("lastTimestamp") or ""))
        except TensorferryError as error:
            if report.ending and report.ending.blame == Blame.UNKNOWN:  # only the log can tell how it went
                return Report(unreachable=str(error))
            # A job whose log is out of reach for a while is still running, so this does not count against it.
        return report

    def _new_output(self, pod: Object, *, is_last: bool) -> bytes:
        cursor, path = self._cursors[pod["metadata"]["uid"]], f"pods/{pod['metadata']['name']}/log"
        text = self._cluster.send("GET", path, container=manifests.CONTAINER, timestamps="true", **cursor.since) or b""
        *lines, unfinished = text.split(b"\n")
        if is_last and unfinished:
            lines.append(unfinished)
        seen, new = cursor.seen, []
        cursor.seen = Counter(lines)
        for line in lines:
            seen[line] -= 1
            if seen[line] < 0:
                stamp, _, message = line.partition(b" ")
                new.append(message + b"\n")
        if new:
            with suppress(ValueError):  # a kubelet can put a complaint of its own in place of the log
                since = datetime.fromisoformat(stamp.decode()) - _LOG_OVERLAP
                cursor.since = {"sinceTime": since.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
        return b"".join(new)
