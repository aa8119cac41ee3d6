"""The example DAGs on one running Airflow, whose home folder holds what their defaults name."""

import json
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub.constants import HF_HOME

import tensorferry
from tests.flow.conftest import Disk, entries, unfinish
from tests.gcs.accounts import Accounts, loopback_tls
from tests.gcs.fixtures import Folder, new_bucket
from tests.gcs.proxy import Proxy, serving
from tests.processes import wait_until
from tests.running_airflow import RunningAirflow
from tests.support import ROOT, assert_same_tensors, logits, read_safetensors

OTHER_DAGS = """
from airflow.sdk import DAG, Asset, AssetWatcher, task
from airflow.providers.standard.operators.empty import EmptyOperator
from tensorferry.hooks import NewCheckpointTrigger
from tensorferry.operators import PruneCheckpointsOperator

trigger = NewCheckpointTrigger({root!r}, poke_interval=2, gcp_conn_id="google")
with DAG("bucket", schedule=Asset("bucket", watchers=[AssetWatcher(name="w", trigger=trigger)])):
    EmptyOperator(task_id="nothing")

with DAG("mapped", schedule=None):
    @task.save_checkpoint(destination="~/mapped", step="{{{{ ti.map_index }}}}")
    def make(value, run_id=None):
        return {{"value": value, "run": run_id}}

    prune = PruneCheckpointsOperator.partial(task_id="prune", keep_last=1, dry_run=True).expand(root=["~/mapped"])
    make.expand(value=[5, 6]) >> prune
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory, emulator_url, models):
    folder = tmp_path_factory.mktemp("world")
    home, dags = folder / "tensorferry-demo", shutil.copytree(ROOT / "dags", folder / "dags")
    shutil.copytree(models / "llama3.1/hf", home / "base")
    with ExitStack() as stack:
        proxy, side_door = stack.enter_context(serving(Proxy(emulator_url))), Proxy(emulator_url)
        proxy.accounts = stack.enter_context(serving(Accounts(), loopback_tls(folder / "loopback.pem")))
        side_door.service = proxy.service
        gcs = Folder(new_bucket(stack.enter_context(serving(side_door)).url), "")
        (dags / "bucket.py").write_text(OTHER_DAGS.format(root=gcs / "watched"))
        lineage = {"type": "file", "log_file_path": str(folder / "lineage"), "append": False}
        env = {"HOME": str(folder), "HF_HOME": HF_HOME, "STORAGE_EMULATOR_HOST": proxy.url}
        env |= {"REQUESTS_CA_BUNDLE": str(folder / "loopback.pem"), "JAX_NUM_CPU_DEVICES": "1"}
        env |= {"AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(lineage)}
        extra = {"keyfile_dict": json.dumps(proxy.accounts.key("key@test"))}
        env["AIRFLOW_CONN_GOOGLE"] = json.dumps({"conn_type": "google_cloud_platform", "extra": extra})
        airflow = stack.enter_context(RunningAirflow(folder / "airflow", dags, env))
        step = models / "llama3.1/maxtext-scanned/0"
        yield SimpleNamespace(airflow=airflow, folder=folder, home=home, gcs=gcs, proxy=proxy, step=step)


def pause(airflow, dag_id, is_paused):
    airflow.api("PATCH", f"dags/{dag_id}", {"is_paused": is_paused})


def events(airflow, name):
    def answer():
        with suppress(AssertionError):  # Airflow 3.3 answers 500 while a run that an event made is still queued
            return airflow.api("GET", "assets/events")

    return [each["extra"] for each in wait_until(answer, interval_s=0.5)["asset_events"] if name in each["name"]]


def succeeds(run):
    assert run.wait() == "success", run.log()[-8000:]
    return run


def test_scheduled(world, models):
    airflow, home, gcs = world.airflow, world.home, world.gcs
    shutil.copytree(world.step, home / "checkpoints/50")
    for old in (10, 20, 30):
        tensorferry.convert(home / "base", home / f"nightly/{old}", to="huggingface")
    gcs.upload(world.step, "run/7")
    gcs.upload(world.step, "run/8")
    unfinish(gcs, "run/8")
    for store, step in ((Disk(home), "checkpoints/50"), (gcs, "run/7")):  # `max_age` goes by the files' own times
        store.put(f"{step}/_CHECKPOINT_METADATA", b'{"item_handlers": {"items": ""}}')

    (home / "base").rename(home / "absent")
    pause(airflow, "tensorferry_nightly", False)
    [run] = wait_until(lambda: airflow.runs("tensorferry_nightly"))
    assert run.run_id.startswith("scheduled")
    assert run.wait() == "failed" and run.task("nightly.convert")["state"] == "failed"
    assert not (home / "nightly/latest.json").exists()
    (home / "checkpoints/50").rename(home / "checkpoints/60")  # the trainer goes on, and deletes its old step
    (home / "absent").rename(home / "base")
    airflow.api("POST", "dags/tensorferry_nightly/clearTaskInstances", {"dry_run": False, "dag_run_id": run.run_id})
    succeeds(run)

    latest = json.loads((home / "nightly/latest.json").read_text())
    assert (latest["step"], latest["uri"]) == (50, str(home / "nightly/50"))
    assert entries(Disk(home), "nightly") == {"20", "30", "50", "latest.json"} and not Disk(home).names("aside")
    assert {array.dtype.name for array in read_safetensors(latest["uri"]).values()} == {"bfloat16"}
    expected = logits(models / "llama3.1/hf")
    np.testing.assert_allclose(logits(latest["uri"]), expected, atol=0.2 * expected.std())
    assert run.xcom("nightly.verify")["check"]["relative_error"] < 0.02
    assert [(each["step"], each["uri"]) for each in events(airflow, "nightly_model")] == [(50, latest["uri"])]

    conf = {"run": gcs / "run", "destination": gcs / "out", "copy_to": gcs / "aside", "gcp_conn_id": "google"}
    succeeds(airflow.trigger("tensorferry_nightly", conf | {"check": None}))
    assert json.loads(gcs.get("out/latest.json"))["uri"] == gcs / "out/7" and not gcs.names("aside")
    assert_same_tensors(read_safetensors(gcs.download("out/7", world.folder / "7")), read_safetensors(latest["uri"]))
    before = gcs.generations()
    again = succeeds(airflow.trigger("tensorferry_nightly", conf))
    assert again.task("nightly.convert")["state"] == "skipped" and gcs.generations() == before
    assert {each.caller for each in world.proxy.requests} == {"key@test"}


def test_event_driven(world):
    airflow, disk, gcs, dag_id = world.airflow, Disk(world.home), world.gcs, "tensorferry_each_step"
    shutil.rmtree(disk / "checkpoints", ignore_errors=True)
    for store, root in ((disk, "checkpoints"), (gcs, "watched")):
        store.put(f"{root}/900/_CHECKPOINT_METADATA", b'{"commit_timestamp_nsecs": null}')
        store.upload(world.step / "items", f"{root}/900/items")
        store.upload(world.step, f"{root}/100")
    pause(airflow, dag_id, False)
    airflow.parse()

    def fired():
        return [[each["payload"]["step"] for each in events(airflow, name)] for name in ("training_run", "bucket")]

    wait_until(lambda: fired() == [[100], [100]], interval_s=0.5, explain=lambda: f"{fired()} {airflow._output()}")
    succeeds(wait_until(lambda: airflow.runs(dag_id))[0])
    airflow.restart("triggerer")
    disk.upload(world.step, "checkpoints/200")
    gcs.upload(world.step, "watched/200")
    wait_until(lambda: all(200 in steps for steps in fired()), interval_s=0.5, explain=fired)
    succeeds(wait_until(lambda: airflow.runs(dag_id)[1:])[0])
    assert fired() == [[100, 200], [100, 200]] and len(airflow.runs(dag_id)) == len(airflow.runs("bucket")) == 2
    assert entries(disk, "each-step") == {"100", "200", "latest.json"}
    assert json.loads(disk.get("each-step/latest.json"))["step"] == 200


def test_ad_hoc(world, models, hub_model, tmp_path):
    airflow, qwen = world.airflow, models / "qwen3"

    def trigger(name, **conf):
        return airflow.trigger("tensorferry_convert", {"destination": str(tmp_path / name), **conf})

    with pytest.raises(AssertionError, match="param step"):
        trigger("bad", source="x", step=-1)
    misspelt, bad = trigger("bad", source="x", dtpye="bf16"), trigger("bad", source="x", dtype="int8")
    lora = {"lora": str(qwen / "tunix-lora"), "lora_alpha": 8}
    merged = trigger("{{ merged }}", source=str(qwen / "hf"), to="HF", **lora)
    imported = trigger("imported", source=f"hf://{hub_model}", to="maxtext")

    assert (misspelt.wait(), bad.wait()) == ("failed", "failed") and not (tmp_path / "bad").exists()
    assert "Unknown parameters: dtpye" in misspelt.log() and "must be a floating type" in bad.log()
    succeeds(merged)
    direct = tensorferry.convert(qwen / "hf", tmp_path / "direct", to="huggingface", **lora)
    assert_same_tensors(read_safetensors(tmp_path / "{{ merged }}"), read_safetensors(direct["uri"]))
    assert not np.allclose(logits(direct["uri"]), logits(qwen / "hf"), atol=1e-3)
    assert succeeds(imported).xcom("verify").items() >= {"ok": True, "uri": str(tmp_path / "imported/0/items")}.items()
    shutil.rmtree(tmp_path / "imported")


def test_reuse(world):
    from linear_demo import fit, predict

    run, output = succeeds(world.airflow.trigger("tensorferry_reuse", {"step": 3})), world.home / "reuse"
    casts = {str(output / name) for name in ("bfloat16", "float16")}
    assert run.xcom("summarise").keys() == casts and 0 < max(run.xcom("summarise").values()) < 0.01
    assert {each["uri"] for each in events(world.airflow, "float16")} == casts
    assert run.xcom("wait")["uri"] == str(output / "run/3") and list(Path(world.airflow.home).rglob("*.trigger.*.log"))
    latest, x = json.loads((output / "released/latest.json").read_text()), np.eye(3, dtype=np.float32)
    assert latest["export"] == str(output / "exported/3")
    np.testing.assert_allclose(tensorferry.load_exported(latest["export"])(x), predict(fit(3), x), rtol=1e-5)

    sent = [json.loads(path.read_text()) for path in world.folder.glob("lineage*")]
    done = [each for each in sent if (each["eventType"], each["job"]["name"]) == ("COMPLETE", "tensorferry_reuse.cast")]
    assert {dataset["name"] for each in done for dataset in each["outputs"]} == casts
    assert {dataset["name"] for each in done for dataset in each["inputs"]} == {str(output / "run/3/default")}


def test_the_decorator_and_a_dry_run_can_be_mapped(world):
    run = succeeds(world.airflow.trigger("mapped"))
    for step, value in enumerate((5, 6)):
        assert tensorferry.load(world.folder / "mapped", step=step) == {"value": value, "run": run.run_id}
    assert "Would remove 1" in run.log("prune")
