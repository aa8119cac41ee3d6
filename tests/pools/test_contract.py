"""What every pool does, against real processes, real SSH servers and a real Kubernetes control plane."""

import asyncio
import hashlib
import json
import os
import pickle
import signal
import subprocess
import threading
import venv

import numpy as np
import psutil
import pytest

import tensorferry
from tensorferry import StageError
from tests.pools.harness import no_retry
from tests.processes import is_gone, wait_until
from tests.support import ROOT, assert_same_tensors, flip_byte, python_command, read_orbax, read_safetensors

pytest_plugins = ["tests.gcs.fixtures"]

remote = pytest.mark.parametrize("pool", ["ssh", "kubernetes"], indirect=True)

AWKWARD = "a b'c\"d $HOME $(id) `id` %s \\ ;|&*? é"


def crash_while_watching(pool):
    """Run a task in a process of its own, and kill that outright once the stage is under way."""
    code = """
        import pickle, sys
        from tensorferry.operators import SaveCheckpointOperator
        options, context = pickle.loads(bytes.fromhex(sys.argv[1]))
        SaveCheckpointOperator(**options).execute(context)
    """
    names = ("task_id", "function", "arguments", "destination", "accelerator_conn_id")
    task = pickle.dumps(({name: getattr(pool.gated(), name) for name in names}, pool.context()))
    with subprocess.Popen(python_command(code, task.hex()), cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            return pool.pids(1)[0]
        finally:
            process.kill()


def test_awkward_text_arrives_unchanged_and_output_reaches_the_log(pool):
    text = f"{AWKWARD}\n{{ }}"
    operator = pool.save("describe", {"text": text}, destination=pool.out / AWKWARD, step=3, env={"FLAVOUR": text})
    assert pool.run(operator)["uri"] == str(pool.out / AWKWARD / "3/default")
    tree = tensorferry.load(pool.out / AWKWARD)
    assert (tree["text"], tree["flavour"]) == (text, text)
    printed = {"from Python", '{"result": "from C, not an event"}', "bad bytes \ufffd", "Progress: 100% of 8 B"}
    assert printed <= set(pool.log)


def test_each_line_is_relayed_once_and_in_order(pool):
    pool.run(pool.save("chatter", {"lines": 200, "pause_s": 0.015}))
    lines = [line for line in pool.log if line.startswith(("line", "again", "no newline"))]
    assert lines == [*(line for number in range(200) for line in (f"line {number}", "again")), "no newline"]


def test_a_save_on_two_hosts(pool):
    pool.connect(2)
    tree = read_orbax(pool.run(pool.save("sharded"))["uri"])
    np.testing.assert_array_equal(tree["weights"], np.arange(24).reshape(8, 3))
    assert (tree["total"], tree["hosts"]) == (276, 2)


def test_a_conversion_on_two_hosts_equals_that_on_one(pool, llama):
    pool.connect(2)
    tensorferry.convert(llama, pool.folder / "one", to="maxtext")
    result = pool.run(pool.convert(llama, pool.out, to="maxtext", workers="2"))
    assert_same_tensors(read_orbax(result["uri"]), read_orbax(pool.folder / "one/0/items"))
    assert any(line.startswith("[host 1] Progress") for line in pool.log)


def test_a_conversion_takes_one_host_and_damage_is_not_retried(pool):
    pool.connect(2)
    tensorferry.save(source := pool.folder / "source", {"w": np.ones(4, "float32")})
    pool.run(pool.convert(source, pool.out, dtype="bf16"))
    assert read_safetensors(pool.out)["w"].dtype == "bfloat16" and not any("[host" in line for line in pool.log)
    flip_byte(next(source.glob("*.safetensors")), -1)
    with no_retry("'w'"):
        pool.run(pool.convert(source, pool.folder / "second"))


def test_when_one_host_fails_all_stop_and_its_error_is_the_tasks(pool):
    pool.connect(2)
    task = pool.start(pool.save("gated", {"folder": str(pool.calls), "failing_host": 1}))
    pool.pids(2)
    pool.release()
    with pytest.raises(StageError, match="Host 1 of 2: ZeroDivisionError: the loss diverged"):
        task.result(60)
    assert any(line.startswith("[host 1]") and "stage_functions.py" in line for line in pool.log)


def test_a_preemption_stops_all_hosts_and_the_retry_succeeds(pool):
    pool.connect(2)
    task = pool.start(pool.gated())
    pool.preempt(1, pool.pids(2)[1])
    with pytest.raises(StageError, match=r"Host 1 of 2 .*preempted"):
        task.result(60)
    pool.assert_nothing_is_left()
    pool.release()
    assert tensorferry.load(pool.run(pool.gated(), try_number=2)["uri"]) == {"opened": True}


def test_a_retry_after_airflow_crashed_never_runs_beside_the_first_try(pool):
    first = crash_while_watching(pool)
    if pool.kind == "local":
        wait_until(lambda: is_gone(first))
    task = pool.start(pool.gated(), try_number=2)
    pool.wait_for_log("at the gate")
    pool.release()
    assert not task.result(60)["skipped"]
    assert len(pool.pids()) == (2 if pool.kind == "local" else 1)


@remote
def test_a_job_that_ended_unwatched_gives_its_result_or_is_replaced(pool):
    pool.defer()
    os.kill(first := pool.pids(1)[0], signal.SIGKILL)
    wait_until(lambda: is_gone(first) and pool.servers.has_settled())
    pool.defer(try_number=2)
    pids = pool.pids(2)
    pool.release()
    wait_until(lambda: all(map(is_gone, pids)))
    assert not pool.run(pool.gated(), try_number=3)["skipped"] and pool.pids() == pids


@remote
def test_a_cleared_task_replaces_its_job_and_the_old_trigger_spares_the_new_one(pool):
    old = pool.defer()
    first = pool.pids(1)[0]
    task = pool.start(pool.gated(), try_number=2, max_tries=2)
    pool.pids(2)
    wait_until(lambda: is_gone(first))
    asyncio.run(old.on_kill())
    pool.release()
    assert task.result(60)["tensors"] == 1


@remote
def test_the_event_of_another_trys_trigger_is_not_taken_for_this_trys(pool):
    from airflow.sdk.exceptions import TaskDeferred

    with pytest.raises(TaskDeferred) as first:
        pool.gated(deferrable=True).execute(pool.context())
    with pytest.raises(TaskDeferred) as again:
        stale = {"job": "tf-earlier", "result": {"uri": "stale"}}
        pool.gated().execute_complete(pool.context(), stale, **first.value.kwargs)
    assert again.value.trigger.serialize() == first.value.trigger.serialize()
    pool.release()

    async def fire():
        return [event.payload async for event in again.value.trigger.run()]

    assert pool.gated().execute_complete(pool.context(), *asyncio.run(fire()), **again.value.kwargs)["uri"] == str(
        pool.out
    )


@remote
def test_a_job_lasts_while_it_is_watched_and_no_longer(pool):
    pool.connect(abandon_after=3)
    pool.run(pool.save("chatter", {"lines": 5, "pause_s": 1}, destination=pool.folder / "watched"))
    pool.defer()
    pid = pool.pids(1)[0]
    wait_until(lambda: is_gone(pid))
    pool.release()
    pool.run(pool.gated(), try_number=2)
    assert len(pool.pids()) == 2


def test_killing_the_task_removes_the_job(pool):
    task = pool.start(operator := pool.gated())
    pool.wait_for_log("at the gate")
    assert pool.servers.leftovers() or pool.kind == "local"
    operator.on_kill()
    with pytest.raises(StageError, match="was stopped"):
        task.result(60)
    pool.assert_nothing_is_left()


def test_a_timeout_on_the_worker_removes_the_job(pool):
    from airflow.sdk.exceptions import AirflowTaskTimeout
    from airflow.sdk.execution_time.timeout import timeout

    threading.Thread(target=lambda: (pool.pids(1), os.kill(os.getpid(), signal.SIGALRM))).start()
    with pytest.raises(AirflowTaskTimeout), timeout(180):
        pool.gated().execute(pool.context())
    pool.assert_nothing_is_left()


def test_a_killed_process_is_named(pool):
    with pytest.raises(StageError, match=r"SIGKILL.*out of memory"):
        pool.run(pool.save("die"))


def test_a_missing_package_or_another_version_is_named_and_not_retried(pool):
    with no_retry("A package is missing.*a_package_that_is_not_installed"):
        pool.run(pool.save("needs_a_package"))

    venv.create(pool.folder / "bare env")
    pool.connect(python=str(pool.folder / "bare env/bin/python"), env={"PYTHONPATH": ""})
    with no_retry("No module named 'tensorferry'"):
        pool.run(pool.save("describe"))

    pool.connect(python="/no/python")
    with no_retry("/no/python"):
        pool.run(pool.save("describe"))

    (pool.folder / "sitecustomize.py").write_text("import tensorferry; tensorferry.__version__ = '0.0.1'")
    pool.connect(env={"PYTHONPATH": f"{pool.folder}:{ROOT}"})
    with no_retry(f"The pool has Tensorferry 0.0.1, and Airflow has {tensorferry.__version__}"):
        pool.run(pool.save("describe"))
    if pool.kind != "kubernetes":
        works, message = pool.test_connection()
        assert not works and "Tensorferry 0.0.1" in message


def test_the_connection_test_passes(pool):
    pool.connect(2)
    works, message = pool.test_connection()
    assert works, message


def test_the_function_may_lie_beside_the_dag_or_in_a_shipped_folder(pool):
    from airflow.sdk import DAG

    where = "def where():\n    return {'file': __file__, 'scale': SCALE}\n"
    files = {
        "dags/beside/__init__.py": "",
        "dags/beside/model.py": f"from beside.sizes import SCALE\n{where}",
        "dags/beside/sizes.py": "from constants import SCALE",
        "dags/constants.py": "import json; SCALE = json.loads('2')",
        "dags/json.py": "raise ImportError('what is installed comes first')",
        "src/trainer.py": f"from helper import SCALE\n{where}",
        "src/helper.py": "SCALE = 3",
    }
    for name, text in files.items():
        (pool.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (pool.folder / name).write_text(text)
    (dag := DAG("d")).fileloc = str(pool.folder / "dags/pipeline.py")

    beside = tensorferry.load(pool.run(pool.save("beside.model:where", dag=dag, step=1))["uri"])
    assert beside["scale"] == 2 and beside["file"].startswith(str(pool.folder)) == (pool.kind == "local")
    shipped = tensorferry.load(pool.run(pool.save("trainer:where", dag=dag, task_id="b", code="../src", step=2))["uri"])
    assert shipped["scale"] == 3 and not os.path.exists(shipped["file"])


def test_secrets_reach_the_stage_and_show_nowhere(pool):
    key = {"type": "service_account", "private_key": "sesame-key"}
    pool.define("google", {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": key}})
    pool.connect(env={"PASSPHRASE": "sesame-word"})
    options = {"gcp_conn_id": "google", "impersonation_chain": "reader@example.com"}
    task = pool.start(pool.save("wait_with_secrets", {"folder": str(pool.calls)}, **options))
    process = psutil.Process(pool.pids(1)[0])
    visible = [process.cmdline(), process.parent().cmdline()]
    if pool.kind == "kubernetes":
        visible += [pool.servers.items(kind) for kind in ("jobs", "pods", "events")]
    if pool.kind == "ssh":
        visible += [path.read_bytes() for job in pool.servers.jobs() for path in job.iterdir()]
    pool.release()
    result = task.result(60)
    visible += [result, pool.log, [path.read_bytes() for path in pool.out.rglob("*") if path.is_file()]]
    assert "sesame" not in repr(visible)
    expected = repr([json.dumps(key), "reader@example.com", "sesame-word"])
    assert tensorferry.load(result["uri"])["digest"] == hashlib.sha256(expected.encode()).hexdigest()


def test_a_stage_reaches_a_bucket_as_the_tasks_connection(pool, gcs, accounts):
    names = ("STORAGE_EMULATOR_HOST", "REQUESTS_CA_BUNDLE")
    pool.connect(env={name: os.environ[name] for name in names})
    pool.define("google", {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": accounts.key("task@test")}})
    tensorferry.save(source := pool.folder / "source", {"w": np.arange(4, dtype="float32")})
    pool.run(pool.convert(source, gcs / "out", gcp_conn_id="google"))
    assert set(accounts.issued.values()) == {"task@test"}
    assert read_safetensors(gcs.download("out", pool.out))["w"].tolist() == [0, 1, 2, 3]


def test_pathways_has_one_controller_and_no_jax_distributed(pool):
    """Pathways itself cannot run here, so a module stands for its client."""
    (pool.folder / "pathwaysutils.py").write_text(
        "import jax, os\n"
        "def initialize():\n"
        "    jax.config.update('jax_platforms', 'cpu')\n"
        "    os.environ['FLAVOUR'] = f'initialised, distributed: {jax.distributed.is_initialized()}'\n"
    )
    pool.connect(2, env={"JAX_PLATFORMS": "proxy"})
    result = pool.run(pool.save("describe", code=pool.folder / "pathwaysutils.py"))
    assert tensorferry.load(result["uri"])["flavour"] == "initialised, distributed: False"
    assert pool.log.count("from Python") == 1
