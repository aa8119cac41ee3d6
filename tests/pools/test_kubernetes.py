"""Manifests as a real API server accepts them, queues, failures that only Kubernetes has, and GKE's tokens."""

import pytest

import tensorferry
from tensorferry import StageError
from tests.pools.cluster import NAMESPACE
from tests.pools.google import CLUSTER
from tests.pools.harness import no_retry
from tests.processes import is_gone, wait_until

pytestmark = pytest.mark.parametrize("pool", ["kubernetes"], indirect=True)

TPU = {"accelerator": "v6e", "topology": "4x4", "processes": None}


@pytest.fixture
def cluster(pool):
    return pool.servers


@pytest.fixture
def admitted(pool, cluster, monkeypatch):
    """The Job that an operator makes, as the API server stored it."""
    monkeypatch.setattr(cluster.node, "is_full", True)

    def admit(operator):
        name = pool.defer(operator).job
        job = cluster.call("GET", f"jobs/{name}")
        cluster.call("DELETE", f"jobs/{name}", propagationPolicy="Background")
        return job, job["spec"]["template"]["spec"], job["spec"]["template"]["spec"]["containers"][0]

    return admit


def test_a_tpu_slice_becomes_selectors_limits_and_hosts(pool, admitted):
    pool.connect(**TPU, cpu=2, host_memory="2 GiB", queue="research")
    job, pod, container = admitted(pool.gated(deferrable=True, image="mine", cpu=0.5, scratch_disk="10GB"))
    assert (job["spec"]["completionMode"], job["spec"]["completions"], job["spec"]["parallelism"]) == ("Indexed", 4, 4)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research" and job["spec"]["suspend"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": "4x4",
    }
    limits = {"google.com/tpu": "4", "memory": "2147483648", "ephemeral-storage": "10G"}
    assert container["resources"] == {"limits": limits, "requests": limits | {"cpu": "500m"}}
    assert (container["image"], pod["serviceAccountName"]) == ("mine", "tensorferry-worker")


def test_a_conversion_asks_for_no_accelerator(pool, admitted):
    for accelerator in (TPU, {"accelerator": "nvidia-l4"}):
        pool.connect(**accelerator)
        job, pod, container = admitted(pool.convert("a", "b", workers=3, deferrable=True))
        assert (job["spec"]["completions"], pod.get("nodeSelector"), container["resources"]) == (3, None, {})


def test_volumes_and_a_pod_template(pool, admitted):
    bucket = {"csi": {"driver": "gcsfuse.csi.storage.gke.io", "volumeAttributes": {"bucketName": "b"}}}
    worker = {"name": "worker", "env": [{"name": "LEVEL", "value": "2"}], "resources": {"limits": {"cpu": "3"}}}
    spec = {"containers": [worker], "nodeSelector": {"spot": "true"}, "tolerations": [{"operator": "Exists"}]}
    template = {"metadata": {"labels": {"team": "a"}}, "spec": spec}
    volumes = {"/data/": bucket}
    pool.connect(
        env={"LEVEL": "1"}, accelerator="nvidia-l4", accelerators_per_host=8, volumes=volumes, pod_template=template
    )
    job, pod, container = admitted(pool.gated(deferrable=True))
    metadata = job["spec"]["template"]["metadata"]
    assert (metadata["labels"]["team"], metadata["annotations"]["gke-gcsfuse/volumes"]) == ("a", "true")
    assert pod["nodeSelector"] == {"cloud.google.com/gke-accelerator": "nvidia-l4", "spot": "true"}
    assert pod["tolerations"] == spec["tolerations"] and len(pod["containers"]) == 1
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "cpu": "3"}
    assert [each for each in container["env"] if each["name"] == "LEVEL"] == worker["env"]
    name = next(each["name"] for each in container["volumeMounts"] if each["mountPath"] == "/data")
    assert bucket | {"name": name} in pod["volumes"]


def test_waiting_for_a_queue_or_a_node_is_no_failure_and_nor_is_being_queued_again(pool, cluster, monkeypatch):
    """Kueue admits and preempts a Job by setting `suspend`, as this does."""
    pool.connect(queue="research", unreachable_after=0.1)
    monkeypatch.setattr(cluster.node, "is_full", True)
    task = pool.start(pool.gated())
    pool.wait_for_log("Waiting: the job is in its queue")
    job = f"jobs/{cluster.items('jobs')[0]['metadata']['name']}"
    cluster.call("PATCH", job, {"spec": {"suspend": False}})
    pool.wait_for_log("Insufficient google.com/tpu")
    cluster.node.is_full = False
    first = pool.pids(1)[0]
    cluster.call("PATCH", job, {"spec": {"suspend": True}})
    wait_until(lambda: is_gone(first))
    cluster.call("PATCH", job, {"spec": {"suspend": False}})
    wait_until(lambda: len(pool.pids()) == 2 or task.done())
    pool.release()
    assert tensorferry.load(task.result(60)["uri"]) == {"opened": True}


def test_what_keeps_a_pod_from_starting_is_named_and_not_retried(pool):
    with no_retry("cannot pull the image typo:1 .*ErrImagePull"):
        pool.run(pool.gated(image="typo:1"))
    pool.connect(service_account="nobody")
    with no_retry("refused a pod.*nobody"):
        pool.run(pool.gated())
    pool.connect(pod_template={"spec": {"nodeSelecter": {"a": "b"}}})
    with no_retry("unknown field.*nodeSelecter"):
        pool.run(pool.gated())
    works, message = pool.test_connection()
    assert not works and "nodeSelecter" in message


def test_running_out_of_memory_is_named(pool):
    with pytest.raises(StageError, match=r"ran out of memory \(OOMKilled\)"):
        pool.run(pool.save("hog", host_memory="500MB"))


def test_an_eviction_is_named_even_when_the_pod_has_gone(pool, cluster):
    from tensorferry.hooks import AcceleratorPoolHook

    name = pool.defer().job
    pool.preempt(0, pool.pids(1)[0])
    wait_until(lambda: not cluster.items("pods"))
    hook = AcceleratorPoolHook("pool")
    with pytest.raises(StageError, match="evicted or preempted"):
        hook.wait(hook.job(name, 1))


def test_a_job_that_someone_deletes_fails_the_try(pool, cluster):
    task = pool.start(pool.gated())
    pool.pids(1)
    cluster.call("DELETE", f"jobs/{cluster.items('jobs')[0]['metadata']['name']}", propagationPolicy="Background")
    with pytest.raises(StageError, match="removed from outside"):
        task.result(60)


def test_the_result_waits_for_a_log_that_is_out_of_reach(pool, cluster, monkeypatch):
    monkeypatch.setattr(cluster.node, "serves_logs", False)
    task = pool.start(pool.save("describe"))
    pool.wait_for_log("No contact")
    cluster.node.serves_logs = True
    assert task.result(60)["uri"] == str(pool.out)


def test_the_role_grants_what_a_pool_needs_and_no_more(pool, cluster):
    from tensorferry.hooks.kubernetes_pool import PERMISSIONS

    rules = cluster.call("GET", f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}/roles")["items"][0]["rules"]
    granted = {(*rule["apiGroups"], resource): tuple(rule["verbs"]) for rule in rules for resource in rule["resources"]}
    assert granted == PERMISSIONS
    pool.connect(namespace="default")
    works, message = pool.test_connection()
    assert not works and "may not: create jobs" in message
    with no_retry("403.*forbidden"):
        pool.run(pool.gated())


def test_a_gke_cluster_is_found_by_name_and_an_expired_token_is_renewed(pool, cluster, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER", cluster.google.url)
    gke = {"kubernetes_conn_id": "", "gcp_conn_id": "test_gke", "namespace": NAMESPACE, **CLUSTER}
    pool.connect(**gke)
    task = pool.start(pool.gated())
    pool.wait_for_log("at the gate")
    cluster.google.expire_tokens()
    pool.release()
    assert task.result(60)["uri"] == str(pool.out)
    assert not any("No contact" in line or "ya29" in line for line in pool.log)

    pool.connect(**gke | {"gke_cluster": "typo"})
    with no_retry("Cannot look up the GKE cluster .*typo: 404"):
        pool.run(pool.gated())
