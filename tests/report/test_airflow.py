"""From the trigger form to the report, on a running Airflow with a real login."""

import json
import os
import random
import shutil

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import tensorferry
from tests.pools.sshd import SSHHosts
from tests.processes import wait_until
from tests.report.reading import Report
from tests.running_airflow import Run, RunningAirflow
from tests.support import ROOT, read_safetensors, run_python, write_safetensors

AD_HOC, PASSWORD = "tensorferry_convert", "a password"
USERS = {"admin": "admin", AD_HOC: "viewer", "others": "viewer"}
DAGS = """
from airflow.sdk import DAG

from tensorferry.operators import *

with DAG("others", params={"folder": ""}):
    ConvertCheckpointOperator.partial(task_id="convert", accelerator_conn_id="ssh", deferrable=True).expand_kwargs(
        [{"source": "{{ params.folder }}/" + name, "destination": "{{ params.folder }}/out/" + name} for name in "ab"]
    )
    VerifyCheckpointOperator(
        task_id="fail",
        source="{{ params.folder }}/a",
        check="tests.report.failing:tell_the_token",
        accelerator_conn_id="local",
    )
    VerifyCheckpointOperator(task_id="gate", source="{{ params.folder }}/nan")
    sensor = CheckpointSensor(task_id="wait", source="{{ params.folder }}/run", mode="reschedule")
    sensor >> PruneCheckpointsOperator(task_id="prune", root="{{ params.folder }}/run", keep_last=1)
"""


class WithLogin(RunningAirflow):
    def token(self, username="admin"):
        login = {"username": username, "password": PASSWORD}
        return httpx.post(f"{self.url}/auth/token", json=login, trust_env=False, timeout=60).json()["access_token"]

    def get(self, link, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.get(self.url + link, headers=headers, trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    dags, home = tmp_path_factory.mktemp("dags"), tmp_path_factory.mktemp("airflow")
    shutil.copy(ROOT / "dags/ad_hoc.py", dags)
    (dags / "others.py").write_text(DAGS)
    (home / "passwords.json").write_text(json.dumps(dict.fromkeys(USERS, PASSWORD)))
    env = {
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.report.auth.OneDagEach",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, USERS.items())),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
    }
    with WithLogin(home, dags, env) as airflow:
        yield airflow


@pytest.fixture(scope="module")
def others(airflow, tmp_path_factory):
    """A finished run whose checkpoints, and whose pool, are gone. One report takes several values of the store."""
    folder, chance = tmp_path_factory.mktemp("others"), random.Random(0)
    write_safetensors(folder / "a", {"only": np.ones(1)})
    write_safetensors(folder / "b", {chance.randbytes(16).hex(): np.ones(1) for _ in range(8000)})
    write_safetensors(folder / "nan", {f"t{number}": np.full(2, np.nan) for number in range(30)})
    for step in (1, 2):
        tensorferry.save(folder / "run", {"w": np.ones(1)}, step=step)
    hosts = SSHHosts(tmp_path_factory.mktemp("sshd"))
    try:
        for conn_id, connection in hosts.connections().items():
            airflow.connect(conn_id, **connection)
        airflow.connect("ssh", "accelerator_pool", hosts.extras(1))
        airflow.connect("local", "accelerator_pool", {"env": {"HF_TOKEN": "sesame-word"}})
        body = {"logical_date": None, "dag_run_id": "a+b:c", "conf": {"folder": str(folder)}}
        run = Run(airflow, "others", airflow.api("POST", "dags/others/dagRuns", body)["dag_run_id"])
        assert run.wait() == "failed"
    finally:
        hosts.close()
    shutil.rmtree(folder)
    return run


@pytest.fixture
def admin(airflow, tab):
    tab.goto(airflow.url)
    tab.locator("input[name=username]").fill("admin")
    tab.locator("input[name=password]").fill(PASSWORD)
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("link", name="Dags").first).to_be_visible()
    return tab


def link_of(run, task_id, map_index=-1):
    """A task gives its link just after it ends."""
    path = f"{run.path}/taskInstances/{task_id}/links"
    return wait_until(lambda: run.airflow.api("GET", path, map_index=map_index)["extra_links"]["Report"])


def open_report(tab, run, task_id, map_index=-1):
    link_of(run, task_id, map_index)
    mapped = f"/mapped/{map_index}" * (map_index >= 0)
    tab.goto(f"{run.airflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task_id}{mapped}/details")
    link = tab.get_by_role("link", name="Report", exact=True)
    if link.get_attribute("target") == "_blank":
        with tab.expect_popup() as popup:
            link.click()
        tab = popup.value
    else:
        link.click()
    tab.wait_for_url("**/tensorferry/report/**")
    return Report(tab)


def test_from_the_trigger_form_to_the_report(airflow, admin, llama, tmp_path):
    admin.goto(f"{airflow.url}/dags/{AD_HOC}")
    admin.get_by_role("button", name="Trigger").first.click()
    for name, value in {"source": llama, "destination": tmp_path / "out", "to": "maxtext", "dtype": "bf16"}.items():
        admin.locator(f"#element_{name}").fill(str(value))
    admin.get_by_role("dialog").get_by_role("button", name="Trigger").click()
    [run] = wait_until(lambda: airflow.runs(AD_HOC))
    assert run.wait() == "success", run.log()
    result, tensors = run.xcom("convert"), read_safetensors(tmp_path / "out/0/items")
    assert len(json.dumps(result)) < 1000
    shutil.rmtree(tmp_path / "out")

    report = open_report(admin, run, "convert")
    assert report.text("state") == "done" and report.tiles()["Tensors"] == str(len(tensors))
    assert [row[0] for row in report.rows("dtypes")] == ["bfloat16", "int64"]  # the second is the step
    assert {"Airflow and the pool", "Read and write"} <= {row[0] for row in report.rows("time")}
    assert report.search("q_proj").startswith("1 of ") and report.rows("tensors")[0][0].endswith("query/kernel")
    assert report.tab.evaluate("window.origin") == "null"
    report.tab.screenshot(path=tmp_path / "convert.png", full_page=True)

    report = open_report(admin, run, "verify")
    assert report.tiles()["Verification"] == "Passed" and "every checksum matched" in report.text("verification")
    assert str(llama) in report.text("provenance")


def test_each_of_the_mapped_and_deferred_tasks_has_its_own(admin, others):
    assert "DEFERRED" in others.log("convert")
    assert [open_report(admin, others, "convert", index).tiles()["Tensors"] for index in (0, 1)] == ["1", "8,000"]
    assert "max_value_storage_bytes" not in others.log()


def test_a_failed_task_gives_its_error_without_secrets(admin, others):
    report = open_report(admin, others, "fail")
    assert report.text("state") == "failed" and "<b>***</b> was refused" in report.text("error")
    assert "Run your check" in report.text("time") and "sesame" not in report.tab.content()


def test_a_gate_a_sensor_and_a_prune(airflow, admin, others, tmp_path):
    def report_of(task_id):
        report = Report.at(admin, airflow.url + link_of(others, task_id))
        admin.screenshot(path=tmp_path / f"{task_id}.png")
        return report

    report = report_of("gate")
    assert report.tiles()["Verification"] == "Failed" and "is in 30 tensors" in report.text("verification")
    assert report.rows("verification")[0] == ["t0", "2 NaN, 0 infinite"]
    assert "finished_at" in report_of("wait").text("provenance") and "step 2" in admin.locator("header").inner_text()
    [kept, removed] = report_of("prune").rows("steps")
    assert (kept[0], kept[1][:4], removed) == ("2", "kept", ["1", "removed"])


def test_only_those_who_may_read_the_dag_get_it(airflow, others, tab):
    link = link_of(others, "convert", 0)
    assert tab.goto(airflow.url + link).status == 401
    assert airflow.get(link, "not-a-token").status_code == 403
    assert airflow.get(link, airflow.token("others")).status_code == 200
    outsider = airflow.token(AD_HOC)
    for asked in (link, f"{link}&dag_id={AD_HOC}"):
        assert airflow.get(asked, outsider).status_code == 403
    assert airflow.get(link.replace("/others?", f"/{AD_HOC}?") + "&dag_id=others", outsider).status_code == 404

    absent = airflow.get(link.replace("try_number=1", "try_number=2"), airflow.token())
    assert absent.status_code == 404 and "has no report" in absent.text


def test_loading_the_plugin_loads_neither_the_app_nor_the_engine(tmp_path):
    code = """
        import sys, airflow.sdk.plugins_manager
        before = set(sys.modules)
        import tensorferry.plugin.registration
        print(*set(sys.modules) - before)
    """
    loaded = run_python(code, env=os.environ | {"AIRFLOW_HOME": str(tmp_path)}).split()
    assert set(loaded) - {"tensorferry", "tensorferry.errors", "tensorferry.types"} == {
        "tensorferry.plugin",
        "tensorferry.plugin.registration",
    }
