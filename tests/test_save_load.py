import collections
import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorferry
from tensorferry import MappingError, RequestError
from tensorferry.dtypes import BY_NAME
from tests.support import assert_same_bits, flatten, read_orbax, read_safetensors, run_python


def mesh(*shape):
    return Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), tuple("xyz"[: len(shape)]))


def test_every_kind_of_leaf_comes_back_as_it_was(tmp_path):
    tree = {
        "jax": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
        "numpy": np.arange(3) * 2**40,
        "scalars": (3, 0.1, True, 1 + 2j, np.float16(1.5), jnp.float32(2)),
        "empty": [None, {}, [], (), np.zeros((0, 3), np.float32)],
        "text": "héllo",
        "layers": {10: np.ones(1), 2: np.zeros(1)},
    }
    result = tensorferry.save(tmp_path / "c", tree)
    loaded = tensorferry.load(result["uri"])
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert list(loaded["layers"]) == [10, 2]
    for actual, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree), strict=True):
        assert type(actual) is type(expected)
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", BY_NAME)
def test_every_dtype_is_exact_here_and_in_the_safetensors_library(tmp_path, name):
    from safetensors import deserialize

    array = np.array([[0, 1, 1], [1, 0, 1]]).astype(BY_NAME[name])
    tensorferry.save(tmp_path / "c", {"w": array})
    assert_same_bits(tensorferry.load(tmp_path / "c")["w"], array)
    [(_, entry)] = deserialize(next((tmp_path / "c").glob("*.safetensors")).read_bytes())
    assert bytes(entry["data"]) == array.tobytes()


@pytest.mark.parametrize("shape", [(5, 7), (700, 900)])
@pytest.mark.parametrize(
    "view",
    [np.asfortranarray, lambda a: a[::-1, ::2], lambda a: a.astype(">f4"), lambda a: np.broadcast_to(a[0], a.shape)],
)
def test_memory_layout_does_not_change_values(tmp_path, shape, view):
    array = view(np.random.default_rng(0).random(shape, np.float32))
    tensorferry.save(tmp_path / "c", {"w": array})
    assert_same_bits(read_safetensors(tmp_path / "c")["w"], array.astype(np.float32))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(tmp_path, impl):
    keys = jax.random.split(jax.random.key(7, impl=impl), 3)
    tensorferry.save(tmp_path / "c", {"keys": keys})
    for like in (None, {"keys": keys}, jax.eval_shape(lambda: {"keys": keys})):
        loaded = tensorferry.load(tmp_path / "c", like)["keys"]
        assert loaded.dtype == keys.dtype
        assert_same_bits(jax.random.key_data(loaded), jax.random.key_data(keys))


@pytest.mark.parametrize("shape", [(8, 16), (1024, 1024)])
@pytest.mark.parametrize("spec", [P("x"), P(None, "y"), P("x", "y"), P(("y", "x")), P()])
def test_sharded_arrays_keep_their_sharding_or_take_a_new_one(tmp_path, shape, spec):
    values = np.random.default_rng(0).random(shape, np.float32)
    saved, other = NamedSharding(mesh(2, 4), spec), NamedSharding(mesh(4), P(None, "x"))
    tensorferry.save(tmp_path / "c", [jax.device_put(values, saved)] * 2)
    assert_same_bits(read_safetensors(tmp_path / "c")["0"], values)
    for like, sharding in ((None, saved), ([jax.ShapeDtypeStruct(shape, np.float32, sharding=other)] * 2, other)):
        for loaded in tensorferry.load(tmp_path / "c", like):
            assert loaded.sharding == sharding
            for shard in loaded.addressable_shards:
                assert_same_bits(shard.data, values[shard.index])


def test_a_mesh_that_is_not_here_falls_back_to_the_default_device(tmp_path):
    tensorferry.save(tmp_path / "c", {"w": jax.device_put(np.arange(8.0), NamedSharding(mesh(8), P("x")))})
    code = """
        import sys, jax, tensorferry
        jax.config.update("jax_num_cpu_devices", 1)
        w = tensorferry.load(sys.argv[1])["w"]
        print(len(w.devices()), w.tolist())
    """
    assert run_python(code, tmp_path / "c").strip() == f"1 {np.arange(8.0).tolist()}"


def test_unsharded_arrays_can_join_a_sharded_computation(tmp_path):
    tensorferry.save(
        tmp_path / "c", [jnp.ones(8), jnp.ones(8), jax.device_put(np.ones(8), NamedSharding(mesh(8), P("x")))]
    )
    assert jax.jit(sum)(tensorferry.load(tmp_path / "c")).tolist() == [3] * 8


def test_like_gives_back_the_callers_containers(tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        params: dict
        opt_state: tuple
        step: int

    params = collections.OrderedDict(b=jnp.ones(2), a=jnp.full((2, 2), 3.0))
    state = State(params, optax.adamw(1e-3).init(params), 5)
    tensorferry.save(tmp_path / "c", state)
    loaded = tensorferry.load(tmp_path / "c", jax.tree.map(lambda leaf: leaf * 0, state))
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, state))
    assert tensorferry.load(tmp_path / "c")["opt_state"][0].keys() == {"count", "mu", "nu"}
    assert read_orbax(tmp_path / "c").keys() == flatten(state).keys()


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_like_casts_floats_and_refuses_overflow(tmp_path, size):
    tensorferry.save(tmp_path / "c", {"w": jnp.full(size, 1e6)})
    loaded = tensorferry.load(tmp_path / "c", {"w": jax.ShapeDtypeStruct((size,), jnp.bfloat16)})
    assert_same_bits(loaded["w"], jnp.full(size, 1e6, jnp.bfloat16))
    with pytest.raises(MappingError, match=r"'w' holds 1e\+06, which overflows float16"):
        tensorferry.load(tmp_path / "c", {"w": jax.ShapeDtypeStruct((size,), jnp.float16)})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.ones(3, np.float32)}, "`like` lacks 'n'"),
        ({"w": np.ones(3, np.float32), "n": 0, "v": 1}, "checkpoint lacks 'v'"),
        ({"w": np.ones(4, np.float32), "n": 0}, "'w' has the shape (3,) in the checkpoint, but (4,)"),
        ({"w": np.ones(3, np.int32), "n": 0}, "'w' is float32 in the checkpoint, but int32"),
        ({"w": np.ones(3, np.float32), "n": np.int8(0)}, "values that int8 cannot hold"),
    ],
)
def test_like_that_does_not_match(tmp_path, like, message):
    tensorferry.save(tmp_path / "c", {"w": np.ones(3, np.float32), "n": 1000})
    with pytest.raises(MappingError, match=re.escape(message)):
        tensorferry.load(tmp_path / "c", like)


def test_select(tmp_path):
    tensorferry.save(tmp_path / "c", {"params": {"a": 1, "b[0]": 2}, "params2": 3, "list": [4, 5]})
    assert tensorferry.load(tmp_path / "c", select="params/") == {"params": {"a": 1, "b[0]": 2}}
    assert tensorferry.load(tmp_path / "c", select=["*/a", "params/b[0]", "list/1"]) == {
        "params": {"a": 1, "b[0]": 2},
        "list": [None, 5],
    }
    with pytest.raises(RequestError, match=r"'parms2' matches nothing.*Did you mean 'params2'"):
        tensorferry.load(tmp_path / "c", select=["params", "parms2"])


def test_steps_and_items(tmp_path):
    for step in (9, np.int32(10), jnp.array(2)):
        result = tensorferry.save(tmp_path, {"n": int(step)}, step=step, metadata={"loss": np.float32(0.5)})
    assert (result["uri"], result["step"]) == (str(tmp_path / "2" / "default"), 2)
    (tmp_path / "11").mkdir()
    tensorferry.save(tmp_path, {"m": 1}, step=10, item="optimizer")
    tensorferry.save(tmp_path, {"m": 2}, step=10, item="optimizer", overwrite=True)
    assert tensorferry.load(tmp_path) == {"n": 10}
    assert tensorferry.load(f"{tmp_path}/", step=9) == {"n": 9}
    assert tensorferry.load(tmp_path / "10", item="optimizer") == {"m": 2}
    assert tensorferry.inspect(tmp_path)["metadata"] == {"loss": 0.5}
    with pytest.raises(tensorferry.SourceNotFoundError, match=r"no finished step 11\. It has 10, 9, 2"):
        tensorferry.load(tmp_path, step=11)
    with pytest.raises(RequestError, match="step 9 was asked for"):
        tensorferry.load(tmp_path / "10", step=9)


@pytest.mark.parametrize("tree", [{}, None, 5, np.arange(3), {"only": "text"}])
def test_degenerate_trees(tmp_path, tree):
    tensorferry.save(tmp_path / "c", tree)
    np.testing.assert_equal(tensorferry.load(tmp_path / "c"), tree)


def test_loaded_arrays_alias_no_file_and_may_be_donated(tmp_path):
    tree = {"small": jnp.ones(64), "large": jnp.ones(1 << 20), "numpy": np.ones(4)}
    tensorferry.save(tmp_path / "c", tree)
    loaded = tensorferry.load(tmp_path / "c")
    for path in (tmp_path / "c").glob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    loaded["numpy"] += 0
    doubled = jax.jit(lambda tree: jax.tree.map(lambda a: a * 2, tree), donate_argnums=0)(loaded)
    assert all((array == 2).all() for array in doubled.values())
    assert isinstance(tree["small"], jax.Array) and (tree["large"] == 1).all()


def deleted():
    array = jnp.ones(2)
    array.delete()
    return {"w": array}


def circular():
    tree = {}
    tree["self"] = tree
    return tree


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (lambda: {"a": {"f": print}}, "Cannot save 'a/f'"),
        (lambda: {"w": np.array(["x"])}, "'w': its dtype <U1 is not supported"),
        (lambda: {"w": np.ma.array([1], mask=[True])}, "mask would be lost"),
        (lambda: {"n": 2**70}, "64 bits"),
        (deleted, "donated"),
        (circular, "levels deep"),
        (lambda: {"a/b": 1, "a": {"b": 2}}, "both named 'a/b'"),
        (lambda: {"a.b": 1, "a": {"b": 2}}, "Orbax calls both 'a.b'"),
        (lambda: {1: 1, "1": 2}, "both named '1'"),
        (lambda: {"__metadata__": 1}, "reserves the name"),
    ],
)
def test_trees_that_cannot_be_saved_write_nothing(tmp_path, tree, message):
    with pytest.raises(tensorferry.TensorferryError, match=re.escape(message)):
        tensorferry.save(tmp_path / "c", tree())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": -1}, "step must be"),
        ({"step": 1.5}, "step must be"),
        ({"step": 1, "item": "../x"}, "item must be"),
        ({"item": "params"}, "needs a step"),
        ({"metadata": {"f": print}}, "JSON object"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        tensorferry.save(tmp_path / "c", {"w": 1}, **options)


@pytest.mark.parametrize("path", ["s3://bucket/run", "s3:/bucket/run", ""])
def test_a_path_that_is_not_local_makes_no_folder(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="is not a"):
        tensorferry.save(path, {"w": 1})
    assert not list(tmp_path.iterdir())


def test_more_tensors_than_one_system_call_or_index_node_takes(tmp_path):
    import tensorstore

    tree = {f"t{n}": np.full(n % 5, n, [np.int16, np.int64, np.float32][n % 3]) for n in range(5000)}
    tensorferry.save(tmp_path / "c", tree)
    for loaded in (tensorferry.load(tmp_path / "c"), read_safetensors(tmp_path / "c")):
        assert all(np.array_equal(loaded[name], tree[name]) for name in tree)
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/c/"}).result()
    assert len(store.list().result()) == 9000
    assert store.read("t4999/0").result().value == tree["t4999"].tobytes()
    assert json.loads((tmp_path / "c/model.safetensors.index.json").read_text())["weight_map"].keys() == tree.keys()


def test_folders_that_only_look_like_steps(tmp_path):
    tensorferry.save(tmp_path, {"n": 400}, step=400)
    tensorferry.save(tmp_path / "best_500", {"n": 500})
    (tmp_path / "eval_400").mkdir()
    (tmp_path / "eval_400/scores.json").write_text("{}")
    assert tensorferry.load(tmp_path) == {"n": 400}


def test_a_replaced_item_takes_its_metadata_with_it(tmp_path):
    tensorferry.save(tmp_path, [1], step=1, metadata={"alpha": 8})
    tensorferry.save(tmp_path, [1], step=1, item="other", metadata={"run": "a"})
    tensorferry.save(tmp_path, [2], step=1, overwrite=True)
    assert tensorferry.inspect(tmp_path)["metadata"] == {"run": "a"}


def test_like_from_eval_shape_under_a_mesh(tmp_path):
    tensorferry.save(tmp_path / "c", {"w": jnp.arange(8.0)})
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        like = jax.eval_shape(lambda: {"w": jnp.zeros(8, out_sharding=P("x"))})
        loaded = tensorferry.load(tmp_path / "c", like)["w"]
        tensorferry.save(tmp_path / "again", [loaded, jnp.ones(2)])
        assert tensorferry.load(tmp_path / "again")[0].sharding == loaded.sharding
    assert loaded.sharding.spec == P("x") and loaded.tolist() == list(range(8))
