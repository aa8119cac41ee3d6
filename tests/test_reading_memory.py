"""Peak memory of the stages that only read, in fresh processes and on an array several times the budget."""

import hashlib
import json

import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

from tests import test_memory
from tests.support import run_python
from tests.test_verify_diff import by_columns

pytestmark = test_memory.pytestmark


def test_an_array_sharded_by_columns_and_one_in_msgpack(tmp_path, monkeypatch):
    values = np.resize(np.random.default_rng(0).random(100_003, np.float32), (8000, 8000))
    ocp.PyTreeCheckpointer().save(tmp_path / "orbax", {"w": by_columns(values)})
    expected = hashlib.sha256(values).hexdigest()
    values[-1, 0] = 7
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 150_000_004)
    (tmp_path / "flax").write_bytes(serialization.msgpack_serialize({"w": values}))
    code = """
        import tensorferry.stages.convert, tensorferry.stages.diff, tensorstore
        orbax, flax, out = sys.argv[1:]
        before, budget = peak_bytes(), {"memory": "32MB"}
        found = [tensorferry.inspect(path, sha256=True, **budget)["tensors"]["w"]["sha256"] for path in (orbax, flax)]
        found += [tensorferry.verify(path, **budget)["ok"] for path in (orbax, flax)]
        tensorferry.convert(flax, out, **budget)
        found += [tensorferry.diff(orbax, path, **budget)["different"]["w"]["count"] for path in (flax, out)]
        print(json.dumps([found, peak_bytes() - before]))
    """
    found, growth = json.loads(run_python(test_memory.PEAK + code, *(tmp_path / n for n in ("orbax", "flax", "out"))))
    assert found == [expected, hashlib.sha256(values).hexdigest(), True, True, 1, 1]
    assert growth < 110e6


def test_distant_rows_of_one_large_compressed_chunk(tmp_path):
    values = np.resize(np.arange(1009, dtype=np.float32), (50_000, 1000))
    ocp.PyTreeCheckpointer().save(tmp_path / "orbax", {"w": values})
    code = """
        import tensorferry
        tensorferry.load(sys.argv[1], select={"w": slice(1)})
        before = peak_bytes()
        selections = [[-1, 0], slice(-1, 0, -7000)]
        found = [tensorferry.load(sys.argv[1], select={"w": (rows, [3])})["w"] for rows in selections]
        print(json.dumps([[each[:, 0].tolist() for each in found], peak_bytes() - before]))
    """
    found, growth = json.loads(run_python(test_memory.PEAK + code, tmp_path / "orbax"))
    assert found == [values[[-1, 0], 3].tolist(), values[-1:0:-7000, 3].tolist()]
    assert growth < 60e6
