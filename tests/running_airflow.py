"""A real Airflow on loopback: an API server, a scheduler and a triggerer, driven through the REST API.

    with RunningAirflow(tmp_path / "airflow", dags_folder) as airflow:
        airflow.connect("pool", "accelerator_pool", extra={...})
        run = airflow.trigger("my_dag", {"step": 3})
        run.wait_for("save", "success")
        run.xcom("save"), run.log("save")

It takes about half a minute to start, so share one within a module. The DAG files are parsed once, or by `parse()`.
"""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.processes import Server, free_port, wait_until
from tests.support import ROOT

_FINAL = ("success", "failed", "skipped", "upstream_failed")


class RunningAirflow:
    def __init__(self, home, dags, env=None):
        self.home, self._port = Path(home), free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        settings = {
            "CORE__DAGS_FOLDER": dags,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__KILLED_TASK_CLEANUP_TIME": 5,  # Airflow may wait it out even when the task has exited
            "CORE__PARALLELISM": 4,
            "CORE__TEST_CONNECTION": "Enabled",
            "API__BASE_URL": self.url,
            "API_AUTH__JWT_SECRET": uuid.uuid4().hex * 2,
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.5,
            "SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": 1,
            "SCHEDULER__PARSING_CLEANUP_INTERVAL": 2,  # also how soon an asset becomes active
            "WORKERS__MIN_HEARTBEAT_INTERVAL": 1,  # how soon a running task learns that it was stopped
        }
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        self.env |= {f"AIRFLOW__{name}": str(value) for name, value in settings.items()}
        self.env |= {"AIRFLOW_HOME": str(home), "PYTHONPATH": str(ROOT), **(env or {})}
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.servers = {}

    def __enter__(self):
        self.home.mkdir(parents=True, exist_ok=True)
        self.cli("db", "migrate")
        with ExitStack() as on_failure:
            on_failure.callback(self.__exit__)
            self.start("api-server")
            self.parse()
            self.start("scheduler")
            self.start("triggerer")
            wait_until(self._is_healthy, explain=self._output)
            self._client.headers["Authorization"] = f"Bearer {self.token()}"
            errors = self.api("GET", "importErrors")["import_errors"]
            assert not errors, errors
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.servers)):
            self.stop(name)
        self._client.close()

    def token(self):
        return self._client.get("/auth/token").json()["access_token"]

    def cli(self, *arguments):
        done = subprocess.run(self._command(*arguments), env=self.env, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def parse(self):
        self.cli("dags", "reserialize")

    def start(self, name):
        # The log servers would listen on every interface.
        options = ("--host", "127.0.0.1", "--port", self._port) if name == "api-server" else ("--skip-serve-logs",)
        self.servers[name] = Server(self._command(name, *options), self.home / f"{name}.log", self.env)

    def stop(self, name):
        self.servers.pop(name).stop()

    def restart(self, name):
        """As a deployment does, with time to shut down."""
        self.servers[name].process.terminate()
        self.servers[name].process.wait(60)
        self.start(name)

    def api(self, method, path, body=None, **query):
        """`path` is absolute, or under /api/v2."""
        path = path if path.startswith("/") else f"/api/v2/{path}"
        response = self._client.request(method, path, json=body, params=query)
        assert response.is_success, (method, path, response.status_code, response.text)
        return response.json() if response.content else None

    def connect(self, conn_id, conn_type, extra=None, **fields):
        body = {"connection_id": conn_id, "conn_type": conn_type, "extra": json.dumps(extra or {}), **fields}
        self.api("POST", "connections", body)

    def trigger(self, dag_id, conf=None):
        started = self.api("POST", f"dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf or {}})
        return Run(self, dag_id, started["dag_run_id"])

    def runs(self, dag_id):
        found = self.api("GET", f"dags/{dag_id}/dagRuns", order_by="id")["dag_runs"]
        return [Run(self, dag_id, each["dag_run_id"]) for each in found]

    def _command(self, *arguments):
        return [sys.executable, "-P", "-m", "airflow", *map(str, arguments)]

    def _is_healthy(self):
        assert all(server.process.poll() is None for server in self.servers.values()), self._output()
        with suppress(httpx.TransportError):
            health = self._client.get("/api/v2/monitor/health").json()
            return all(health[name]["status"] == "healthy" for name in ("scheduler", "triggerer"))

    def _output(self):
        return "\n".join(server.output() for server in self.servers.values())


@dataclass
class Run:
    airflow: RunningAirflow
    dag_id: str
    run_id: str

    @property
    def path(self):
        return f"dags/{self.dag_id}/dagRuns/{self.run_id}"

    def state(self):
        return self.airflow.api("GET", self.path)["state"]

    def task(self, task_id):
        return self.airflow.api("GET", f"{self.path}/taskInstances/{task_id}")

    def wait(self):
        """The run's final state."""
        wait_until(lambda: self.state() in _FINAL, timeout_s=600, interval_s=0.5, explain=self.log)
        return self.state()

    def wait_for(self, task_id, state, try_number=1):
        """Fails at once if that try, or a later one, ends in another state."""

        def is_there():
            task = self.task(task_id)
            if task["try_number"] < try_number:
                return False
            assert task["state"] == state or task["state"] not in _FINAL, f"{task['state']}\n{self.log(task_id)}"
            return task["state"] == state

        wait_until(is_there, interval_s=0.3, explain=lambda: f"{self.task(task_id)['state']}\n{self.log(task_id)}")

    def xcom(self, task_id, key="return_value"):
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}"
        return self.airflow.api("GET", path, deserialize=True, stringify=False)["value"]

    def log(self, task_id="*"):
        """The log files of every try, the trigger's included."""
        folder = self.airflow.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.run_id}"
        files = sorted(folder.glob(f"task_id={task_id}/**/*.log"))
        return "".join(file.read_text(errors="replace") for file in files)

    def clear(self, task_id):
        body = {"dry_run": False, "dag_run_id": self.run_id, "task_ids": [task_id], "only_failed": False}
        self.airflow.api("POST", f"dags/{self.dag_id}/clearTaskInstances", body)

    def mark(self, task_id, state):
        self.airflow.api("PATCH", f"{self.path}/taskInstances/{task_id}", {"new_state": state})
