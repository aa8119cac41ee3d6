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
