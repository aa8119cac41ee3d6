"""The sensor and the triggers."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest

import tensorferry
from tests.flow.conftest import data_file, save_steps, unfinish


@pytest.fixture
def poke(operators):
    return lambda source, **options: (
        operators.CheckpointSensor(task_id="s", source=source, **options).poke({}).xcom_value
    )


def test_the_sensor_returns_the_newest_finished_step_that_fits(poke, store):
    root = store / "run"
    assert poke(root) is None
    save_steps(root, 1, 2, 3, 4)
    unfinish(store, "run/4")
    store.delete(data_file(store, "run/3"))
    store.put("run/5/log.txt", b"started")
    store.put("run/6.orbax-checkpoint-tmp/default/_METADATA", b"{}")
    assert poke(root).items() >= {"uri": f"{root}/2", "step": 2}.items()
    assert [poke(root, step="1")["step"], poke(root, min_step=2)["step"], poke(f"{root}/2/")["step"]] == [1, 2, 2]
    assert poke({"uri": f"{root}/1/default"}, step="None")["step"] == 1
    assert not any([poke(root, step=4), poke(root, min_step=3), poke(f"{root}/2", step=1), poke(f"{root}/4/default")])
    assert not any(poke(f"{root}/{name}") for name in ("3", "4", "5", "6.orbax-checkpoint-tmp"))


@pytest.mark.parametrize(
    "name", ["safetensors-0.4.5-sharded", "orbax-0.12.13-dtypes", "orbax-0.12.13-v1", "flax-0.12.12-to-bytes"]
)
def test_a_checkpoint_that_is_being_copied_does_not_count_until_it_can_be_read(poke, fixtures, tmp_path, name):
    source, target = fixtures / "formats" / name / "checkpoint", tmp_path / "arriving"
    files = [source] if source.is_file() else sorted(path for path in source.rglob("*") if path.is_file())
    for file in files:
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        for data in (file.read_bytes()[: file.stat().st_size // 2], file.read_bytes()):
            copy.write_bytes(data)
            if poke(target):
                assert tensorferry.diff(target, source)["same"], file
    assert poke(target)["uri"] == str(target)


def test_the_sensor_sees_into_the_hubs_cache(poke, fixtures):
    assert "/snapshots/" in poke(fixtures / "formats/safetensors-0.8.0-hf-cache/checkpoint")["uri"]


def test_the_sensor_sees_what_convert_wrote(poke, store, llama):
    for to in ("huggingface", "maxtext"):
        result = tensorferry.convert(llama, store / to, to=to)
        assert poke(result)["uri"] == result["uri"] and poke(store / to)


def rebuilt(trigger):
    path, fields = trigger.serialize()
    assert path == f"{type(trigger).__module__}.{type(trigger).__name__}"
    return type(trigger)(**json.loads(json.dumps(fields)))


def test_the_sensor_defers_and_looks_as_the_connection(operators, gcs, proxy, accounts, monkeypatch, tmp_path):
    from airflow.sdk.exceptions import AirflowFailException, TaskDeferred

    extra = {"keyfile_dict": json.dumps(accounts.key("key@test"))}
    monkeypatch.setenv("AIRFLOW_CONN_G", json.dumps({"conn_type": "google_cloud_platform", "extra": extra}))
    sensor = operators.CheckpointSensor(task_id="s", source=gcs / "run", gcp_conn_id="g", deferrable=True, timeout=50)
    with pytest.raises(TaskDeferred) as deferred:
        sensor.execute({})
    assert deferred.value.timeout.total_seconds() == 50 and "PRIVATE" not in str(deferred.value.trigger.serialize())
    save_steps(tmp_path / "run", 7)
    gcs.upload(tmp_path / "run", "run")

    def resume():
        async def first():
            return await anext(rebuilt(deferred.value.trigger).run())

        return sensor.execute_complete({}, asyncio.run(first()).payload)

    assert resume()["uri"] == gcs / "run/7"
    assert {each.caller for each in proxy.requests} == {"key@test"}
    proxy.intercept = lambda request: 403
    with pytest.raises(AirflowFailException, match="must have"):
        resume()


@pytest.fixture
def watch(monkeypatch):
    """Starts a trigger afresh, makes each change after one more look, and gives the steps that fired after each."""
    from tensorferry.hooks import NewCheckpointTrigger, new_checkpoint

    state = {}

    def run(root, *changes, **options):
        trigger, pending, fired = rebuilt(NewCheckpointTrigger(root, **options)), list(changes), [[]]
        trigger.asset_state_store = SimpleNamespace(get=state.get, set=state.__setitem__)

        async def between_looks(_):
            if not pending:
                raise EOFError
            pending.pop(0)()
            fired.append([])

        async def collect():
            async for event in trigger.run():
                fired[-1].append(event.payload["step"])

        monkeypatch.setattr(
            new_checkpoint, "asyncio", SimpleNamespace(sleep=between_looks, to_thread=asyncio.to_thread)
        )
        with pytest.raises(EOFError):
            asyncio.run(collect())
        return fired

    return run


def test_each_step_fires_once_when_it_is_finished_and_not_after_a_restart(watch, store):
    root, finished = store / "run", {}

    def start_writing():
        save_steps(root, 3, 4)
        finished.update({name: store.get(f"run/3/{name}") for name in ("_CHECKPOINT_METADATA", "commit_success.txt")})
        unfinish(store, "run/3")

    def finish():
        for name, data in finished.items():
            store.put(f"run/3/{name}", data)

    assert watch(root, lambda: save_steps(root, 1, 2), start_writing, lambda: None) == [[], [1, 2], [4], []]
    save_steps(root, 5, 6)
    assert watch(root, finish) == [[5, 6], [3]]
    assert watch(f"{root}/") == [[]]


@pytest.mark.parametrize(("catchup", "first"), [(False, [3]), (True, [1, 2, 3])])
def test_steps_that_were_there_before(watch, tmp_path, catchup, first):
    save_steps(tmp_path, 1, 2, 3)
    assert watch(tmp_path, catchup=catchup) == [first]
    assert watch(tmp_path, catchup=catchup) == [[]]


def test_a_step_that_is_trained_again_fires_but_a_root_that_comes_back_does_not(watch, tmp_path):
    save_steps(root := tmp_path / "run", 1, 2)
    changes = [lambda: root.rename(tmp_path / "away"), lambda: (tmp_path / "away").rename(root)]
    changes += [lambda: shutil.rmtree(root / "2"), lambda: save_steps(root, 2)]
    assert watch(root, *changes) == [[2], [], [], [], [2]]


def test_the_watcher_outlasts_a_refusal(watch, gcs, proxy):
    save_steps(gcs / "run", 1)
    proxy.intercept = lambda request: 403
    assert watch(gcs / "run", lambda: setattr(proxy, "intercept", lambda request: None)) == [[], [1]]
