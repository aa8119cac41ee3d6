"""What a Job and a pod, as Kubernetes describes them, mean for one host."""

from typing import Any, TypeAlias

from tensorferry.hooks.kubernetes_manifests import CONTAINER
from tensorferry.hooks.pool import ABANDONED, Blame, Ending, Report

Object: TypeAlias = dict[str, Any]

# With these a pod waits for ever, and its Job does not fail.
_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff")
_CANNOT_START = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_NO_SUCH_IMAGE = ("not found", "manifest unknown", "does not exist", "denied", "unauthorized", "forbidden")


def judge(job: Object, pod: Object | None, index: int) -> Report:
    """A report without output. One that is neither `waiting` nor has an `ending` is of a running host."""
    if job["spec"].get("suspend"):
        return Report(waiting="the job is in its queue")
    if pod and (report := _of_pod(pod)):
        return report
    if _condition(job, "Complete"):
        return Report(ending=Ending("finished, but its pod has gone, and its log with it", Blame.MACHINE))
    if failure := _condition(job, "Failed") or _condition(job, "FailureTarget"):
        message = failure.get("message", "")
        if failure.get("reason") == "DeadlineExceeded":
            return Report(ending=ABANDONED)
        if "DisruptionTarget" in message and f"{job['metadata']['name']}-{index}-" in message:
            return Report(ending=Ending(f"was evicted or preempted ({message})", Blame.MACHINE))
        return Report(ending=Ending(f"lost its pod, which was deleted ({message})"))
    return Report(waiting="the job has no pod yet")


def with_warning(report: Report, event: Object) -> Report:
    """Why a pod cannot be created or set up is told only in events."""
    message = event.get("message", "")
    is_refusal = ("forbidden" in message or "is invalid" in message) and "exceeded quota" not in message
    if event.get("reason") == "FailedCreate" and is_refusal:
        return Report(ending=Ending(f"was refused a pod ({message})", Blame.REQUEST))
    return Report(waiting=f"{report.waiting} ({message})")


def worker_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})


def _of_pod(pod: Object) -> Report | None:
    """None if the pod is on its way out for a reason that only its Job knows."""
    status, state = pod["status"], worker_state(pod)
    is_deleted, has_failed = "deletionTimestamp" in pod["metadata"], status.get("phase") == "Failed"
    if (disruption := _condition(pod, "DisruptionTarget")) and (is_deleted or has_failed or "terminated" in state):
        return Report(ending=Ending(f"was evicted or preempted ({_why(disruption)})", Blame.MACHINE))
    if is_deleted:
        return None
    if has_failed and status.get("reason"):
        return Report(ending=Ending(f"was stopped by its node ({_why(status)})", Blame.MACHINE))
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if ending := _start_failure(container, has_failed and "terminated" not in state):
            return Report(ending=ending)
    if ended := state.get("terminated"):
        if ended.get("reason") == "OOMKilled":
            return Report(ending=Ending("ran out of memory (OOMKilled). Raise host_memory", Blame.MACHINE))
        return Report(ending=Ending.of_status(ended["exitCode"]))
    if "running" in state:
        return Report()
    if has_failed:
        return None
    unscheduled = _condition(pod, "PodScheduled", "False")
    return Report(waiting=_why(unscheduled or state.get("waiting") or {"reason": "the pod is starting"}))


def _start_failure(container: Object, failed_before_worker: bool) -> Ending | None:
    state = container["state"].get("waiting") or container["state"].get("terminated") or {}
    reason, image = state.get("reason"), container.get("image")
    if reason in _CANNOT_PULL:
        is_absent = any(words in state.get("message", "").lower() for words in _NO_SUCH_IMAGE)
        return Ending(f"cannot pull the image {image} ({_why(state)})", Blame.REQUEST if is_absent else Blame.MACHINE)
    if reason in (*_CANNOT_START, "StartError", "ContainerCannotRun"):
        return Ending(f"cannot start the image {image} ({_why(state)})", Blame.REQUEST)
    if failed_before_worker and state.get("exitCode"):
        return Ending(f"never started: the container {container['name']} failed ({_why(state)})", Blame.MACHINE)
    return None


def _condition(item: Object, kind: str, value: str = "True") -> Object | None:
    conditions = item["status"].get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, value)), None)


def _why(state: Object) -> str:
    return ": ".join(state[key].strip() for key in ("reason", "message") if state.get(key))
