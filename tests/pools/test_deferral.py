"""Deferring, clearing, marking and timing out, on a running Airflow. The pools go through each step side by side."""

import json
import os
import signal
import sqlite3
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

import tensorferry
from tests.pools.cluster import NAMESPACE
from tests.pools.google import CLUSTER
from tests.processes import is_gone, wait_until
from tests.running_airflow import Run, RunningAirflow

DAGS = """
from datetime import timedelta

from airflow.sdk import DAG

from tensorferry.operators import SaveCheckpointOperator

for name, options in {
    "deferred": {"deferrable": True, "retries": 1, "retry_delay": timedelta(0)},
    "timed": {"deferrable": True, "execution_timeout": timedelta(seconds=15)},
}.items():
    with DAG(name, params={"pool": "", "folder": ""}):
        SaveCheckpointOperator(
            task_id="save",
            function="tests.stage_functions:wait_with_secrets",
            arguments={"folder": "{{ params.folder }}"},
            destination="{{ params.folder }}/out",
            accelerator_conn_id="{{ params.pool }}",
            gcp_conn_id="storage",
            **options,
        )
"""


@dataclass
class Task:
    pool: str
    run: Run
    folder: Path

    def pids(self, count=0):
        """Oldest first."""
        wait_until(lambda: len(list(self.folder.glob("0.*"))) >= count, explain=self.run.log)
        return [int(path.suffix[1:]) for path in sorted(self.folder.glob("0.*"), key=os.path.getmtime)]

    def wait_until_watched(self, times=1):
        """Whatever begins to follow a job relays its output from the start."""
        wait_until(lambda: self.run.log().count("at the gate") >= times, explain=self.run.log)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, local_servers, ssh_servers, kubernetes_servers):
    (dags := tmp_path_factory.mktemp("dags")).joinpath("dags.py").write_text(DAGS)
    env = {"CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER": kubernetes_servers.google.url}
    with RunningAirflow(tmp_path_factory.mktemp("running"), dags, env) as airflow:
        airflow.connect("storage", "google_cloud_platform", {"keyfile_dict": {"private_key": "sesame-key"}})
        gke = {"kubernetes_conn_id": None, "gcp_conn_id": "test_gke", "namespace": NAMESPACE, **CLUSTER}
        for name, servers in {"local": local_servers, "ssh": ssh_servers, "kubernetes": kubernetes_servers}.items():
            for conn_id, connection in servers.connections().items():
                airflow.connect(conn_id, **connection)
            extras = servers.extras(1) | (gke if name == "kubernetes" else {}) | {"poll_interval": 1}
            extras["env"] = extras.get("env", {}) | {"PASSPHRASE": "sesame-word"}
            airflow.connect(name, "accelerator_pool", extras)
        yield airflow


@pytest.fixture
def start(airflow, tmp_path, ssh_servers, kubernetes_servers):
    def start(dag_id, *pools):
        for pool in pools:
            (folder := tmp_path / f"{dag_id}-{pool}").mkdir()
            tasks.append(Task(pool, airflow.trigger(dag_id, {"pool": pool, "folder": str(folder)}), folder))
        return tasks[-len(pools) :]

    tasks = []
    yield start
    try:
        wait_until(lambda: all(is_gone(pid) for task in tasks for pid in task.pids()), timeout_s=60)
        wait_until(lambda: not ssh_servers.leftovers() + kubernetes_servers.leftovers(), timeout_s=60)
    finally:
        for task in tasks:
            (task.folder / "go").touch()


def test_a_clear_replaces_the_job_and_a_restarted_triggerer_finds_it(airflow, start, kubernetes_servers):
    *remote, local = tasks = start("deferred", "ssh", "kubernetes", "local")
    for task in tasks:
        task.wait_until_watched()
        task.run.wait_for("save", "running" if task is local else "deferred")
    for task in tasks:
        task.run.clear("save")
    for task in tasks:
        first, _ = task.pids(2)
        wait_until(lambda: is_gone(first))  # noqa: B023
        task.wait_until_watched(2)

    airflow.restart("triggerer")
    for task in remote:
        task.wait_until_watched(3)
    kubernetes_servers.google.expire_tokens()
    with sqlite3.connect(airflow.home / "airflow.db") as database:
        assert database.execute("SELECT count(*) FROM trigger").fetchone() == (2,)
    for task in tasks:
        (task.folder / "go").touch()
    for task in tasks:
        task.run.wait_for("save", "success", try_number=2)
        result = task.run.xcom("save")
        assert tensorferry.load(result["uri"])["opened"] and len(task.pids()) == 2
        assert task.run.task("save")["try_number"] == 2
        assert "sesame" not in json.dumps([result, task.run.task("save"), task.run.log()])


def test_a_failure_while_deferred_is_retried_and_marking_the_task_removes_its_job(start):
    tasks = start("deferred", "ssh", "kubernetes")
    for task in tasks:
        task.wait_until_watched()
        psutil.Process(task.pids()[0]).send_signal(signal.SIGTERM)
    for task in tasks:
        task.wait_until_watched(2)
        assert "as when a machine is preempted" in task.run.log() and task.run.task("save")["try_number"] == 2
        task.run.mark("save", "failed")


def test_a_timeout_removes_the_job(start):
    for task in start("timed", "ssh", "kubernetes", "local"):
        task.run.wait_for("save", "failed")
        assert ("AirflowTaskTimeout" if task.pool == "local" else "TaskDeferralTimeout") in task.run.log()


def test_the_form_has_its_fields_and_its_test_button_works(airflow, ssh_servers):
    hooks = airflow.api("GET", "/ui/connections/hook_meta")
    fields = next(hook for hook in hooks if hook["connection_type"] == "accelerator_pool")["extra_fields"]
    assert set(fields["kind"]["schema"]["enum"]) >= {"local", "ssh", "kubernetes"}
    assert fields["hosts"]["schema"]["title"] == "SSH: hosts"

    def press(**extras):
        form = dict.fromkeys(("host", "login", "password", "port", "schema"))
        form |= {"connection_id": "new", "conn_type": "accelerator_pool"}
        return airflow.api("POST", "connections/test", form | {"extra": json.dumps(dict.fromkeys(fields) | extras)})

    assert press(**ssh_servers.extras(2))["status"] is True
    assert press(kind="kubernetes", kubernetes_conn_id="test_kubernetes")["status"] is True
    assert press(python="/no/python") == {
        "status": False,
        "message": "Cannot start the pool's Python, /no/python: No such file or directory.",
    }
