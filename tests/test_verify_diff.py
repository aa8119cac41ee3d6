"""`verify` and `diff`, judged by plain NumPy and Python arithmetic."""

import json
import math
import shutil

import jax
import ml_dtypes
import msgspec
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorferry
from tensorferry import CorruptCheckpointError, RequestError, UsageError, numerics
from tensorferry.dtypes import BY_NAME, FLOATING
from tensorferry.stages import diff, requests, verify
from tests.support import flip_byte, run_python, write_safetensors
from tests.test_cli import cli

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")


def by_columns(values):
    return jax.device_put(values, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P(None, "x")))


@pytest.mark.parametrize("name", [name for name, dtype in BY_NAME.items() if dtype in FLOATING])
def test_every_kind_of_bit_pattern_is_classified(name):
    dtype = BY_NAME[name]
    shift = max(0, 8 * dtype.itemsize - 12)  # the sign, the exponent and the top of the fraction
    codes = np.arange(min(1 << ml_dtypes.finfo(dtype).bits, 4096), dtype=f"u{dtype.itemsize}") << shift
    for value in np.concatenate([codes, codes | 1]).view(dtype).reshape(-1, 1):
        number = float(value[0])
        assert numerics.count_non_finite(value) == (math.isnan(number), math.isinf(number))


@given(st.data(), st.sampled_from(list(BY_NAME)), st.sampled_from([None, *BY_NAME]), st.sampled_from([None, 0, 0.5, 2]))
def test_compare_agrees_with_python(data, first, second, atol):
    numbers = st.lists(st.sampled_from([0, 1, 1.5, 3, -2, math.inf, -math.inf, math.nan]), min_size=6, max_size=6)
    with np.errstate(all="ignore"):
        a, b = (np.array(data.draw(numbers)).astype(BY_NAME[name]) for name in (first, second or first))
    if any(each.dtype.kind in "iu" and each.itemsize > 2 for each in (a, b)):  # beyond what a float holds exactly
        a, b = (np.clip(each, 0, 9) if each.dtype.kind in "iu" else each for each in (a, b))
    pairs = zip(a.astype(complex).tolist(), b.astype(complex).tolist(), strict=True)
    gaps = [0 if x == y or (x != x and y != y) else abs(x - y) for x, y in pairs]
    count = sum(not gap <= (atol or 0) for gap in gaps)
    if atol is None and a.dtype == b.dtype:
        count = sum(a[n : n + 1].tobytes() != b[n : n + 1].tobytes() for n in range(6))
    assert numerics.compare(a, b, atol) == numerics.Gap(count, max(filter(math.isfinite, gaps), default=0))


def test_large_integers_are_compared_exactly():
    assert numerics.compare(np.array([2**62]), np.array([2**62 + 1], np.uint64), 0.5) == numerics.Gap(1, 1)


def test_verify_counts_by_tensor(tmp_path):
    large = np.zeros((1200, 2048), np.float32)
    large[0, 0], large[-1, -1], large[600, 1000] = np.nan, np.nan, -np.inf
    tree = {"large": by_columns(large), "c": np.array([1, complex(0, np.inf)]), "fine": np.arange(3), "loss": math.nan}
    tensorferry.save(tmp_path / "ours", tree, step=4)
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs", tree)
    expected = {"c": {"nan": 0, "inf": 1}, "large": {"nan": 2, "inf": 1}, "loss": {"nan": 1, "inf": 0}}
    for name, step in (("ours", 4), ("theirs", None)):
        seen = []
        result = tensorferry.verify(tmp_path / name, progress=lambda *pair, seen=seen: seen.append(pair))
        assert (result["ok"], result["step"], result["tensors"], result["non_finite"]) == (False, step, 4, expected)
        assert seen[-1] == (large.nbytes + 64,) * 2
        assert tensorferry.verify(tmp_path / name, select="fine")["ok"] is True
    done = cli("verify", tmp_path / "ours")
    assert done.returncode == 1 and "large 2 NaN 1 infinite" in " ".join(done.stdout.split())
    allowed = cli("verify", tmp_path / "ours", "--allow-non-finite")
    assert allowed.returncode == 0 and "2 NaN" in allowed.stdout


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", lambda path: flip_byte(path, -1), "checksum"),
        ("base/config.json", lambda path: flip_byte(path, -1), "config.json does not match"),
        ("manifest.ocdbt", lambda path: path.unlink(), "damaged|missing"),
        ("d/*", lambda path: flip_byte(path, 40), "Orbax index .* 'd/"),
        ("_METADATA", lambda path: path.unlink(), "_METADATA"),
        ("_METADATA", lambda path: path.write_text('{"tree_metadata": {}}'), "'_METADATA' is missing or not as"),
        ("*.index.json", lambda path: path.write_text('{"weight_map": {}}'), "safetensors index .* does not agree"),
        ("*.index.json", lambda path: path.with_name("model.safetensors").touch(), "holds both"),
        ("*.index.json", lambda path: path.write_text("{"), "index.json is not valid"),
    ],
)
def test_verify_finds_damage_that_only_another_reader_would_meet(tmp_path, llama, pattern, damage, message):
    uri = tensorferry.convert(llama, tmp_path / "out", to="maxtext")["uri"]
    assert tensorferry.verify(uri)["ok"]
    damage(next((tmp_path / "out/0/items").glob(pattern)))
    with pytest.raises(CorruptCheckpointError, match=message):
        tensorferry.verify(uri)


def test_verify_refuses_an_orbax_index_with_the_right_names_from_another_save(tmp_path):
    tensorferry.save(tmp_path / "a", {"x": np.zeros(4), "y": np.ones(4)})
    tensorferry.save(tmp_path / "b", {"y": np.ones(4), "x": np.zeros(4)})
    shutil.copytree(tmp_path / "b/d", tmp_path / "a/d", dirs_exist_ok=True)
    shutil.copy(tmp_path / "b/manifest.ocdbt", tmp_path / "a")
    with pytest.raises(CorruptCheckpointError, match=r"manifest\.ocdbt' is missing or not as written"):
        tensorferry.verify(tmp_path / "a")


def test_verify_accepts_a_safetensors_index_that_an_editor_saved_again(tmp_path):
    tensorferry.save(tmp_path / "a", {"x": np.zeros(4)})
    index = tmp_path / "a/model.safetensors.index.json"
    index.write_text(index.read_text(), "utf-8-sig", newline="\r\n")
    assert tensorferry.verify(tmp_path / "a")["ok"]


def test_diff_names_every_difference(tmp_path):
    shared = {"same": np.array([np.nan, 1]), "nothing": np.zeros((0, 2))}
    a = {"value": np.arange(4.0), "shape": np.ones(2), "dtype": np.ones(2), "text": "a", "mine": 1, "none": None}
    b = {"value": np.arange(4.0) * 1.25, "shape": np.ones(3), "dtype": np.ones(2, np.int8), "text": "b", "yours": 1}
    tensorferry.save(tmp_path / "a", shared | a)
    tensorferry.save(tmp_path / "b", shared | b)
    done = cli("diff", tmp_path / "a", tmp_path / "b", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["same"], result["only_in_a"], result["only_in_b"]) == (
        1,
        False,
        ["mine"],
        ["yours"],
    )
    reasons = {name: each["reason"] for name, each in result["different"].items()}
    assert reasons == {"value": "values", "shape": "shape", "dtype": "dtype", "text": "string"}
    assert result["different"]["value"].items() >= {"count": 3, "max_difference": 0.75}.items()
    text = cli("diff", tmp_path / "a", tmp_path / "b").stdout
    assert all(part in text for part in ("differs in 3 values", "float64 (2,) in A, float64 (3,) in B", "only in B"))

    close = ["diff", tmp_path / "a", tmp_path / "b", "--select", "value", "--select", "dtype", "--atol"]
    assert [cli(*close, atol).returncode for atol in ("0.75", "0.7")] == [0, 1]
    assert tensorferry.diff(tmp_path / "a", tmp_path / "b", select="yours")["only_in_b"] == ["yours"]
    with pytest.raises(RequestError, match="matches nothing"):
        tensorferry.diff(tmp_path / "a", tmp_path / "b", select="ours")
    for atol in (-1, math.nan, "near"):
        with pytest.raises(UsageError, match="atol"):
            tensorferry.diff(tmp_path / "a", tmp_path / "b", atol=atol)


@pytest.mark.parametrize("memory", [None, 3000])
def test_diff_across_formats_and_chunkings(tmp_path, small_io, memory):
    values = np.random.default_rng(0).random((50, 64), np.float32)
    ocp.PyTreeCheckpointer().save(tmp_path / "orbax", {"w": by_columns(values)})
    assert tensorferry.diff(tmp_path / "orbax", write_safetensors(tmp_path / "hf", {"w": values}), memory=memory)[
        "same"
    ]
    changed = values.copy()
    changed[[0, 49], [63, 0]] = 5, np.nan
    tensorferry.save(tmp_path / "ours", {"w": changed})
    found = tensorferry.diff(tmp_path / "ours", tmp_path / "orbax", atol=1e-3, memory=memory)["different"]["w"]
    assert (found["count"], found["max_difference"]) == (2, 5 - values[0, 63])


def test_diff_chooses_steps(tmp_path):
    for step in (1, 2):
        tensorferry.save(tmp_path / "run", {"n": step}, step=step)
    tensorferry.save(tmp_path / "flat", {"n": 1})
    run, flat = tmp_path / "run", tmp_path / "flat"
    assert tensorferry.diff(run, flat, step=1)["same"] and tensorferry.diff(flat, run, step=1)["same"]
    assert tensorferry.diff(run, run, step=1)["same"] and not tensorferry.diff(run, run, step_b=1)["same"]
    for options in ({"a": flat, "step": 1}, {"a": run, "step_b": 1}, {"a": flat, "item": "x"}):
        with pytest.raises(RequestError, match="there are no"):
            tensorferry.diff(b=flat, **options)


def test_neither_imports_jax_or_orbax(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"w": np.ones(3)})
    code = """
        import sys, tensorferry
        print(tensorferry.verify(sys.argv[1])["ok"], tensorferry.diff(sys.argv[1], sys.argv[1])["same"])
        print({"jax", "orbax"} & set(sys.modules))
    """
    assert run_python(code, tmp_path / "c").split() == ["True", "True", "set()"]


def test_requests_and_results_are_json(tmp_path):
    tensorferry.save(tmp_path / "a", {"w": np.ones(3)})
    cases = [
        (verify, requests.VerifyRequest, {}, "ok"),
        (diff, requests.DiffRequest, {"other": tmp_path / "a"}, "same"),
    ]
    for stage, kind, fields, verdict in cases:
        sent = msgspec.json.encode(requests.build(kind, source=tmp_path / "a", **fields))
        assert json.loads(json.dumps(stage.run(msgspec.json.decode(sent, type=kind))))[verdict] is True


def test_the_same_parts_of_different_sparse_tensors(tmp_path):
    from jax.experimental import sparse

    for size in (4, 5):
        tensorferry.save(tmp_path / f"n{size}", {"s": sparse.BCOO((np.ones(1), np.array([[2]])), shape=(size,))})
    assert tensorferry.verify(tmp_path / "n4")["ok"]
    assert tensorferry.inspect(tmp_path / "n4")["tensors"]["s/0"]["part_of"] == {"kind": "sparse_coo", "shape": [4]}
    done = cli("diff", tmp_path / "n4", tmp_path / "n5")
    assert done.returncode == 1 and "sparse_coo (5,)) in B" in done.stdout
