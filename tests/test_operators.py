"""The operators and the local pool, with real worker processes."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import tensorferry
from tensorferry import StageError
from tests.processes import is_gone, wait_until
from tests.support import ROOT, python_command, read_safetensors, run_python


@pytest.fixture
def log(monkeypatch):
    """The lines that the hook sends to the task log."""
    from tensorferry.hooks import AcceleratorPoolHook

    lines = []
    monkeypatch.setattr(
        AcceleratorPoolHook, "log", SimpleNamespace(info=lambda text, *values: lines.append(text % values))
    )
    return lines


@pytest.fixture
def save(operators, tmp_path):
    def build(function, **options):
        options = {"task_id": "save", "destination": tmp_path / "out"} | options
        return operators.SaveCheckpointOperator(function=f"tests.stage_functions:{function}", **options)

    return build


def test_save_runs_in_a_fresh_process_and_relays_its_output(save, tmp_path, log):
    text, destination = "$(id) 'a' \"b\" %s\n;", tmp_path / "a b'; $x"
    operator = save("describe", arguments={"text": text}, destination=destination, step="3", env={"FLAVOUR": "salt"})
    result = operator.execute({})
    assert json.loads(json.dumps(result)).items() >= {"uri": str(destination / "3/default"), "step": 3}.items()
    tree = tensorferry.load(destination)
    assert (tree["text"], tree["flavour"]) == (text, "salt") and tree["pid"] != os.getpid()
    assert {"from Python", '{"result": "from C, not an event"}', "bad bytes \ufffd", "Progress: 100% of 8 B"} <= set(
        log
    )


def test_operators_take_results_and_rendered_templates(operators, tmp_path, llama):
    from airflow.sdk import DAG

    with DAG("d"):
        operator = operators.ConvertCheckpointOperator(
            task_id="convert",
            source={"uri": str(llama), "step": None},
            destination="{{ folder }}/out",
            to="tunix",
            mapping={
                "extends": "llama",
                "rules": [{"huggingface": "lm_head.weight", "name": "head", "axes": "vocab hidden"}],
            },
            step="{{ nothing }}",
            overwrite="{{ False }}",
            dtype="{{ dtype }}",
        )
    operator.render_template_fields({"folder": tmp_path, "nothing": None, "dtype": "bf16"})
    assert read_safetensors(operator.execute({})["uri"])["head/value"].dtype == "bfloat16"


def test_the_functions_own_error_reaches_the_task(save, log):
    with pytest.raises(StageError, match="ZeroDivisionError: the loss diverged"):
        save("fail").execute({})
    assert any("stage_functions.py" in line for line in log)


def test_a_worker_that_is_killed(save):
    with pytest.raises(StageError, match=r"SIGKILL.*out of memory"):
        save("die").execute({})


def test_what_cannot_succeed_is_not_retried_and_a_missing_source_is(operators, save, tmp_path):
    from airflow.sdk.exceptions import AirflowFailException

    with pytest.raises(AirflowFailException, match="Cannot import the function"):
        save("absent").execute({})
    with pytest.raises(AirflowFailException, match="step"):
        save("describe", step="soon").execute({})
    with pytest.raises(tensorferry.SourceNotFoundError):
        operators.ConvertCheckpointOperator(task_id="c", source=tmp_path / "no", destination=tmp_path / "out").execute(
            {}
        )


def test_only_a_retry_of_the_same_task_instance_skips_a_save(save, tmp_path):
    from airflow.sdk.exceptions import AirflowFailException

    def execute(run_id, try_number, max_tries, **options):
        instance = SimpleNamespace(
            dag_id="d", task_id="save", map_index=-1, run_id=run_id, try_number=try_number, max_tries=max_tries
        )
        result = save("count_calls", arguments={"file": str(tmp_path / "calls")}, step=1, **options).execute(
            {"ti": instance}
        )
        return result["skipped"], tensorferry.load(result["uri"])["calls"]

    assert execute("monday", 1, 1) == (False, 1)
    assert execute("monday", 2, 1) == (True, 1)
    with pytest.raises(AirflowFailException, match="already exists"):
        execute("tuesday", 2, 1)
    assert execute("tuesday", 1, 1, overwrite=True) == (False, 2)  # so the refused one never called the function
    assert execute("tuesday", 2, 1, overwrite=True) == (True, 2)
    assert execute("tuesday", 3, 3, overwrite=True) == (False, 3)  # cleared by a person


def test_on_kill_stops_the_worker_and_its_children(save, tmp_path, log):
    operator = save("hang", arguments={"file": str(tmp_path / "pids")})
    killer = threading.Thread(target=lambda: (wait_until(lambda: "hanging" in log), operator.on_kill()))
    killer.start()
    with pytest.raises(StageError, match="was stopped"):
        operator.execute({})
    killer.join()
    wait_until(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_the_worker_dies_with_a_task_that_is_killed_outright(tmp_path):
    code = """
        import sys
        from tensorferry.operators import SaveCheckpointOperator
        options = {"function": "tests.stage_functions:hang", "arguments": {"file": sys.argv[1]}}
        SaveCheckpointOperator(task_id="save", destination=sys.argv[2], **options).execute({})
    """
    with subprocess.Popen(python_command(code, tmp_path / "pids", tmp_path / "out"), cwd=ROOT) as task:
        wait_until((tmp_path / "pids").exists)
        task.kill()
    wait_until(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_a_child_that_the_function_leaves_neither_blocks_nor_survives(save):
    child = tensorferry.load(save("leave_a_child").execute({})["uri"])["child"]
    wait_until(lambda: is_gone(child))


def test_connections(operators, save, monkeypatch):
    from airflow.sdk.exceptions import AirflowFailException

    def connect(name, **connection):
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(connection))

    connect(
        "pool",
        conn_type="accelerator_pool",
        extra={"python": sys.executable, "env": {"FLAVOUR": "lime", "PYTHONPATH": str(ROOT)}},
    )
    assert tensorferry.load(save("describe", accelerator_conn_id="pool").execute({})["uri"])["flavour"] == "lime"
    for name, connection, message in (
        ("a", {"conn_type": "accelerator_pool", "extra": {"kind": "slurm"}}, "invalid extras.*'slurm'"),
        ("b", {"conn_type": "accelerator_pool", "extra": {"python": "/no/python"}}, "Cannot start"),
        ("c", {"conn_type": "http"}, "must have the type accelerator_pool"),
    ):
        connect(name, **connection)
        with pytest.raises(AirflowFailException, match=message):
            save("describe", accelerator_conn_id=name).execute({})


def test_the_hub_token_comes_from_a_connection_and_stays_out_of_the_log(operators, tmp_path, monkeypatch, log):
    from http.server import BaseHTTPRequestHandler, HTTPServer

    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AIRFLOW_CONN_HUB", json.dumps({"conn_type": "generic", "password": "hf_sesame"}))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "cache"}
        operator = operators.ConvertCheckpointOperator(
            task_id="c", source="hf://org/private@v2", destination=tmp_path / "out", huggingface_conn_id="hub", env=env
        )
        with pytest.raises(tensorferry.SourceNotFoundError, match="may not read it") as raised:
            operator.execute({})
        server.shutdown()
    assert ("/api/models/org/private/revision/v2", "Bearer hf_sesame") in [
        (path.partition("?")[0], token) for path, token in seen
    ]
    assert "sesame" not in f"{log} {raised.value}"


def test_the_provider_registers_and_its_imports_are_light():
    code = """
        import sys
        import tensorferry.operators, tensorferry.hooks
        assert not {"jax", "tensorstore", "tensorflow", "ml_dtypes"} & set(sys.modules)
        from airflow.providers_manager import ProvidersManager
        manager = ProvidersManager()
        print(manager.providers["tensorferry"].version, manager.hooks["accelerator_pool"].hook_class_name)
    """
    assert run_python(code).split()[-2:] == [tensorferry.__version__, "tensorferry.hooks.AcceleratorPoolHook"]
