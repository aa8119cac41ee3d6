"""Damaged and missing sources give an error that names the cause."""

import json
import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import tensorferry
from tensorferry import CorruptCheckpointError, SourceNotFoundError
from tests.support import flip_byte, write_safetensors


@pytest.fixture
def saved(tmp_path):
    tensorferry.save(
        tmp_path / "c", {"large": np.arange(1 << 20, dtype=np.float32), "small": np.arange(4, dtype=np.int8)}
    )
    return tmp_path / "c"


def data_file(folder):
    [path] = folder.glob("*.safetensors")
    return path


@pytest.mark.parametrize(("position", "name"), [(-1, "small"), (-5, "large"), (2_000_000, "large")])
def test_a_flipped_byte_names_its_tensor_and_publishes_nothing(tmp_path, saved, position, name):
    flip_byte(data_file(saved), position)
    for read in (tensorferry.load, lambda path: tensorferry.convert(path, tmp_path / "out", dtype="bf16")):
        with pytest.raises(CorruptCheckpointError, match=f"'{name}'.*checksum"):
            read(saved)
    assert os.listdir(tmp_path) == ["c"]


def test_no_byte_that_we_read_can_flip_unnoticed(tmp_path):
    folder = tmp_path / "c"
    tensorferry.save(folder, {"a": np.arange(3.0), "b": ["x", 2]})
    for path in (data_file(folder), folder / "tensorferry.json", folder / "tensorferry.checksums"):
        for position in range(path.stat().st_size):
            flip_byte(path, position)
            with pytest.raises(CorruptCheckpointError):
                tensorferry.load(folder)
            flip_byte(path, position)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
@pytest.mark.parametrize("pattern", ["*.safetensors", "tensorferry.json", "tensorferry.checksums"])
def test_a_truncated_file_is_found_from_metadata(saved, pattern, keep):
    [path] = saved.glob(pattern)
    os.truncate(path, min(keep, path.stat().st_size - 8) if keep >= 0 else path.stat().st_size - 1)
    with pytest.raises(CorruptCheckpointError, match=path.name):
        tensorferry.inspect(saved)


@pytest.mark.parametrize("pattern", ["*.safetensors", "tensorferry.checksums", "commit_success.txt"])
def test_a_missing_file(saved, pattern):
    [path] = saved.glob(pattern)
    path.unlink()
    with pytest.raises(CorruptCheckpointError, match=path.name):
        tensorferry.load(saved)


def test_a_later_format_version_asks_for_an_upgrade(saved):
    (saved / "tensorferry.json").write_text('{"format": "tensorferry", "version": 3, "leaves": {}}')
    with pytest.raises(CorruptCheckpointError, match=r"format version 3.*Upgrade"):
        tensorferry.load(saved)


def test_a_missing_source(tmp_path):
    with pytest.raises(SourceNotFoundError, match="nowhere: it does not exist"):
        tensorferry.convert(tmp_path / "nowhere", tmp_path / "new" / "out")
    with pytest.raises(SourceNotFoundError, match="is empty"):
        tensorferry.load(tmp_path)


def test_a_truncated_orbax_data_file_names_its_tensor(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"w": np.random.default_rng(0).random(5000)})
    path = max((tmp_path / "c/ocdbt.process_0/d").iterdir(), key=os.path.getsize)
    os.truncate(path, 30_000)
    with pytest.raises(CorruptCheckpointError, match=r"'w'.*truncated"):
        tensorferry.inspect(tmp_path / "c")


@pytest.mark.parametrize("change", [lambda data: data[:-100], lambda data: b"junk" + data[4:], lambda data: data * 2])
def test_a_damaged_orbax_chunk(tmp_path, change):
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    checkpointer.save(tmp_path / "c", {"w": np.random.default_rng(0).random(5000)})
    (tmp_path / "c/w/0").write_bytes(change((tmp_path / "c/w/0").read_bytes()))
    with pytest.raises(CorruptCheckpointError, match=r"'w'.*is damaged: a chunk"):
        tensorferry.load(tmp_path / "c")


def test_a_source_that_changes_in_mid_read(tmp_path):
    source = write_safetensors(tmp_path / "hf", {"w": np.ones(1 << 22, np.float32)})

    def interfere(done_bytes, total_bytes):
        if not done_bytes:
            os.utime(source / "model.safetensors", ns=(1, 1))

    with pytest.raises(tensorferry.StorageError, match="changed while it was being read"):
        tensorferry.convert(source, tmp_path / "out", progress=interfere)
    assert os.listdir(tmp_path) == ["hf"]


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"w": "../other/model.safetensors"}, "outside it"),
        ({"w": "part.safetensors", "v": "part.safetensors"}, "lists 'v', but part.safetensors does not hold"),
    ],
)
def test_a_bad_index(tmp_path, weight_map, message):
    other, folder = write_safetensors(tmp_path / "other", {"w": np.ones(2)}), tmp_path / "hf"
    folder.mkdir()
    shutil.copy(other / "model.safetensors", folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CorruptCheckpointError, match=message):
        tensorferry.load(folder)


def test_two_saves_in_one_folder_are_ambiguous_but_a_stale_index_is_not(tmp_path):
    folder = write_safetensors(tmp_path / "hf", {"w": np.ones(2)})
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-00001-of-00001.safetensors"}}')
    assert tensorferry.load(folder)["w"].tolist() == [1, 1]
    shutil.copy(folder / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    with pytest.raises(CorruptCheckpointError, match="earlier save"):
        tensorferry.load(folder)
