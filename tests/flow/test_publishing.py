"""Pinning, the gate, the pointer, and what the operators tell Airflow about them."""

import json
import time
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pytest

import tensorferry
from tensorferry import DestinationError, RequestError, SourceNotFoundError
from tensorferry.errors import StaleCheckpointError
from tensorferry.stages import copy, pin, pointer, unpin
from tensorferry.stages.requests import PinRequest, PointerRequest, UnpinRequest
from tests.flow.conftest import data_file, save_steps, unfinish
from tests.support import flip_byte, logits, read_config, read_safetensors


@pytest.fixture
def fails():
    from airflow.sdk.exceptions import AirflowFailException

    return lambda message: pytest.raises(AirflowFailException, match=message)


def point(root, step, **options):
    return pointer.run(PointerRequest(source=f"{root}/{step}", destination=root, **options))


def test_a_published_step_skips_unless_it_is_another_or_has_gone(operators, store):
    from airflow.sdk.exceptions import AirflowSkipException

    run, out = store / "run", store / "out"
    save_steps(run, 1, 2, 3)
    unfinish(store, "run/3")
    task = operators.PinCheckpointOperator(task_id="pin", source=run, destination=out, max_age=timedelta(hours=1))
    pinned = task.execute({})
    assert (pinned["uri"], pinned["step"]) == (f"{run}/2", 2)
    converted = tensorferry.convert(pinned["uri"], f"{out}/2")
    operators.PublishCheckpointOperator(task_id="p", source=converted, destination=out, origin=pinned).execute({})
    assert json.loads(store.get("out/latest.json")).items() >= {"step": 2, "uri": f"{out}/2"}.items()
    with pytest.raises(AirflowSkipException, match="already published"):
        task.execute({})

    save_steps(store / "other", 2)
    assert not pin.run(PinRequest(source=store / "other", destination=out))["published"]
    assert not pin.run(PinRequest(source=f"{run}/1/default", destination=out))["published"]
    store.put("gone/latest.json", store.get("out/latest.json"))
    assert not pin.run(PinRequest(source=run, destination=store / "gone"))["published"]


@pytest.mark.parametrize(("max_age", "is_stale"), [("2 Days", False), ("47h", True), (3600.0, True), ("1w", False)])
def test_an_old_step_fails_even_if_it_is_published(tmp_path, max_age, is_stale):
    save_steps(tmp_path / "run", 1)
    save_steps(tmp_path / "out", 1)
    point(str(tmp_path / "out"), 1)
    path = tmp_path / "run/1/_CHECKPOINT_METADATA"
    finished = {"commit_timestamp_nsecs": int((time.time() - 47.5 * 3600) * 1e9)}
    path.write_text(json.dumps(json.loads(path.read_text()) | finished))
    request = PinRequest(source=str(tmp_path / "run"), destination=str(tmp_path / "out"), max_age=max_age)
    if is_stale:
        with pytest.raises(StaleCheckpointError, match="1 day, 23:30"):
            pin.run(request)
    else:
        assert pin.run(request)["published"]


def test_what_cannot_be_pinned(tmp_path, llama):
    run, out = str(tmp_path / "run"), str(tmp_path / "out")
    save_steps(run, 1)
    save_steps(out, 50)
    point(out, 50)
    for error, message, fields in [
        (DestinationError, "already at step 50", {"source": run, "destination": out}),
        (DestinationError, "overlaps", {"source": run, "destination": run}),
        (RequestError, "no step number", {"source": str(llama)}),
        (RequestError, "max_age must be", {"source": run, "max_age": "2 months"}),
        (SourceNotFoundError, "does not exist", {"source": f"{run}x"}),
    ]:
        with pytest.raises(error, match=message):
            pin.run(PinRequest(**fields))


def test_the_pointer_moves_forward_and_only_to_a_whole_step_of_its_root(store):
    save_steps(root := store / "out", 1, 2, 3)
    save_steps(store / "elsewhere", 4)
    assert point(root, 2)["moved"]
    written = store.get("out/latest.json")
    assert not point(root, 2)["moved"]
    assert point(root, 1).items() >= {"moved": False, "step": 2}.items()
    store.delete(data_file(store, "out/3"))
    for step in (3, 5):
        with pytest.raises(SourceNotFoundError):
            point(root, step)
    with pytest.raises(RequestError, match="not in a step of"):
        point(root, "../elsewhere/4")
    assert store.get("out/latest.json") == written
    assert point(root, 1, rollback=True)["step"] == json.loads(store.get("out/latest.json"))["step"] == 1
    assert not [name for name in store.names("out") if name.startswith(".")]


@pytest.mark.parametrize("name", ["flax-0.7.0-training-checkpoints", "orbax-0.5.10-manager-prefix"])
def test_a_step_that_was_put_aside_converts_and_is_deleted(store, fixtures, name):
    run = store.upload(fixtures / "formats" / name / "checkpoint", "run")
    pinned = pin.run(PinRequest(source=run))
    aside = copy.copy(pinned["uri"], store / f"aside/pinned-0123456789ab/{pinned['step']}")["uri"]
    assert tensorferry.diff(tensorferry.convert(aside, store / "out")["uri"], pinned["uri"])["same"]
    with pytest.raises(RequestError, match="not a copy"):
        unpin.run(UnpinRequest(source=pinned["uri"]))
    assert [unpin.run(UnpinRequest(source=aside))["deleted"] for _ in range(2)] == [True, False]
    assert not store.names("aside")


def test_the_gate_refuses_damage_and_values_that_are_not_finite(operators, tmp_path, fails):
    def verify(**options):
        return operators.VerifyCheckpointOperator(task_id="v", source={"uri": path, "step": 9}, **options).execute({})

    tensorferry.save(path := tmp_path / "c", {f"w{i:02}": np.array([np.nan, 1], np.float32) for i in range(50)})
    with fails("NaN or infinity in 'w00'.* 42 more"):
        verify()
    result = verify(allow_non_finite="True")
    assert (result["uri"], result["step"], len(result["non_finite"])) == (str(path), 9, 20)
    flip_byte(next(path.glob("*.safetensors")), -1)
    with fails("checksum"):
        verify(allow_non_finite=True)


def test_the_gate_compares_with_a_reference(operators, tmp_path, fails):
    def verify(**options):
        return operators.VerifyCheckpointOperator(task_id="v", source=tmp_path / "a", **options).execute({})

    for name, tree in {"a": {"w": np.ones(3)}, "b": {"w": np.ones(3) + 0.25}, "c": {"v": np.ones(3)}}.items():
        tensorferry.save(tmp_path / name, tree)
    assert verify(reference={"uri": str(tmp_path / "b")}, atol="0.5")["reference"]["max_difference"] == 0.25
    with fails("differs from .*/b in 'w'.*0.25"):
        verify(reference=tmp_path / "b")
    with fails("has no 'w'.*has no 'v'"):
        verify(reference=tmp_path / "c", atol=1)


def below(uri, limit, how):
    is_below = np.asarray(tensorferry.load(uri)["w"]).max() < limit
    assert is_below or how != "assert", "too large"
    return {"ok": is_below} if how == "dict" else is_below


@pytest.mark.parametrize("how", ["assert", "return", "dict"])
def test_the_users_check_decides(tmp_path, how):
    from tensorferry.stages import check
    from tensorferry.stages.requests import CheckRequest

    save_steps(tmp_path, 5)
    for limit in (5, 6):
        arguments = {"limit": limit, "how": how}
        result = check.run(CheckRequest(source=str(tmp_path), function=f"{__name__}:below", arguments=arguments))
        assert json.loads(json.dumps(result))["ok"] == (limit == 6) == (not result["failures"])


def test_only_the_logits_check_catches_a_wrong_rope_order(operators, models, tmp_path, fails):
    from llama_demo.logits_check import TOKENS, huggingface_logits

    base, check = models / "llama3.1/hf", "llama_demo.logits_check:same_logits"
    weights = {name: array.astype(np.float32) for name, array in read_safetensors(base).items()}
    np.testing.assert_allclose(huggingface_logits(weights, TOKENS, read_config(base)), logits(base)[0], atol=1e-4)

    def verify(rope_order, **options):
        run, out = models / "llama3.1/maxtext-scanned", tmp_path / rope_order
        result = tensorferry.convert(run, out, to="huggingface", base=base, dtype="bf16", rope_order=rope_order)
        return operators.VerifyCheckpointOperator(task_id="v", source=result, **options).execute({})

    assert verify("interleaved", check=check)["check"]["relative_error"] < 0.02
    assert verify("split")["ok"]
    with fails("Is rope_order right"):
        verify("split", check=check)


@pytest.mark.parametrize(
    "bad",
    [{"to": "onnx"}, {"dtype": "int8"}, {"memory": "1"}, {"lora_alpha": 2}, {"base": "hf://"}, {"source": "s3://b/c"}],
)
def test_a_bad_value_fails_before_a_pool_is_asked(operators, fails, monkeypatch, bad):
    monkeypatch.delattr("tensorferry.hooks.local_pool.LocalPool.start")
    with fails(r"must be|without lora|not of the form|not a local path"):
        operators.ConvertCheckpointOperator(task_id="c", **{"source": "a", "destination": "b"} | bad).execute({})


def test_openlineage_gets_the_step_that_was_read(operators, gcs, tmp_path):
    from airflow.providers.openlineage.extractors.base import DefaultExtractor

    def datasets(found):
        return [[(each.namespace, each.name) for each in side] for side in (found.inputs, found.outputs)]

    save_steps(gcs / "run", 3)
    bucket, out = f"gs://{gcs.bucket.name}", [("file", str(tmp_path / "out"))]
    task = operators.ConvertCheckpointOperator(task_id="c", source=gcs / "run/", destination=tmp_path / "out")
    assert datasets(DefaultExtractor(task).extract()) == [[(bucket, f"{gcs.prefix}run")], out]
    task.execute({})
    assert datasets(DefaultExtractor(task).extract_on_complete(None)) == [[(bucket, f"{gcs.prefix}run/3/default")], out]


def test_the_pipeline_orders_its_tasks_and_shares_its_options(operators):
    from airflow.sdk import DAG

    export = {"destination": "served/", "format": "SavedModel", "accelerator_conn_id": "gpu"}
    options = {"copy_to": "c", "export": export, "keep_last": 1, "dtype": "bf16", "trigger_rule": "all_done"}
    dag = DAG("d")
    group = operators.checkpoint_pipeline(
        source="a", destination="b", group_id="g", accelerator_conn_id="cpu", retries=4, dag=dag, **options
    )
    tasks = {name.removeprefix("g."): task for name, task in dag.task_dict.items()}
    for earlier, later in pairwise(["pin", "copy", "convert", "verify", "export", "publish"]):
        assert f"g.{earlier}" in tasks[later].upstream_task_ids
    assert (
        tasks["publish"].downstream_task_ids == {"g.prune", "g.remove_copy"}
        and group.output.operator.task_id == "g.publish"
    )
    assert [name for name, task in tasks.items() if task.accelerator_conn_id != "cpu"] == ["export"]
    assert [name for name, task in tasks.items() if task.trigger_rule != "all_success"] == ["pin"]
    assert {task.retries for task in tasks.values()} == {4} and tasks["convert"].dtype == "bf16"
    tasks["export"].pinned = {"step": 7}
    assert tasks["export"]._fields({}).items() >= {"destination": "served/", "version": 7}.items()
