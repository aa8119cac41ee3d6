"""Run tasks on a pool without a scheduler."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.processes import is_gone, wait_until, worker_environment


def no_retry(match):
    from airflow.sdk.exceptions import AirflowFailException

    return pytest.raises(AirflowFailException, match=match)


class LocalMachine:
    def connections(self):
        return {}

    def extras(self, hosts):
        return {"python": sys.executable, "processes": hosts, "env": worker_environment()}

    def leftovers(self):
        return []


class Harness:
    """`calls` is the folder in which `stage_functions.gated` leaves a file for each process, and waits for `go`."""

    def __init__(self, kind, servers, folder, monkeypatch, log):
        self.kind, self.servers, self.folder, self.log, self._patch = kind, servers, folder, log, monkeypatch
        self.calls, self.out = folder / "calls", folder / "out"
        self.calls.mkdir()
        self._operators, self._threads = [], ThreadPoolExecutor()
        for name, connection in servers.connections().items():
            self.define(name, connection)
        self.connect()

    def define(self, name, connection):
        self._patch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(connection))

    def connect(self, size=1, env=None, **extras):
        extra = self.servers.extras(size) | extras
        extra["env"] = extra.get("env", {}) | {"JAX_NUM_CPU_DEVICES": "2"} | (env or {})
        self.define("pool", {"conn_type": "accelerator_pool", "extra": extra})

    def test_connection(self):
        from tensorferry.hooks import AcceleratorPoolHook

        return AcceleratorPoolHook("pool").test_connection()

    def save(self, function, arguments=None, **options):
        from tensorferry.operators import SaveCheckpointOperator

        function = function if ":" in function else f"tests.stage_functions:{function}"
        options = {"task_id": "Save_it.now", "destination": self.out, "accelerator_conn_id": "pool"} | options
        return SaveCheckpointOperator(function=function, arguments=arguments, **options)

    def convert(self, source, destination, **options):
        from tensorferry.operators import ConvertCheckpointOperator

        options = {"task_id": "convert", "accelerator_conn_id": "pool"} | options
        return ConvertCheckpointOperator(source=source, destination=destination, **options)

    def gated(self, **options):
        return self.save("gated", {"folder": str(self.calls)}, **options)

    def context(self, try_number=1, max_tries=1):
        instance = {"dag_id": "d", "task_id": "Save_it.now", "run_id": "manual__2030-01-01T00:00:00+00:00"}
        return {"ti": SimpleNamespace(**instance, map_index=-1, try_number=try_number, max_tries=max_tries)}

    def run(self, operator, **instance):
        return self.start(operator, **instance).result(timeout=180)

    def start(self, operator, **instance):
        self._operators.append(operator)
        return self._threads.submit(operator.execute, self.context(**instance))

    def defer(self, operator=None, **instance):
        """Start a job that nothing watches, and return its trigger."""
        from airflow.sdk.exceptions import TaskDeferred

        with pytest.raises(TaskDeferred) as deferred:
            (operator or self.gated(deferrable=True)).execute(self.context(**instance))
        return deferred.value.trigger

    def pids(self, count=0):
        """Of the processes that have called `gated`, by host. It waits until there are `count`."""
        wait_until(lambda: len(list(self.calls.glob("*.*"))) >= count, explain=lambda: "\n".join(self.log))
        return [int(path.suffix[1:]) for path in sorted(self.calls.glob("*.*"))]

    def release(self):
        (self.calls / "go").touch()

    def wait_for_log(self, text):
        wait_until(lambda: any(text in line for line in self.log), explain=lambda: "\n".join(self.log))

    def preempt(self, index, pid):
        if self.kind == "kubernetes":
            pods = sorted(pod["metadata"]["name"] for pod in self.servers.items("pods"))
            self.servers.evict(pods[index])
        elif self.kind == "ssh":
            psutil.Process(pid).parent().kill()  # nothing is left to record how it ended
        else:
            psutil.Process(pid).send_signal(signal.SIGTERM)

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.servers.leftovers(), timeout_s=60, explain=self.servers.leftovers)
        wait_until(lambda: all(map(is_gone, self.pids())), timeout_s=60)

    def close(self):
        for operator in self._operators:
            operator.on_kill()
        self._threads.shutdown()
        try:
            self.assert_nothing_is_left()
        finally:
            self.release()
