"""Peak memory, measured in fresh processes on arrays several times the budget."""

import gc
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest

import tensorferry
from benchmarks import models
from tensorferry import machine
from tests.support import run_python

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="peak memory is read from Linux's /proc")

PEAK = """
        import json, re, sys
        def peak_bytes():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def digests(path):
    return {name: each["sha256"] for name, each in tensorferry.inspect(path, sha256=True)["tensors"].items()}


def test_stacked_arrays_far_larger_than_the_budget(tmp_path):
    config = models.CONFIGS["qwen3-0.6b"] | {
        "num_hidden_layers": 12,
        "hidden_size": 512,
        "intermediate_size": 8192,
        "vocab_size": 999,
    }
    models.write(config, tmp_path / "hf")  # three stacked arrays of 100 MB each
    code = """
        import tensorferry.stages.convert, tensorstore
        before = peak_bytes()
        options = {"to": sys.argv[3], "base": sys.argv[4], "memory": "32MB"}
        plan = tensorferry.convert(*sys.argv[1:3], **options, dry_run=True)["plan"]
        tensorferry.convert(*sys.argv[1:3], **options)
        print(json.dumps([plan["scratch_bytes"], peak_bytes() - before, peak_bytes(), plan["peak_memory_bytes"]]))
    """

    def convert(source, destination, to):
        scratch, growth, peak, promised = json.loads(
            run_python(PEAK + code, tmp_path / source, tmp_path / destination, to, tmp_path / "hf")
        )
        assert scratch > 100e6 and growth < 80e6 and peak <= promised <= 282e6

    convert("hf", "ours", "maxtext")
    # Orbax stores an array from one device as a single compressed chunk.
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs", tensorferry.load(tmp_path / "ours"))
    for source in ("ours", "theirs"):
        convert(source, f"back-from-{source}", "huggingface")
        assert digests(tmp_path / f"back-from-{source}") == digests(tmp_path / "hf")


@pytest.mark.parametrize("spec", ["None", "jax.P()", "jax.P('x')", "jax.P(None, 'x')"])
def test_save_and_load_need_little_beyond_the_arrays(tmp_path, spec):
    code = f"""
        import jax, jax.numpy as jnp, tensorferry.stages.load, tensorferry.stages.save
        sharding = {spec} is not None and jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), {spec})
        tree = jax.block_until_ready([jnp.ones((8192, 8192), device=sharding or None)])
        before = peak_bytes()
        tensorferry.save(sys.argv[1], tree)
        saved = peak_bytes()
        loaded = tensorferry.load(sys.argv[1])
        print(json.dumps([saved - before, peak_bytes() - before - tree[0].nbytes]))
    """
    assert max(json.loads(run_python(PEAK + code, tmp_path / "c"))) < 80e6


def test_scratch_in_memory_is_refused(tmp_path, llama, small_io):
    with pytest.raises(tensorferry.RequestError, match="held in memory"):
        tensorferry.convert(llama, tmp_path / "out", to="maxtext", memory=3000, scratch="/dev/shm")


def test_space_is_checked_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"total": 10**6, "free": 1000}))
    with pytest.raises(tensorferry.StorageError, match="has 1 kB free, but the checkpoint needs 8 kB"):
        tensorferry.save(tmp_path / "c", np.zeros(1000))


def test_the_default_budget_follows_the_cgroup(tmp_path):
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text("400000000\n")
    assert machine.usable_memory_bytes(tmp_path) == 400_000_000


def test_a_loaded_array_outlives_its_neighbours_and_does_not_hold_their_memory(tmp_path):
    tensorferry.save(tmp_path / "c", [np.full(5_000_001, n, np.float32) for n in range(1, 9)] + [jnp.ones(5_000_001)])
    loaded = tensorferry.load(tmp_path / "c")
    before, view, on_device = psutil.Process().memory_info().rss, loaded[3][1:].reshape(2, -1).T, loaded[8]
    del loaded
    gc.collect()
    assert before - psutil.Process().memory_info().rss > 130e6
    assert (view == 4).all() and (on_device == 1).all()


def test_many_small_tensors_are_not_kept(tmp_path):
    """The cycle collector is paused during a conversion, so one reference cycle around a batch would hold them all."""
    tensorferry.save(tmp_path / "c", [np.zeros(15_000, np.float32)] * 4000)
    code = """
        import tensorferry.stages.convert
        before = peak_bytes()
        tensorferry.convert(*sys.argv[1:], dtype="bf16", memory="32MB")
        print(peak_bytes() - before)
    """
    assert int(run_python(PEAK + code, tmp_path / "c", tmp_path / "out")) < 100e6
