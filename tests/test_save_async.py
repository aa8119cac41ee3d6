"""Saving in the background, and the accelerator path, which runs here on CPU devices."""

import subprocess
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry
from tensorferry import DestinationError, machine
from tensorferry.schema import dense, pytree, snapshot
from tensorferry.serializer import data_files
from tests.strategies import mesh_shardings
from tests.support import assert_same_bits, assert_same_tensors, python_command, read_orbax, read_safetensors


@pytest.fixture
def held_back(monkeypatch):
    """No data is written until this is set."""
    go, write = threading.Event(), data_files.write
    monkeypatch.setattr(data_files, "write", lambda *arguments, **options: go.wait() and write(*arguments, **options))
    yield go
    go.set()


@pytest.fixture
def as_accelerators(monkeypatch):
    monkeypatch.setattr(dense, "_is_on_cpu", lambda _: False)
    dense._placement.cache_clear()
    yield
    dense._placement.cache_clear()


@pytest.mark.parametrize("room_bytes", [None, 0, 5000, 10**9])
def test_the_caller_may_donate_and_overwrite_at_once(tmp_path, request, monkeypatch, held_back, room_bytes):
    if room_bytes is not None:
        request.getfixturevalue("as_accelerators")
        monkeypatch.setattr(snapshot, "spare_bytes", lambda _: room_bytes)
    tree = {"a": jnp.arange(1000.0), "b": jnp.arange(1000), "numpy": np.arange(5), "key": jax.random.key(3)}
    metadata = {"losses": [1]}
    handle = tensorferry.save_async(tmp_path / "c", tree, metadata=metadata)
    jax.block_until_ready(jax.jit(lambda a: a * 0 - 1, donate_argnums=0)(tree["a"]))
    tree["b"].delete()
    tree["key"].delete()
    tree["numpy"][:] = -1
    metadata["losses"].append(2)
    with pytest.raises(TimeoutError):
        handle.result(0.01)
    assert not handle.done() and not (tmp_path / "c").exists()
    held_back.set()
    assert handle.result()["tensors"] == 4
    expected = {"a": jnp.arange(1000.0), "b": jnp.arange(1000), "numpy": np.arange(5), "key": np.uint32([0, 3])}
    assert_same_tensors(read_safetensors(tmp_path / "c"), expected)
    assert tensorferry.inspect(tmp_path / "c")["metadata"] == {"losses": [1]}


def test_a_copy_takes_only_the_room_that_the_device_has(as_accelerators, monkeypatch):
    stats = {"bytes_limit": 100_000, "peak_bytes_in_use": 82_000, "bytes_in_use": 1}
    assert snapshot.spare_bytes(SimpleNamespace(memory_stats=lambda: stats)) == 9000
    assert snapshot.spare_bytes(SimpleNamespace(memory_stats=lambda: None)) == 0
    monkeypatch.setattr(snapshot, "spare_bytes", lambda _: 9000)
    leaves = pytree.flatten([jnp.ones(1000) for _ in range(5)])
    assert snapshot.take(leaves)
    shards = [shard for leaf in leaves.values() for shard in leaf.tensor.shards.values()]
    assert [isinstance(shard, jax.Array) for shard in shards] == [True, True, False, False, False]


def test_with_no_room_anywhere_it_saves_before_it_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 1000)
    assert tensorferry.save_async(tmp_path / "c", {"w": np.ones(1000)}).done()
    assert read_orbax(tmp_path / "c")["w"].sum() == 1000


@settings(max_examples=12)
@given(st.data())
def test_pieces_of_any_sharding_go_through_pinned_memory(tmp_path_factory, as_accelerators, small_io, data):
    shape = data.draw(st.sampled_from([(), (6,), (40, 24), (4, 6, 50)]))
    values, path = np.random.default_rng(0).normal(size=shape).astype(jnp.bfloat16), tmp_path_factory.mktemp("p") / "c"
    array, device_put, pieces = jax.device_put(values, data.draw(mesh_shardings(shape))), jax.device_put, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_put", lambda *a, **k: pieces.append(piece := device_put(*a, **k)) or piece)
        tensorferry.save(path, {"w": array})
    assert_same_bits(read_safetensors(path)["w"], values)
    assert {piece.sharding.memory_kind for piece in pieces} == {"pinned_host"}
    assert sum(piece.nbytes for piece in pieces) == values.nbytes and max(piece.nbytes for piece in pieces) <= 1024


def test_an_error_surfaces_at_the_result_or_else_at_the_next_save(tmp_path):
    tensorferry.save(tmp_path / "taken", 1)
    with pytest.raises(DestinationError):
        tensorferry.save_async(tmp_path / "taken", 2).result()
    for save in (tensorferry.save, tensorferry.save_async):
        tensorferry.save_async(tmp_path / "taken", 2)
        with pytest.raises(DestinationError, match="earlier save_async"):
            save(tmp_path / "free", 3)
    tensorferry.save(tmp_path / "free", 4)
    assert tensorferry.load(tmp_path / "free") == 4


def test_a_pending_save_finishes_before_exit_and_its_failure_fails_the_program(tmp_path):
    code = """
        import atexit, sys, time, numpy, tensorferry
        from tensorferry.stages import save
        publish = save.publish
        save.publish = lambda *arguments, **options: time.sleep(0.5) or publish(*arguments, **options)
        atexit.register(print, "other handlers ran")
        tensorferry.save_async(sys.argv[1], {"w": numpy.ones(5)})
    """
    first, second = (subprocess.run(python_command(code, tmp_path / "c"), capture_output=True, text=True) for _ in "12")
    assert first.returncode == 0 and read_safetensors(tmp_path / "c")["w"].sum() == 5
    assert (second.returncode, second.stdout) == (1, "other handlers ran\n") and "already exists" in second.stderr


def test_a_pending_save_finishes_though_python_starts_no_more_threads(tmp_path, monkeypatch, held_back):
    """As Python 3.12.0 to 3.12.2 do once the main thread has ended."""

    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    handle = tensorferry.save_async(tmp_path / "c", {"w": np.ones(5_000_000)})
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        held_back.set()
        handle.result(60)
    assert read_safetensors(tmp_path / "c")["w"].sum() == 5_000_000
