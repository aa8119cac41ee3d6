"""Msgpack files, as Flax and Orbax write them today."""

import json
import pickle

import numpy as np
import pytest
import tensorstore
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from orbax.checkpoint import msgpack_utils

import tensorferry
from tensorferry import CorruptCheckpointError, SourceNotFoundError, TensorferryError
from tensorferry.dtypes import BY_NAME
from tensorferry.readers import msgpack_tree
from tensorferry.storage.local import File
from tests.support import assert_same_tensors, flatten, read_orbax


def write(path, tree):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(serialization.msgpack_serialize(tree))
    return path


@st.composite
def arrays(draw):
    shape, dtype = draw(st.lists(st.integers(0, 9), max_size=3)), BY_NAME[draw(st.sampled_from(list(BY_NAME)))]
    return np.random.default_rng(draw(st.integers(0, 9))).integers(1, 100, shape).astype(dtype)


SCALARS = st.integers(-(2**63), 2**64 - 1) | st.floats() | st.booleans() | st.complex_numbers()
TREES = st.recursive(
    arrays() | SCALARS | st.integers(0, 9).map(np.float16) | st.text(max_size=300),
    lambda children: st.lists(children, min_size=1) | st.dictionaries(st.text("abü", min_size=1), children, min_size=1),
    max_leaves=20,
)


@given(tree=TREES, part_bytes=st.sampled_from([24, 100, 2**30]))
def test_any_tree(tmp_path_factory, tree, part_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "MAX_CHUNK_SIZE", part_bytes)
        patch.setattr(msgpack_tree, "IO_BYTES", 64)
        path = write(tmp_path_factory.mktemp("flax") / "weights", {"tree": tree})
        assert_same_tensors(flatten(tensorferry.load(path)), flatten({"tree": tree}))


def test_long_containers_tuples_and_bytes(tmp_path):
    tree = {"list": list(range(70_000)), "map": dict.fromkeys(range(20), "x" * 40), "pair": (1, (), None), "raw": b"ab"}
    (tmp_path / "checkpoint").write_bytes(msgpack_utils.msgpack_serialize(tree))
    found = tensorferry.load(tmp_path)
    assert found | {"raw": found["raw"].tobytes()} == tree


def test_inspect_reads_none_of_the_data(tmp_path, monkeypatch):
    path = write(tmp_path / "m.msgpack", {str(n): np.zeros(1 << 20, np.uint8) for n in range(8)})
    sizes, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, at, size: sizes.append(size) or read(file, at, size))
    assert tensorferry.inspect(path)["bytes"] == 8 << 20
    assert 0 < sum(sizes) < 1 << 18


def test_damage_is_an_error_of_ours(tmp_path):
    tree = {"a": np.ones((2, 3), np.float32), "b": {"c": 1j, "d": "text"}, "e": np.int8(1)}
    data, path = serialization.msgpack_serialize(tree), tmp_path / "m"
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(CorruptCheckpointError, match="truncated"):
            tensorferry.verify(path)
    refused = 0
    for position in range(len(data)):
        for byte in (0x00, 0x81, 0x93, 0xC1, 0xC4, 0xDD, 0xFF):
            path.write_bytes(data[:position] + bytes([byte]) + data[position + 1 :])
            try:
                tensorferry.verify(path)
            except TensorferryError:
                refused += 1
    assert refused > 2 * len(data)  # the rest changed only values, which have no checksum


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (serialization.msgpack_serialize({"a": 1}) * 2, "tree ends at byte 4 of 8"),
        (serialization.msgpack_serialize({"a/b": 1, "a": {"b": 2}}), "both named 'a/b'"),
        (serialization.msgpack_serialize({"a": np.array(["x"])}), "'a' has the unsupported dtype"),
        (serialization.msgpack_serialize({"a": {"driver": "zarr", "kvstore": {"path": "a"}}}), "T5X"),
        (b"\x91" * 5000 + b"\x01", "levels deep"),
        (pickle.dumps({"a": 1}), "not a safetensors file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(tmp_path, data, message):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match=message):
        tensorferry.inspect(tmp_path / "m")


def test_a_folder_of_steps(tmp_path):
    with pytest.raises(SourceNotFoundError, match="unfinished"):
        tensorferry.load(write(tmp_path / "checkpoint_tmp", {"n": -1}).parent)
    for step in (9, 10, 0.5):
        write(tmp_path / f"checkpoint_{step}", {"n": step})
    assert (tensorferry.load(tmp_path), tensorferry.load(tmp_path, step=9)) == ({"n": 10}, {"n": 9})
    assert tensorferry.inspect(tmp_path).items() >= {"format": "flax", "step": 10}.items()
    write(tmp_path / "checkpoint_10.5", {"n": 10.5})
    assert tensorferry.load(tmp_path) == {"n": 10.5}
    (tmp_path / "checkpoint_11").touch()
    with pytest.raises(CorruptCheckpointError, match="checkpoint_11"):
        tensorferry.load(tmp_path)


def test_arrays_that_spanned_hosts(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    write(tmp_path / "checkpoint_3", {"params": {"w": "//GDAPlaceholder:params/w"}, "step": 3})
    with pytest.raises(CorruptCheckpointError, match=r"'params/w' in .*checkpoint_3_gda"):
        tensorferry.load(tmp_path)
    metadata = {"chunks": [2, 3], "compressor": {"id": "gzip"}}
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/checkpoint_3_gda/params/w/", "metadata": metadata}
    tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype).result().write(values).result()
    assert_same_tensors(flatten(tensorferry.load(tmp_path)), flatten({"params": {"w": values}, "step": 3}))


def test_a_hugging_face_folder(tmp_path):
    parts = {f"flax_model-0000{n}-of-00002.msgpack": {"h": {str(n): np.full(2, n, np.int8)}} for n in (1, 2)}
    for name, tree in parts.items():
        folder = write(tmp_path / "hf" / name, tree).parent
    with pytest.raises(CorruptCheckpointError, match="shards but no"):
        tensorferry.load(folder)
    index = {"weight_map": dict(zip(["h/1", "h/2"], parts, strict=True))}
    (folder / "flax_model.msgpack.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    tensorferry.convert(folder, tmp_path / "out")
    assert_same_tensors(read_orbax(tmp_path / "out"), {f"h/{n}": np.full(2, n, np.int8) for n in (1, 2)})
    assert (tmp_path / "out/base/config.json").exists() and not (tmp_path / "out/config.json").exists()
