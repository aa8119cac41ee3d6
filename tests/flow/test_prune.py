"""Pruning, and above all what it never removes."""

import json
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry
from tensorferry import DestinationError, SourceNotFoundError
from tensorferry.stages import delete, pointer, prune
from tensorferry.stages.requests import PointerRequest, PruneRequest
from tensorferry.storage import lock
from tensorferry.storage.paths import destination_path
from tests.flow.conftest import data_file, entries, save_steps, unfinish
from tests.support import restore_with_orbax


def run(root, keep_last=1, **options):
    return prune.run(PruneRequest(root=str(root), keep_last=keep_last, **options))


def point(root, step, **options):
    return pointer.run(PointerRequest(source=f"{root}/{step}", destination=str(root), **options))


def test_the_operator_keeps_the_last_and_every_kth_and_a_dry_run_changes_nothing(operators, store):
    save_steps(store / "run", 1, 2, 10, 11, 100, 101, 102)
    before, options = store.names(), {"root": store / "run/", "keep_last": "2", "keep_every": "10"}
    planned = operators.PruneCheckpointsOperator(task_id="p", dry_run="True", **options).execute({})
    assert store.names() == before
    done = operators.PruneCheckpointsOperator(task_id="p", **options).execute({})
    assert planned["removed"] == done["removed"] == [1, 2, 11]
    assert done["kept"] == {"10": "keep_every", "100": "keep_every", "101": "keep_last", "102": "the newest"}
    assert store.names() == [name for name in before if name.split("/")[1] in done["kept"]]


@settings(max_examples=15)
@given(st.sets(st.integers(0, 30), min_size=1, max_size=7), st.integers(0, 4), st.none() | st.integers(1, 6), st.data())
def test_the_rule(tmp_path_factory, steps, keep_last, keep_every, data):
    root, named = tmp_path_factory.mktemp("run"), data.draw(st.sampled_from(sorted(steps)))
    save_steps(root, *steps)
    point(root, named)
    run(root, keep_last, keep_every=keep_every)
    wanted = {named, *sorted(steps)[-max(keep_last, 1) :], *(s for s in steps if keep_every and s % keep_every == 0)}
    assert {path.name for path in root.iterdir()} == {"latest.json", *map(str, wanted)}


def test_unfinished_and_damaged_steps_stay_and_take_no_good_steps_place(store):
    save_steps(store / "run", *range(1, 9))
    for step in (2, 8):
        unfinish(store, f"run/{step}")
    for step in (3, 7):
        store.put(data_file(store, f"run/{step}"), b"short")
    store.put("run/4/more.orbax-checkpoint-tmp/_METADATA", b"{}")
    for name in ("0.orbax-checkpoint-tmp/default/x", "9.orbax-checkpoint-tmp-123/x", "checkpoint_tmp"):
        store.put(f"run/{name}", b"x")
    before = store.names("run")
    result = run(store / "run")
    assert (result["step"], result["removed"]) == (6, [1, 5])
    assert store.names("run") == [name for name in before if not name.startswith(("1/", "5/"))]


def test_what_is_not_a_checkpoint_stays(store):
    save_steps(store / "run", 1, 2, 3, 4, 5, 100)
    save_steps(store / "run/6", 1, 2)  # runs of their own, named by their seeds
    save_steps(store / "run/420", 1)
    for name in ("2/eval.json", "3/samples/0.txt", "4/default/notes.md", "7/photo.jpg", "8", "2025/report.pdf", "log"):
        store.put(f"run/{name}", b"mine")
    for name in ("a", "b"):
        store.put(f"run/9/{name}.safetensors", store.get(data_file(store, "run/1")))
    before = store.names("run")
    result = run(store / "run")
    assert result["removed"] == [1, 5] and "eval.json" in result["kept"]["2"]
    assert store.names("run") == [name for name in before if not name.startswith(("1/", "5/"))]


def test_another_series_stays(store, tmp_path):
    save_steps(tmp_path / "made", 1)
    for name in ("1", "2", "best_1", "best_2"):
        store.upload(tmp_path / "made/1", f"run/{name}")
    run(store / "run")
    assert entries(store, "run") == {"2", "best_1", "best_2"}
    for name in ("a_1", "a_2", "b_1"):
        store.upload(tmp_path / "made/1", f"mixed/{name}")
    with pytest.raises(tensorferry.RequestError, match="several prefixes"):
        run(store / "mixed")
    assert entries(store, "mixed") == {"a_1", "a_2", "b_1"}


def test_links_and_their_targets_stay(tmp_path):
    root = tmp_path / "run"
    save_steps(root, 2, 3, 4, 5)
    save_steps(tmp_path / "archive", 1, 9)
    for step in ("1", "9"):
        (root / step).symlink_to(tmp_path / "archive" / step)
    (root / "best").symlink_to("2/default")
    (tmp_path / "alias").symlink_to(root)
    assert run(tmp_path / "alias")["removed"] == [3, 4]
    assert {path.name for path in root.iterdir()} == {"1", "2", "5", "9", "best"}
    assert tensorferry.verify(root / "1")["ok"]


def test_flaxs_steps_are_files(store):
    from flax import serialization

    for name in ("1", "2", "2.5", "3"):
        store.put(f"run/checkpoint_{name}", serialization.to_bytes({"w": np.ones(3)}))
    store.put("run/checkpoint_1_gda/w/0", b"shard")
    store.put("run/checkpoint_0", b"a note")
    store.put("run/checkpoint_4", store.get("run/checkpoint_3")[:-5])
    run(store / "run")
    assert entries(store, "run") == {f"checkpoint_{name}" for name in ("0", "2.5", "3", "4")}


def test_what_orbax_wrote_is_pruned_and_it_restores_the_rest(store, fixtures, tmp_path):
    store.upload(fixtures / "formats/orbax-0.12.13-manager-8dev/checkpoint", "run")
    assert run(store / "run")["removed"] == [5, 20]
    assert entries(store, "run") == {"100", "200.orbax-checkpoint-tmp", "metadata"}
    assert tensorferry.verify(store / "run")["step"] == 100
    if (store / "run").startswith("/"):
        assert restore_with_orbax(store / "run/100/items")


@pytest.mark.parametrize(
    "name", ["orbax-0.2.6-aggregate", "orbax-0.4.8-ocdbt", "orbax-0.6.4-composite-linen", "flax-0.12.12-to-bytes"]
)
def test_steps_of_early_writers_are_pruned(fixtures, tmp_path, name):
    for step in "12":
        shutil.copytree(fixtures / "formats" / name / "checkpoint", tmp_path / step)
    assert run(tmp_path)["kept"] == {"2": "the newest"} and not (tmp_path / "1").exists()


@pytest.mark.parametrize("to", ["huggingface", "maxtext", "tunix"])
def test_what_a_pipeline_wrote_is_pruned(store, llama, to):
    for step in (1, 2):
        tensorferry.convert(llama, store / f"out/{step}", to=to)
    assert run(store / "out")["kept"] == {"2": "the newest"}
    assert entries(store, "out") == {"2"}


def test_every_pointers_target_stays(store):
    save_steps(store / "run", 1, 2, 3, 4, 5)
    store.put("run/latest.json", b"\xef\xbb\xbf" + json.dumps({"step": 1, "uri": store / "run/2/default"}).encode())
    store.put("served/latest.json", b'{"step": 3}')
    assert run(store / "run", pointer=store / "served")["removed"] == [4]


def test_steps_that_were_never_published_do_not_push_out_those_that_were(store):
    save_steps(root := store / "out", *range(1, 8))
    for step in (1, 2, 3, 7, 7):
        point(root, step)
    assert run(root, keep_last=3)["removed"] == [1, 4]


def test_the_items_of_a_real_manager_go_with_their_step(tmp_path):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], step_prefix="step")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2, 3):
            items = {"state": ocp.args.StandardSave({"w": np.ones(2)}), "config": ocp.args.JsonSave({"a": 1})}
            manager.save(step, args=ocp.args.Composite(**items), metrics={"loss": 1.0})
    assert run(tmp_path)["removed"] == [1, 2]
    assert ocp.CheckpointManager(tmp_path, options=options).all_steps() == [3]


@pytest.mark.parametrize("content", [b"", b'{"ste', b"{}", b'{"step": "x"}', None])
def test_a_pointer_that_cannot_be_read_stops_it(store, content):
    save_steps(store / "run", 1, 2)
    if content is not None:
        store.put("run/latest.json", content)
    with pytest.raises((DestinationError, SourceNotFoundError), match=r"latest\.json"):
        run(store / "run", pointer=store / "run/latest.json")
    assert entries(store, "run") >= {"1", "2"}


def test_a_pointer_that_moves_meanwhile_is_honoured(store, monkeypatch):
    save_steps(root := store / "run", 1, 2, 3)
    point(root, 3)
    doubt = prune._doubt

    def roll_back_first(path):
        if path.name == "1":
            point(root, 1, rollback=True)
        return doubt(path)

    monkeypatch.setattr(prune, "_doubt", roll_back_first)
    assert run(root)["removed"] == [2]
    assert tensorferry.verify(json.loads(store.get("run/latest.json"))["uri"])["step"] == 1


def test_the_pointer_cannot_move_to_a_step_that_is_being_removed(store, monkeypatch):
    save_steps(root := store / "run", 1, 2)
    point(root, 2)
    errors, remove = [], delete.remove

    def roll_back():
        with pytest.raises(SourceNotFoundError) as caught:
            point(root, 1, rollback=True)
        errors.append(caught.value)

    def remove_late(path):
        rival.start()
        rival.join(1)
        remove(path)

    rival = threading.Thread(target=roll_back)
    monkeypatch.setattr(delete, "remove", remove_late)
    assert run(root)["removed"] == [1]
    rival.join()
    assert errors and json.loads(store.get("run/latest.json"))["step"] == 2


def test_a_dead_holders_lock_is_taken_over(gcs, monkeypatch):
    save_steps(gcs / "run", 1, 2)
    abandoned = lock.holding(destination_path(gcs / "run/latest.json"))
    abandoned.__enter__()
    monkeypatch.setattr(lock, "LEASE_S", 0.3)
    assert run(gcs / "run")["removed"] == [1] and entries(gcs, "run") == {"2"}


def test_a_removal_that_was_cut_short_is_finished(tmp_path, monkeypatch):
    save_steps(tmp_path, 1, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shutil, "rmtree", lambda path, ignore_errors=False: ignore_errors or 1 / 0)
        run(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2 and not (tmp_path / "1").exists()
    run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


@pytest.mark.parametrize(
    "options",
    [
        {"root": ""},
        {"root": {"uri": "run"}},
        {"keep_last": -1},
        {"keep_last": "None"},
        {"keep_every": 0},
        {"dry_run": "y"},
    ],
)
def test_a_bad_value_removes_nothing(operators, tmp_path, monkeypatch, options):
    from airflow.sdk.exceptions import AirflowFailException

    monkeypatch.chdir(tmp_path)
    save_steps(tmp_path / "run", 1, 2)
    with pytest.raises(AirflowFailException, match=next(iter(options))):
        operators.PruneCheckpointsOperator(task_id="p", **{"root": "run", "keep_last": 1} | options).execute({})
    assert (tmp_path / "run/1").exists()
