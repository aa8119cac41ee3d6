"""Saves by several real processes."""

import hashlib
import json
import math
import shutil
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorferry
from tensorferry import CorruptCheckpointError, boxes
from tensorferry.serializer import shares
from tensorferry.tensor import Tensor
from tests.distributed import run_distributed
from tests.strategies import ix, mesh_shardings, selectors
from tests.support import assert_same_bits, assert_same_tensors, flatten, flip_byte, read_orbax, read_safetensors

VALUES = """
import ml_dtypes
rng = np.random.default_rng(0)
values = {
    "rows": rng.normal(size=(3000, 1200)).astype(np.float32),
    "columns": rng.normal(size=(24, 36, 12)).astype(ml_dtypes.bfloat16),
    "partly": rng.integers(0, 99, (120, 24)).astype(np.int8),
    "replicated": rng.normal(size=(1200, 1200)).astype(np.float32),
    "local": np.arange(24, dtype=np.int32),
}
"""
exec(VALUES, namespace := {"np": np})
values = namespace["values"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("three") / "run"
    code = """
tree = {
    "rows": sharded(values["rows"], (3, 2), ("x", "y")),
    "columns": sharded(values["columns"], (3, 2), "y", None, "x"),
    "partly": sharded(values["partly"], (3, 2), "y"),
    "replicated": sharded(values["replicated"], (3, 2)),
    "local": values["local"],
}
print(tensorferry.save(arguments[0], tree, step=1, metadata={"by": index}))
extras = {"step": 7, "name": "x", "empty": sharded(np.zeros((6, 0), np.float32), (6,), "x")}
extras["keys"] = jax.random.wrap_key_data(sharded(np.arange(12, dtype=np.uint32).reshape(6, 2), (6,), "x"))
tensorferry.save_async(arguments[0], extras, step=1, item="extras")
"""
    results = run_distributed(VALUES + code, 3, 2, root)
    assert len(set(results)) == 1 and "'tensors': 5" in results[0]
    return root / "1" / "default"


def test_each_byte_is_written_once_and_the_work_is_balanced(saved):
    entries = read_safetensors(saved)
    assert sum(each.nbytes for each in entries.values()) == sum(each.nbytes for each in values.values())
    assert_same_bits(entries["rows@500,0"], values["rows"][500:1000])
    assert "rows" not in entries and not (saved / "model.safetensors.index.json").exists()
    sizes = [path.stat().st_size for path in saved.glob("*.safetensors")]
    assert len(sizes) == 3 and max(sizes) < 1.1 * min(sizes)
    assert json.loads((saved / "tensorferry.json").read_text())["metadata"] == {"by": 0}


@pytest.mark.parametrize("loader", ["direct", "safetensors"])
def test_one_process_reads_it(saved, loader):
    assert_same_tensors(flatten(tensorferry.load(saved, loader=loader)), values)
    extras = tensorferry.load(saved.parent, item="extras", loader=loader)
    assert jax.random.key_data(extras.pop("keys")).ravel().tolist() == list(range(12))
    assert extras.pop("empty").shape == (6, 0) and extras == {"step": 7, "name": "x"}


def test_stock_orbax_restores_it_on_another_mesh(saved):
    import orbax.checkpoint as ocp

    assert_same_tensors(read_orbax(saved), values)
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(4, 2), ("a", "b")), P("a"))
    like = {name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding) for name, each in values.items()}
    assert_same_tensors(flatten(ocp.StandardCheckpointer().restore(saved, like)), values)


def test_two_processes_restore_it_and_read_only_their_own_shards(saved):
    code = """
import orbax.checkpoint as ocp
from tensorferry.storage.local import File
like = {name: sharded(np.zeros_like(each), (4,), "x") for name, each in values.items()}
read_into, sizes = File.read_into, []
File.read_into = lambda self, arrays, at: sizes.extend(a.nbytes for a in arrays) or read_into(self, arrays, at)
for tree in tensorferry.load(arguments[0], like), ocp.StandardCheckpointer().restore(arguments[0], like):
    for name, array in tree.items():
        assert array.sharding == like[name].sharding
        assert all((np.asarray(shard.data) == values[name][shard.index]).all() for shard in array.addressable_shards)
print(sum(sizes) / sum(each.nbytes for each in values.values()))
assert (np.asarray(tensorferry.load(arguments[0])["rows"]) == values["rows"]).all()
"""
    assert all(0.49 < float(share) < 0.53 for share in run_distributed(VALUES + code, 2, 2, saved))


@settings(max_examples=30)
@given(st.data())
def test_any_selection_of_shards_onto_any_sharding(saved, data):
    name = data.draw(st.sampled_from(["rows", "columns", "partly"]))
    chosen = data.draw(selectors(values[name].shape))
    expected = values[name][ix(chosen, values[name].shape)]
    like = jax.ShapeDtypeStruct(expected.shape, expected.dtype, sharding=data.draw(mesh_shardings(expected.shape)))
    assert_same_bits(tensorferry.load(saved, {name: like}, select={name: chosen})[name], expected)


@pytest.mark.parametrize("memory", ["16MB", "1GB"])
def test_convert_makes_whole_entries(saved, tmp_path, memory):
    tensorferry.convert(saved, tmp_path / "c", memory=memory)
    assert_same_tensors(read_safetensors(tmp_path / "c"), values)
    assert tensorferry.diff(saved, tmp_path / "c", memory=memory)["same"]
    assert tensorferry.inspect(saved, sha256=True)["tensors"]["columns"]["sha256"] == sha256(values["columns"])


def sha256(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def test_a_damaged_shard_is_found(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "c")
    flip_byte(tmp_path / "c" / "model-00003-of-00003.safetensors", 500_000)
    with pytest.raises(CorruptCheckpointError, match=r"@\d+,0' in .*00003-of.*checksum"):
        tensorferry.verify(tmp_path / "c")


def test_an_error_in_one_process_reaches_all_and_the_next_save_works(tmp_path):
    code = """
        from tensorferry.serializer import data_files
        path, w = arguments[0], sharded(np.arange(4.0, dtype=np.float32), (2,), "x")
        print(error_of(lambda: tensorferry.save(path, {"w": w, "seed": index})))
        print(error_of(lambda: tensorferry.save(f"{path}{index}", {"w": w})))
        print(error_of(lambda: tensorferry.save(path, {"w": w, "odd": object() if index else 1})))
        write = data_files.write
        def full(*_, **__):
            raise OSError(28, "No space left on device")
        for victim in range(2):
            data_files.write = full if index == victim else write
            print(error_of(tensorferry.save_async(path, {"w": w}).result))
        data_files.write = write
        assert not os.path.exists(path)
        tensorferry.save(path, {"lr": 0.1}, all_processes=True)
        print(error_of(lambda: tensorferry.save(path, {"w": w})))
        tensorferry.save(path, {"w": w}, overwrite=True)
        if index == 1:
            tensorferry.save(path + "-alone", {"own": np.ones(2)})
    """
    expected = [
        "RequestError: .*differ in 'seed'",
        "RequestError: .*Give all one path",
        "RequestError: .*Cannot save 'odd'",
        *["StorageError: .*No space left"] * 2,
        "DestinationError: .*already exists",
    ]
    for output in run_distributed(code, 2, 1, tmp_path / "c"):
        pytest.LineMatcher(output.splitlines()).re_match_lines(expected, consecutive=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c", "c-alone"]
    assert read_orbax(tmp_path / "c")["w"].tolist() == [0, 1, 2, 3]


def test_meshes_that_leave_processes_out(tmp_path):
    code = """
        values = np.arange(8, dtype=np.float32)
        def on(start, stop, *spec):
            sharding = NamedSharding(Mesh(np.array(jax.devices()[start:stop]), "x"), P(*spec))
            return jax.make_array_from_callback((8,), sharding, lambda where: values[where], values.dtype)
        tree = {"first": on(0, 2, "x"), "second": on(2, 3), "rest": on(2, 6, "x"), "copies": on(2, 6)}
        tensorferry.save(arguments[0], tree)
        for loader in "direct", "safetensors":
            for name, array in tensorferry.load(arguments[0], tree, loader=loader).items():
                assert array.sharding == tree[name].sharding
                assert all((np.asarray(shard.data) == values[shard.index]).all() for shard in array.addressable_shards)
    """
    run_distributed(code, 3, 2, tmp_path / "c")
    expected = dict.fromkeys(["first", "second", "rest", "copies"], np.arange(8, dtype=np.float32))
    assert_same_tensors(read_orbax(tmp_path / "c"), expected)


def test_shutting_jax_down_during_a_save_is_named_as_the_cause(tmp_path):
    code = """
        import threading
        from tensorferry.schema import replicas
        go, own_parts = threading.Event(), replicas.own_parts
        replicas.own_parts = lambda *given: go.wait() and own_parts(*given)
        pending = tensorferry.save_async(arguments[0], sharded(np.ones(2, np.float32), (2,), "x"), timeout=20)
        jax.distributed.shutdown()
        go.set()
        print(error_of(pending.result))
    """
    assert all("was shut down during the save" in output for output in run_distributed(code, 2, 1, tmp_path / "c"))


def test_a_copy_on_each_accelerator_is_compared_under_the_callers_mesh(tmp_path):
    code = """
        from tensorferry.schema import dense
        dense._is_on_cpu = lambda _: False
        tree = {"w": sharded(np.ones(2, np.float32), (2,), "x"), "own": jax.numpy.ones(2_000_000)}
        with jax.set_mesh(tree["w"].sharding.mesh):
            tensorferry.save(arguments[0], tree)
    """
    run_distributed(code, 2, 1, tmp_path / "c")
    assert read_orbax(tmp_path / "c")["own"].sum() == 2_000_000


def test_if_one_dies_the_others_fail_and_nothing_is_published(tmp_path):
    code = """
        import time
        from tensorferry.serializer import data_files
        w = sharded(np.arange(6.0, dtype=np.float32), (3,), "x")
        tensorferry.save(arguments[0], {"w": w}, step=1)
        if index == 2:
            data_files.write = lambda *_, **__: os.kill(os.getpid(), 9)
        print(error_of(lambda: tensorferry.save(arguments[0], {"w": w}, step=2, timeout=4)), flush=True)
        time.sleep(0 if index else 1)  # JAX ends any process that outlives the first
        os._exit(0)
    """
    outputs = run_distributed(code, 3, 1, tmp_path, statuses=[0, 0, -9])
    assert all(output.startswith("StageError: Process 2 of 3 ") for output in outputs[:2])
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


@given(st.lists(st.tuples(st.integers(1, 64), st.sampled_from([1, 2, 4, 8])), min_size=1, max_size=30))
def test_shares_cover_every_tensor_once_and_evenly(specs):
    tensors = [Tensor(np.dtype("f4"), (8 * size, 2**20)) for size, _ in specs]
    holders = [
        {
            tuple(range(n, 8, ways)): [box]
            for n, box in enumerate(boxes.tiles(boxes.whole(tensor.shape), (tensor.shape[0] // ways, 2**20)))
        }
        for tensor, (_, ways) in zip(tensors, specs, strict=True)
    ]
    divided, covered = shares.of_held(tensors, holders, 8), Counter()
    for host, parts in enumerate(divided):
        for number, box in parts:
            [held] = next(shards for hosts, shards in holders[number].items() if host in hosts)
            assert boxes.intersect(box, held) == box
            covered[number] += boxes.volume(box)
    assert covered == {number: math.prod(tensor.shape) for number, tensor in enumerate(tensors)}
    loads = [sum(boxes.volume(box) for _, box in parts) for parts in divided]
    assert max(loads) <= 1.1 * sum(loads) / 8
