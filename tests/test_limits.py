"""Inputs over a limit, names that lead outside, and JSON as editors save it. tests/campaigns/ has the fuzzing."""

import json
import os
import shutil
import struct

import numpy as np
import orbax.checkpoint as ocp
import pytest

import tensorferry
from tensorferry import CorruptCheckpointError, MappingError, RequestError, checkpoint, limits
from tests.campaigns.mutations import reseal
from tests.support import ROOT, assert_same_tensors, logits, read_safetensors, write_safetensors


def edit(path, change):
    change(document := json.loads(path.read_bytes()))
    path.write_text(json.dumps(document))
    if path.name == "tensorferry.json":
        reseal(path.parent)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/version-2", tmp_path / "c")


@pytest.fixture
def zarr(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "orbax", {"w": np.ones(2)})
    return tmp_path / "orbax"


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_the_manual_gives_every_limit():
    table = (ROOT / "docs/limits.md").read_text().partition("## ")[0]
    for name in (name for name in vars(limits) if name.startswith("MAX_")):
        value = getattr(limits, name)
        spellings = [f"{value:,}", f"2^{value.bit_length() - 1}", f"{value / 1e6:g} MB", f"{value / 1e9:g} GB"]
        assert any(f"| {each} |" in table for each in spellings), name


@pytest.mark.parametrize("name", ["tensorferry.json", "tensorferry.checksums", "_CHECKPOINT_METADATA"])
def test_huge_metadata_is_not_read(stored, name):
    os.truncate(stored / name, 10**11)
    with pytest.raises(CorruptCheckpointError, match=f"{name} has 100 GB, and the limit for metadata is 1 GB"):
        tensorferry.inspect(stored)


@pytest.mark.parametrize(
    ("shape", "length", "message"),
    [
        ([0], 100_000_001, "limit is 100,000,000"),
        ([0] * 65, None, "65 dimensions, and the limit is 64"),
        ([0, 2**45], None, "the limit is 17,592,186,044,416 elements"),
        ([0, -1], None, ">= 0"),
    ],
)
def test_a_safetensors_header_over_a_limit(tmp_path, shape, length, message):
    header = json.dumps({"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", length or len(header)) + header)
    with pytest.raises(CorruptCheckpointError, match=message):
        tensorferry.inspect(tmp_path / "m.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [10**12]}, "chunks, and the limit is 1,000,000"),
        ({"chunks": [2**40]}, "do not fit"),
        ({"shape": [2**50], "chunks": [2**50]}, "elements"),
    ],
)
def test_a_zarr_array_over_a_limit(zarr, change, message):
    edit(zarr / "w/.zarray", lambda document: document.update(change))
    with pytest.raises(CorruptCheckpointError, match=f"'w'.*{message}"):
        tensorferry.inspect(zarr)


@pytest.mark.parametrize(
    ("leaf", "change", "message"),
    [
        (-1, {"path": ["a"] * 201}, "201 levels deep"),
        (-1, {"path": ["a", 2**40]}, "position 1099511627776"),
        (-1, {"path": ["a", -1]}, "position -1"),
        (-1, {"path": ["rows"]}, "two of its leaves have one path"),
        (-1, {"path": ["rows", "a"]}, "'rows/a' overlaps"),
        (0, {"path": ["step", "a"]}, "'step' overlaps"),
        (0, {"file": -1}, ">= 0"),
        (0, {"shard": [3, 2]}, "'rows' do not agree"),
        (0, {"block": [2, 1]}, "'rows' do not agree"),
        (0, {"kind": "scalar"}, "'rows' is recorded as a scalar"),
        (4, {"shape": [4]}, "parts of 'sparse'"),
    ],
)
def test_a_manifest_that_matches_its_checksum_and_makes_no_sense(stored, leaf, change, message):
    edit(stored / "tensorferry.json", lambda document: document["leaves"][leaf].update(change))
    with pytest.raises(CorruptCheckpointError, match=message):
        tensorferry.load(stored, dense=True)


def test_too_many_tensors_are_neither_read_nor_written(tmp_path, stored, monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_TENSORS", 7)
    with pytest.raises(CorruptCheckpointError, match="8 leaves, and the limit is 7"):
        tensorferry.inspect(stored)
    with pytest.raises(MappingError, match="8 leaves, and the limit is 7"):
        tensorferry.save(tmp_path / "out", [1] * 8)


def test_what_is_as_deep_as_may_be_saved_is_loaded(tmp_path):
    tensorferry.save(tmp_path / "c", nested(200), metadata=nested(199))
    assert tensorferry.load(tmp_path / "c") == nested(200)
    assert tensorferry.inspect(tmp_path / "c")["metadata"] == nested(199)
    for tree, metadata in ((nested(201), None), ({"a": 1}, nested(200))):
        with pytest.raises(RequestError, match="more than 200 levels"):
            tensorferry.save(tmp_path / "out", tree, metadata=metadata)
    with pytest.raises(MappingError, match="201 levels deep"):
        tensorferry.convert(tmp_path / "c", tmp_path / "out", rename={"a": "a/b"})


def test_a_vocabulary_and_a_mesh_over_their_limits(tmp_path, llama):
    with pytest.raises(RequestError, match="from 1 to 16,777,216"):
        tensorferry.convert(llama, tmp_path / "out", to="maxtext", vocab_size=10**12)
    with pytest.raises(RequestError, match="131,072 devices"):
        tensorferry.export(llama, tmp_path / "out", function=lambda tree, x: x, inputs=["f32[]"], mesh={"x": 10**12})


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(CorruptCheckpointError, match="not a regular file"):
        tensorferry.load(tmp_path)


@pytest.mark.parametrize("absolute", [False, True])
def test_no_name_in_a_checkpoint_leads_outside_it(tmp_path, stored, zarr, absolute):
    outside = shutil.copytree(stored, tmp_path / "outside")
    shutil.copytree(zarr / "w", outside / "w")
    prefix = f"{outside}/" if absolute else "../outside/"
    for index in ("model.safetensors.index.json", "flax_model.msgpack.index.json"):
        (folder := tmp_path / index[:4]).mkdir()
        (folder / index).write_text(json.dumps({"weight_map": {"w": prefix + "model-00001-of-00002.safetensors"}}))
    side = shutil.copytree(stored, tmp_path / "side")
    edit(side / "tensorferry.json", lambda document: document["side_files"].append(prefix + "_METADATA"))
    edit(stored / "tensorferry.json", lambda m: m["files"][0].update(name=prefix + m["files"][0]["name"]))
    edit(zarr / "_METADATA", lambda m: m["tree_metadata"]["('w',)"]["key_metadata"][0].update(key=prefix + "w"))
    for source in (tmp_path / "mode", tmp_path / "flax", side, stored, zarr):
        with pytest.raises(CorruptCheckpointError, match="outside it"):
            tensorferry.convert(source, tmp_path / "out")


def test_a_tensor_named_like_a_path_is_only_a_name(tmp_path):
    tensors = {"../../up": np.ones(2), f"{tmp_path}/absolute": np.zeros(3)}
    tensorferry.convert(write_safetensors(tmp_path / "hf", tensors), tmp_path / "a/b/out")
    assert_same_tensors(read_safetensors(tmp_path / "a/b/out"), tensors)
    assert [os.listdir(tmp_path / "a"), sorted(os.listdir(tmp_path))] == [["b"], ["a", "hf"]]


@pytest.fixture
def edited(tmp_path, llama):
    """A model with each of the files that people edit."""
    tensorferry.convert(llama, folder := tmp_path / "edited", to="huggingface", max_file_size="100kB")
    (folder / "generation_config.json").write_text('{"max_length": 7, "note": "é"}', encoding="utf-8")
    vocab_size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    (folder / "table.json").write_text(json.dumps({"extends": "llama", "vocab_sizes": {vocab_size: vocab_size}}))
    (folder / "tensorferry.json").unlink()
    return folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_json_as_windows_saves_it(tmp_path, llama, edited, encoding):
    for path in edited.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent="\t", ensure_ascii=False)
        path.write_text(f"{text}\n", encoding=encoding, newline="\r\n")
    tensorferry.convert(edited, tmp_path / "maxtext", to="maxtext", mapping=edited / "table.json")
    tensorferry.convert(tmp_path / "maxtext", tmp_path / "back", to="huggingface")
    np.testing.assert_allclose(logits(tmp_path / "back"), logits(llama), atol=1e-4)
    assert json.loads((tmp_path / "back/generation_config.json").read_text("utf-8")) == {"max_length": 7, "note": "é"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "table.json"])
def test_json_as_people_mistype_it(tmp_path, edited, name):
    for text, message in [
        ('{\r\n"a": 1,\r\n\r\n}', "no comma after the last item: line 2"),
        ('{\r\n"a": 1\r\n// why\r\n}', "no comments: line 3"),
        ('{\r\n"a": "é"}', "line 2 is not UTF-8"),
        ("{\r\n\r\n'a': 1}", "double quotes: line 3"),
    ]:
        (edited / name).write_bytes(text.encode("cp1252"))
        with pytest.raises(tensorferry.TensorferryError, match=f"{name}.*{message}"):
            tensorferry.convert(edited, tmp_path / "out", to="maxtext", mapping=edited / "table.json")
