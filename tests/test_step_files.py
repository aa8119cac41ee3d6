"""A step's JSON items and assets travel with its tensors."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import tensorferry
from tensorferry import CorruptCheckpointError, RequestError
from tensorferry.stages import carrying
from tests.support import read_config, read_orbax

STATS = "assets/robot/norm_stats.json"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def run(tmp_path):
    arrays = {name: ocp.args.StandardSave({"w": np.ones(2), "a/b": np.ones(1)}) for name in ("params", "train_state")}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(7, args=ocp.args.Composite(config=ocp.args.JsonSave({"lr": 0.1}), **arrays))
    put(tmp_path / "run/7", {STATS: "[1]"})
    return tmp_path / "run"


def test_they_arrive_and_are_checked(tmp_path, run):
    out = tmp_path / "out"
    assert tensorferry.inspect(run)["beside"] == ["assets", "config", "train_state"]
    assert tensorferry.convert(run, out, dtype="bf16")["left_out"] == ["the step's train_state"]
    assert tensorferry.inspect(out)["files"] == [STATS, "config/metadata"]
    assert (out / STATS).read_text() == "[1]" and json.loads((out / "config/metadata").read_text()) == {"lr": 0.1}
    assert read_orbax(out).keys() == {"w", "a/b"} == ocp.v1.load(out).keys()
    assert tensorferry.convert(run, out, dtype="bf16")["skipped"]
    put(run / "7", {STATS: "[2]"})
    assert not tensorferry.convert(run, out, dtype="bf16", overwrite=True)["skipped"]
    assert (out / STATS).read_text() == "[2]"
    put(out, {STATS: "[3]"})
    with pytest.raises(CorruptCheckpointError, match="norm_stats"):
        tensorferry.verify(out)


def test_they_follow_a_model_and_never_displace_its_files(tmp_path, llama):
    tensorferry.convert(llama, tmp_path / "a", to="maxtext")
    clashing = {"config.json": "{}", "base/x": "x", "d": "d"}
    put(tmp_path / "a/0", {STATS: "[1]", **clashing})
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="tunix")
    item = tmp_path / "b/0/model_params"
    assert (item / STATS).read_text() == "[1]" and json.loads((item / "step_files/config.json").read_text()) == {}
    assert (item / "step_files/base/x").exists() and tensorferry.verify(tmp_path / "b")["ok"]
    assert "the step's assets" in tensorferry.convert(tmp_path / "b", tmp_path / "c", to="huggingface")["left_out"]
    assert not (tmp_path / "c/assets").exists() and read_config(tmp_path / "c") == read_config(llama)


def test_a_folder_that_is_no_step_gives_only_what_releases_have(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "home/params", {"w": np.ones(2), "x/text": "a"})
    put(tmp_path / "home", {STATS: "[1]", "tokenizer.model": "t", "keys/private": "secret"})
    assert tensorferry.convert(tmp_path / "home", tmp_path / "out")["left_out"] == ["the step's keys"]
    assert sorted(tensorferry.inspect(tmp_path / "out")["files"]) == [STATS, "tokenizer.model"]
    assert tensorferry.load(tmp_path / "out")["x/text"] == "a"


def test_what_does_not_fit_in_memory_is_reported(tmp_path, run, monkeypatch):
    monkeypatch.setattr(carrying, "room_for_side_files", lambda _: 5)
    result = tensorferry.convert(run, tmp_path / "out")
    assert "the step's config" in result["left_out"] and "more --memory" in result["notes"][0]
    assert tensorferry.inspect(tmp_path / "out")["files"] == [STATS]


def test_several_items_and_no_obvious_one(tmp_path, run):
    (run / "7/params").rename(run / "7/actor")
    for read in (tensorferry.load, tensorferry.verify, lambda path: tensorferry.convert(path, tmp_path / "out")):
        with pytest.raises(RequestError, match=r"'actor', 'train_state'.*--item"):
            read(run)
    assert tensorferry.verify(run, item="actor")["item"] == "actor"


def test_a_link_out_of_the_step_is_not_followed(tmp_path, run):
    put(tmp_path, {"private": "secret"})
    (run / "7/assets/link").symlink_to(tmp_path / "private")
    assert "the step's assets" in tensorferry.convert(run, tmp_path / "out")["left_out"]
    assert not (tmp_path / "out/assets").exists()


def test_the_hub_cache_as_a_source_and_as_a_base(tmp_path, run, llama):
    model = tmp_path / "models--org--name"
    put(model, {"blobs/1": "[4]", "refs/main": "abc"})
    snapshot = shutil.copytree(run / "7", model / "snapshots/abc")
    (snapshot / "assets/link").symlink_to("../../../blobs/1")
    shutil.copy(llama / "config.json", snapshot)
    tensorferry.convert(model, tmp_path / "out")
    assert (tmp_path / "out/assets/link").read_text() == "[4]"
    tensorferry.convert(llama, tmp_path / "hf", to="huggingface", base=model)
    assert read_config(tmp_path / "hf") == read_config(llama)
