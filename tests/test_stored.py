"""Every later release must read what earlier ones wrote.

tests/stored/ holds a checkpoint of each format version and an export of each kind, as Tensorferry wrote them. Never
rewrite one: add a folder when the format changes.
"""

import datetime
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tensorferry
from tensorferry.serializer import manifest
from tests.support import ROOT, assert_same_bits, assert_same_tensors, read_orbax, read_safetensors

STORED = ROOT / "tests" / "stored"
EXPORTS = ["export-plain", "export-signatures"]
# JAX reads a program for six months, so no release before this day may refuse the stored ones.
PROGRAMS_MAY_EXPIRE = datetime.date(2027, 7, 2)


def test_version_1():
    tree = tensorferry.load(STORED / "version-1")
    params, key, packed, (counts, (quarter, nothing)) = map(tree.pop, ("params", "key", "packed", "history"))
    assert_same_bits(params["w"], np.array([[0, 1], [2, 3], [4, 5], [6, 7]], jnp.bfloat16))
    assert_same_bits(params["b"], np.array([0.5, -1.5], np.float32))
    assert (params["w"].sharding.spec, params["w"].sharding.mesh.shape_tuple) == (P("x"), (("x", 2),))
    assert jax.random.key_data(key).tolist() == [0, 7]
    assert_same_bits(packed, np.array([-8, 7], jnp.int4))
    assert_same_bits(counts, np.array([1, 2], np.int64))
    assert (type(quarter), quarter, nothing) == (np.float32, 0.25, None)
    assert tree == {"by_number": {3: True}, "step": 12, "rate": 0.125, "name": "café", "empty": {}}
    found = tensorferry.inspect(STORED / "version-1")
    assert (found["step"], found["item"], found["metadata"]) == (12, "default", {"loss": 2.5})


def test_version_2(tmp_path):
    whole = {
        "rows": np.array([[0, 1], [2, 3], [4, 5], [6, 7]], np.float32),
        "columns": np.array([[0, 1, 2, 3], [4, 5, 6, 7]], jnp.bfloat16),
        "replicated": np.array([5, 6], np.int32),
    }
    tree = tensorferry.load(STORED / "version-2")
    assert (tree["rows"].sharding.spec, tree["columns"].sharding.spec) == (P("x"), P(None, "x"))
    assert_same_tensors({name: tree[name] for name in whole}, whole)
    assert tree["sparse"].todense().tolist() == [[0, 0, 1.5], [-2, 0, 0]]
    assert (tree["ragged"].values.tolist(), tree["ragged"].row_splits.tolist()) == ([7, 8, 9], [0, 1, 3])
    assert tree["step"] == 3
    assert_same_bits(read_orbax(STORED / "version-2")["columns"], whole["columns"])
    tensorferry.convert(STORED / "version-2", tmp_path / "whole", select=list(whole))
    assert_same_tensors(read_safetensors(tmp_path / "whole"), whole)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_its_weights_always_and_runs_until_jax_retires_it(name):
    weights = {"w": np.array([[1, 2], [3, 4]], np.float32), "b": np.array([0.5, -0.5], np.float32)}
    assert_same_tensors(tensorferry.load(STORED / name), weights)
    try:
        model = tensorferry.load_exported(STORED / name)
    except tensorferry.CorruptCheckpointError as error:
        if jax.__version__ == "0.10.2" or datetime.date.today() < PROGRAMS_MAY_EXPIRE:
            raise
        assert "exported with JAX 0.10.2" in str(error) and "Export it again" in str(error)
        return
    batch = np.array([[1, 0], [0, 1], [1, 1]], np.float32)
    assert model(batch).tolist() == [[1.5, 1.5], [3.5, 3.5], [4.5, 5.5]]
    if name == "export-signatures":
        assert model.signatures["total"](batch) == 20


@pytest.mark.parametrize("name", ["version-1", "version-2", *EXPORTS])
def test_each_verifies(name):
    assert tensorferry.verify(STORED / name)["ok"]


def test_each_format_version_is_stored():
    versions = {json.loads(path.read_bytes())["version"] for path in STORED.rglob(manifest.MANIFEST)}
    assert versions == {number for name, number in vars(manifest).items() if name.endswith("_VERSION")}
