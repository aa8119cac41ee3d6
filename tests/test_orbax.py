"""Stock Orbax reads what we write, and we read what it writes."""

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

import tensorferry
from tests.support import assert_same_bits, assert_same_tensors, flatten, read_orbax

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


@pytest.fixture
def tree():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
    values = np.random.default_rng(0).random((16, 24), np.float32)
    return {
        "sharded": jax.device_put(values, NamedSharding(mesh, P("x", "y"))),
        "layers": [{"w": jnp.array(values, jnp.bfloat16)}, {"w": jnp.array([-1, 2], jnp.int4)}],
        "odd key/with.marks ü": np.arange(5),
        "step": 7,
        "scalar": jnp.float32(2),
        "key": jax.random.key(3),
        "nothing": None,
    }


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(found) is type(wanted)
        assert getattr(found, "sharding", None) == getattr(wanted, "sharding", None)
        is_key = jax.dtypes.issubdtype(getattr(wanted, "dtype", int), jax.dtypes.prng_key)
        assert_same_bits(*(jax.random.key_data(each) if is_key else each for each in (found, wanted)))


READERS = {
    "StandardCheckpointer": lambda root, target: ocp.StandardCheckpointer().restore(root / "flat", target),
    "StandardCheckpointer on an item": lambda root, target: ocp.StandardCheckpointer().restore(
        root / "run/5/default", target
    ),
    "CheckpointManager": lambda root, target: ocp.CheckpointManager(root / "run").restore(
        None, args=None if target is None else ocp.args.StandardRestore(target)
    ),
    "v1": lambda root, target: v1.load(root / "flat", target),
    "v1 on a step": lambda root, target: v1.load(root / "run/5", target),
}


@pytest.mark.parametrize("with_target", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_orbax_restores_ours(tmp_path, tree, reader, with_target, small_io):
    tensorferry.save(tmp_path / "flat", tree)
    tensorferry.save(tmp_path / "run", tree, step=5)
    assert_same_tree(READERS[reader](tmp_path, tree if with_target else None), tree)


def test_orbax_reshards_ours_and_sees_its_metadata(tmp_path):
    values = np.random.default_rng(0).random((4104, 2053), np.float32)  # more than one zarr chunk
    tensorferry.save(tmp_path, {"w": values}, step=1, item="params", metadata={"run": "a"})
    tensorferry.save(tmp_path, {"n": 1}, step=1, item="extra")
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))
    target = ocp.args.StandardRestore({"w": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)})
    manager = ocp.CheckpointManager(tmp_path)
    restored = manager.restore(1, args=ocp.args.Composite(params=target, extra=ocp.args.StandardRestore()))
    assert restored.params["w"].sharding == sharding and restored.extra == {"n": 1}
    assert_same_bits(restored.params["w"], values)
    assert manager.metadata(1).custom_metadata == {"run": "a"}


def test_a_manager_shares_its_root_with_us(tmp_path):
    tensorferry.save(tmp_path, {"n": 1}, step=1)
    tensorferry.save(tmp_path, {"n": 2}, step=2)
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        manager.save(3, args=ocp.args.StandardSave({"n": 3}))
    assert manager.all_steps() == [2, 3]
    assert tensorferry.load(tmp_path) == {"n": 3}


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
@pytest.mark.parametrize("compress", [True, False])
def test_we_read_orbax(tmp_path, tree, ocdbt, zarr3, compress, small_io):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3, use_compression=compress)
    tree["text"] = "héllo"
    ocp.Checkpointer(handler).save(tmp_path / "theirs", tree)
    assert_same_tree(tensorferry.load(tmp_path / "theirs"), tree)
    tensorferry.convert(tmp_path / "theirs", tmp_path / "ours")
    assert_same_tree(ocp.PyTreeCheckpointer().restore(tmp_path / "ours"), tree)


def test_we_read_an_index_of_several_levels(tmp_path):
    """TensorStore shares key prefixes between levels, which our own index never does."""
    import tensorstore

    from tensorferry.readers import kvstore

    spec = {
        "driver": "ocdbt",
        "base": f"file://{tmp_path}/",
        "config": {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 8},
    }
    store = tensorstore.KvStore.open(spec).result()
    values = {f"params.layers.{n}.kernel/0.{n % 3}": str(n).encode() * (n % 9) for n in range(300)}
    with tensorstore.Transaction() as transaction:
        for key, value in values.items():
            store.with_transaction(transaction)[key] = value
    assert tensorstore.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] > 1
    assert {key: kvstore.bytes_of(value) for key, value in kvstore.list_values(tmp_path).items()} == values


@pytest.mark.parametrize(
    ("driver", "metadata"),
    [
        ("zarr", {"chunks": [4, 5], "compressor": {"id": "gzip"}}),
        ("zarr", {"chunks": [4, 5], "compressor": {"id": "zstd"}, "dimension_separator": "/"}),
        (
            "zarr3",
            {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [8, 10]}},
                "codecs": [
                    {"name": "sharding_indexed", "configuration": {"chunk_shape": [4, 5], "codecs": ["bytes", "zstd"]}}
                ],
            },
        ),
    ],
)
def test_chunks_that_overhang_the_edge(tmp_path, driver, metadata):
    import tensorstore

    from tensorferry.readers import kvstore, zarr

    values = np.random.default_rng(0).random((11, 13), np.float32)
    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/w/", "metadata": metadata}
    tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype).result().write(values).result()
    tensor = zarr.ZarrTensor("w", "w/", kvstore.list_values(tmp_path), sparse=False)
    assert_same_bits(tensor.read(((0, 11), (0, 13))), values)
    assert_same_bits(tensor.read(((3, 9), (9, 12))), values[3:9, 9:12])


def test_scalars_and_keys_survive_a_cast(tmp_path, tree):
    tensorferry.save(tmp_path / "a", tree | {"rate": 0.1})
    tensorferry.convert(tmp_path / "a", tmp_path / "b", dtype="fp16", select=["layers", "rate", "step", "sharded"])
    expected = {
        "layers": [{"w": tree["layers"][0]["w"].astype(jnp.float16)}, tree["layers"][1]],
        "rate": 0.1,
        "step": 7,
    }
    assert_same_tensors(
        read_orbax(tmp_path / "b"), flatten(expected | {"sharded": tree["sharded"].astype(jnp.float16)})
    )


@pytest.mark.parametrize("zarr3", [True, False])
def test_small_tensors_share_reads(tmp_path, monkeypatch, zarr3):
    from tensorferry.storage.local import File

    tree = {f"w{n}": values for n, values in enumerate(np.random.default_rng(0).random((200, 1000), np.float32))}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=zarr3)).save(tmp_path / "c", tree)
    calls, read = [], File.read
    monkeypatch.setattr(File, "read", lambda *arguments: calls.append(arguments) or read(*arguments))
    assert_same_tensors(tensorferry.load(tmp_path / "c"), tree)
    assert 0 < len(calls) < 40


def write_zarr(values, folder, name, ocdbt):
    import tensorstore

    base = f"file://{folder}/"
    store = {"driver": "ocdbt", "base": base, "path": f"{name}/"} if ocdbt else f"{base}{name}/"
    spec = {"driver": "zarr", "kvstore": store, "metadata": {"compressor": {"id": "zstd"}}}
    tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype).result().write(values).result()


def test_the_layout_of_orbax_0_3(tmp_path):
    """It kept all strings in the first one's folder, and began a database wherever a name had a slash."""
    write_zarr(np.arange(3), tmp_path, "w", ocdbt=True)
    write_zarr(np.arange(4), tmp_path / "layer", "attn.q", ocdbt=True)
    (tmp_path / "s").mkdir()
    (tmp_path / "s/_strings.json").write_text('{"s": "one", "t": "two"}')
    tree = {name: f"PLACEHOLDER://{name}" for name in "tsw"} | {"layer/attn": {"q": "PLACEHOLDER://layer/attn.q"}}
    (tmp_path / "checkpoint").write_bytes(msgpack.packb(tree))
    expected = {"s": "one", "t": "two", "w": np.arange(3), "layer/attn": {"q": np.arange(4)}}
    assert_same_tensors(flatten(tensorferry.load(tmp_path)), flatten(expected))


@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_single_array_with_no_tree(tmp_path, ocdbt):
    write_zarr(np.arange(3), tmp_path, "checkpoint", ocdbt)
    assert_same_tensors(tensorferry.load(tmp_path), {"checkpoint": np.arange(3)})
    write_zarr(np.arange(3), tmp_path, "another", ocdbt)
    with pytest.raises(tensorferry.CorruptCheckpointError, match="neither _METADATA nor"):
        tensorferry.load(tmp_path)
