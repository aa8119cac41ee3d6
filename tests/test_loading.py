"""Selections, transforms and the two loaders."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry
from tensorferry import CorruptCheckpointError, RequestError, UsageError
from tensorferry.dtypes import BY_NAME
from tensorferry.loaders import trees
from tensorferry.storage.local import File
from tests.strategies import ix, mesh_shardings, selectors
from tests.support import assert_same_bits, flip_byte, run_python, write_safetensors

LOADERS = ["direct", "safetensors"]


@settings(max_examples=80)
@given(st.data())
def test_any_selection_onto_any_sharding_agrees_with_numpy(tmp_path_factory, small_io, data):
    folder = tmp_path_factory.mktemp("select")
    shape = tuple(data.draw(st.lists(st.sampled_from([0, 1, 2, 5, 8, 12, 31]), min_size=1, max_size=3)))
    dtype = BY_NAME[data.draw(st.sampled_from(["float32", "bfloat16", "int8", "bool", "float8_e4m3fn", "int4"]))]
    values = np.random.default_rng(0).integers(-7, 7, shape).astype(dtype)
    tensorferry.save(folder / "c", {"w": jax.device_put(values, data.draw(mesh_shardings(shape))), "other": 1})
    chosen = data.draw(selectors(shape))
    expected = values[ix(chosen, shape)]
    like = {"w": jax.ShapeDtypeStruct(expected.shape, dtype, sharding=data.draw(mesh_shardings(expected.shape)))}
    like = data.draw(st.sampled_from([like, None]))
    loaded = tensorferry.load(folder / "c", like, select={"w": chosen}, loader=data.draw(st.sampled_from(LOADERS)))
    assert list(loaded) == ["w"] and (like is None or loaded["w"].sharding == like["w"].sharding)
    assert_same_bits(loaded["w"], expected)


def test_a_selection_of_a_compressed_orbax_tensor(tmp_path, small_io):
    import orbax.checkpoint as ocp

    values = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
    arguments = {"w": ocp.SaveArgs(chunk_byte_size=1024)}
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"w": values}, save_args=arguments)

    def agrees(chosen):
        assert_same_bits(tensorferry.load(tmp_path / "c", select={"w": chosen})["w"], values[ix(chosen, values.shape)])

    for chosen in [([63, 0, 0, 17], slice(None, None, -5)), (slice(9, 40), slice(3, 30)), ([1, 40], [47, 2])]:
        agrees(chosen)
    given(selectors(values.shape))(agrees)()


def test_a_selection_reads_only_its_blocks(tmp_path, monkeypatch):
    dense = np.arange(16 << 18, dtype=np.float32).reshape(-1, 256)
    tensorferry.save(tmp_path / "c", {"dense": dense, "csr": scipy.sparse.csr_array(dense + 1)})
    read_into, sizes = File.read_into, []

    def counted(self, arrays, offset):
        sizes.extend(array.nbytes for array in arrays)
        read_into(self, arrays, offset)

    monkeypatch.setattr(File, "read_into", counted)
    for name, selector, blocks in [("dense", [5, -1], 2), ("dense", slice(1000, 1030), 2), ("csr", [7], 2.1)]:
        sizes.clear()
        loaded = tensorferry.load(tmp_path / "c", select={name: selector}, dense=True)[name]
        assert_same_bits(loaded, dense[selector] + (name == "csr"))
        assert 0 < sum(sizes) <= blocks * 2**20


def test_selectors_as_people_write_them(tmp_path):
    values, keys = np.arange(12).reshape(3, 4), jax.random.split(jax.random.key(0), 3)
    tensorferry.save(tmp_path / "c", {"p": {"a": values, "b": values}, "keys": keys})
    for given_selector, index in [
        (np.array([2, 0]), [2, 0]),
        (jnp.array([1]), [1]),
        (range(2), slice(2)),
        ([slice(1), [0, 3]], np.s_[:1, [0, 3]]),
        ((None, slice(2)), np.s_[:, :2]),
        ([], slice(0)),
    ]:
        loaded = tensorferry.load(tmp_path / "c", select={"p": None, "p/a": given_selector})["p"]
        assert_same_bits(loaded["a"], values[index])
        assert_same_bits(loaded["b"], values)
    assert (tensorferry.load(tmp_path / "c", select={"keys": [2]})["keys"] == keys[2:]).all()
    for select, error, message in [
        ({"p/a": [3]}, RequestError, "Index 3 is outside dimension 0 of 'p/a', which has 3"),
        ({"p/a": 1}, UsageError, "must be a slice or a list of indices, not 1"),
        ({"p/a": [True, False, True]}, UsageError, "must be a slice or a list of indices"),
        ({"p/a": slice(0, 2, 0)}, UsageError, "must be a slice"),
        ({"keys": ([0], [0])}, RequestError, "'keys' has 1 dimensions"),
        ({"p": [0], "p/a": [1]}, RequestError, "gives 'p/a' two selections"),
    ]:
        with pytest.raises(error, match=message):
            tensorferry.load(tmp_path / "c", select=select)


@pytest.mark.parametrize("loader", LOADERS)
def test_transform_sees_tensors_as_they_arrive(tmp_path, monkeypatch, loader):
    monkeypatch.setattr(trees, "_TRANSFORM_BUDGET_BYTES", 8000)
    tensorferry.save(tmp_path / "c", {"name": "x", "w": [jnp.full(1000, number) for number in range(20)]})
    originals, most_alive = [], 0

    def total(name, value):
        nonlocal most_alive
        originals.append(weakref.ref(value))
        most_alive = max(most_alive, sum(each() is not None for each in originals))
        return name, int(value.sum())

    loaded = tensorferry.load(tmp_path / "c", transform=total, loader=loader)
    assert loaded == {"name": "x", "w": [(f"w/{number}", 1000 * number) for number in range(20)]}
    assert most_alive <= 2


def test_the_loaders_agree_on_a_file_of_mixed_dtypes(tmp_path, monkeypatch):
    names = ["float32", "bfloat16", "int8", "bool", "float16", "uint32", "int64", "float8_e4m3fn", "complex64"]
    tensors = {name: np.arange(24).reshape(4, 6).astype(BY_NAME[name]) for name in names}
    tensors |= {"scalar": np.float32(3), "empty": np.zeros((0, 2), np.float32)}
    write_safetensors(tmp_path / "m", tensors)
    opened, given_to_jax, safe_open, device_put = [], [], safetensors.safe_open, jax.device_put
    direct = tensorferry.load(tmp_path / "m", loader="direct")
    monkeypatch.setattr(safetensors, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    monkeypatch.setattr(jax, "device_put", lambda x, *a: given_to_jax.append(x) or device_put(x, *a))
    cautious = tensorferry.load(tmp_path / "m", loader=" SafeTensors")
    assert len(opened) == 1 and len(given_to_jax) >= len(tensors) - 1
    assert all(array.flags.owndata and array.flags.c_contiguous for array in given_to_jax)
    for name, expected in tensors.items():
        assert type(cautious[name]) is type(direct[name])
        assert_same_bits(cautious[name], expected)
        assert_same_bits(direct[name], expected)


def test_the_safetensors_loader_checks_checksums(tmp_path):
    tensorferry.save(tmp_path / "c", {"w": jnp.ones(100)})
    flip_byte(next((tmp_path / "c").glob("*.safetensors")), -1)
    with pytest.raises(CorruptCheckpointError, match=r"'w'.*checksum"):
        tensorferry.load(tmp_path / "c", loader="safetensors")
    with pytest.raises(UsageError, match="loader must be one of auto, direct, safetensors"):
        tensorferry.load(tmp_path / "c", loader="fast")


def test_auto_takes_the_safetensors_loader_under_pathways(tmp_path):
    tensorferry.save(tmp_path / "c", {"w": jnp.ones(3)})
    code = """
        import sys, jax, safetensors, tensorferry
        safe_open = safetensors.safe_open
        safetensors.safe_open = lambda *arguments: print("library") or safe_open(*arguments)
        print(tensorferry.load(sys.argv[1])["w"])
        jax.config.update("jax_platforms", "proxy,cpu")  # the backend has already started
        print(tensorferry.load(sys.argv[1])["w"])
    """
    assert run_python(code, tmp_path / "c").splitlines() == ["[1. 1. 1.]", "library", "[1. 1. 1.]"]
