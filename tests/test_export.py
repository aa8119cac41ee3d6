import collections
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorferry
from tensorferry import RequestError
from tests.support import flip_byte, read_safetensors, run_python

W = np.random.default_rng(0).random((512, 512), np.float32)


def linear(tree, x, *, shift=0.0):
    return x @ tree["params"]["w"] + shift


@pytest.fixture
def source(tmp_path):
    sharded = jax.device_put(W, NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x")))
    tensorferry.save(
        tmp_path / "run",
        {"params": {"w": sharded}, "opt_state": np.zeros(9), "repeat": 2, "key": jax.random.key(1)},
        step=4,
    )
    return tmp_path / "run"


@pytest.fixture
def bundle(tmp_path, source):
    options = {
        "function": f"{__name__}:linear",
        "arguments": {"shift": 1},
        "inputs": ["f32[batch, 512]"],
        "select": "params",
    }
    result = tensorferry.export(source, tmp_path / "bundle", **options)
    assert (result["step"], result["outputs"]) == (4, "float32[batch, 512]")
    return tmp_path / "bundle"


def test_it_runs_elsewhere_on_any_batch_without_the_source_or_the_code(tmp_path, source, bundle):
    shutil.rmtree(source)
    code = """
        import sys, numpy as np, tensorferry
        model = tensorferry.load_exported(sys.argv[1])
        np.savez("out.npz", *[model(np.eye(batch, 512, dtype=np.float32)) for batch in (1, 5)])
        assert "tests.test_export" not in sys.modules
    """
    run_python(code, bundle.rename(tmp_path / "moved"), cwd=tmp_path, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    for output, batch in zip(np.load(tmp_path / "out.npz").values(), (1, 5), strict=True):
        np.testing.assert_allclose(output, W[:batch] + 1, rtol=1e-6)


def test_plain_jax_runs_it_and_the_weights_are_beside_the_program(bundle):
    program = (bundle / "program.jax_export").read_bytes()
    assert len(program) < W.nbytes / 50
    output = jax.export.deserialize(bytearray(program)).call(
        (read_safetensors(bundle)["params/w"],), np.eye(2, 512, dtype="f4")
    )
    np.testing.assert_allclose(output, W[:2] + 1, rtol=1e-6)


def test_trees_scalars_keys_casts_and_other_platforms(tmp_path, source):
    Output = collections.namedtuple("Output", "tiled noise")

    def function(tree, inputs):
        assert tree["params"]["w"].dtype == jnp.bfloat16
        return Output(jnp.tile(inputs["a"] + inputs["b"], tree["repeat"]), jax.random.normal(tree["key"]))

    shape = jax.export.symbolic_shape("n")
    inputs = [{"a": "int32[n]", "b": jax.ShapeDtypeStruct(shape, np.int32)}]
    result = tensorferry.export(
        source, tmp_path / "b", function=function, inputs=inputs, dtype="bf16", platforms=["cpu", "TPU"]
    )
    assert result["platforms"] == ["cpu", "tpu"]
    output = tensorferry.load_exported(tmp_path / "b")({"a": np.arange(2), "b": np.arange(2)})
    assert output["tiled"].tolist() == [0, 2, 0, 2] and output["noise"] == jax.random.normal(jax.random.key(1))


def test_an_input_of_the_wrong_shape(bundle):
    with pytest.raises(RequestError, match=r"takes \['float32\[batch, 512\]'\].*float32\[2, 3\]"):
        tensorferry.load_exported(bundle)(np.ones((2, 3), np.float32))


@pytest.mark.parametrize("pattern", ["program.jax_export", "export.json", "*.safetensors"])
def test_a_damaged_bundle(bundle, pattern):
    flip_byte(next(bundle.glob(pattern)), -9)
    with pytest.raises(tensorferry.CorruptCheckpointError, match="checksum"):
        tensorferry.load_exported(bundle)


def test_a_checkpoint_is_not_a_bundle(source):
    with pytest.raises(tensorferry.SourceNotFoundError, match="not an export"):
        tensorferry.load_exported(source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "no.such:module"}, "Cannot import the function 'no.such:module'"),
        ({"inputs": ["f32[batch, 7]"]}, "linear cannot be exported.*dot_general"),
        ({"inputs": ["f32(3)"]}, "must be written like"),
        ({"inputs": ["int64[b, 512]"]}, "64-bit"),
        ({"select": "opt_state"}, "KeyError: 'params'"),
        ({"platforms": ["gpu"]}, "one of cpu, cuda"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, source, options, message):
    with pytest.raises(RequestError, match=message):
        tensorferry.export(source, tmp_path / "out", **{"function": linear, "inputs": ["f32[b, 512]"]} | options)
    assert os.listdir(tmp_path) == ["run"]


def test_another_program_needs_overwrite(tmp_path, source):
    def export(shift, **options):
        return tensorferry.export(
            source, tmp_path / "b", function=linear, inputs=["f32[b, 512]"], arguments={"shift": shift}, **options
        )

    assert [export(1)["skipped"] for _ in range(2)] == [False, True]
    with pytest.raises(tensorferry.DestinationError):
        export(2)
    export(2, overwrite=True)
    assert tensorferry.load_exported(tmp_path / "b")(np.zeros((1, 512), "f4"))[0, 0] == 2


def test_the_callers_mesh_does_not_reach_the_program(tmp_path, source):
    with jax.set_mesh(Mesh(np.array(jax.devices()), ("x",))):
        tensorferry.export(source, tmp_path / "b", function=linear, inputs=["f32[b, 512]"])
    np.testing.assert_allclose(tensorferry.load_exported(tmp_path / "b")(np.eye(1, 512, dtype="f4")), W[:1], rtol=1e-6)


def test_integers_are_never_wrapped(tmp_path):
    tensorferry.save(tmp_path / "c", {"tokens_seen": np.int64(2**40), "table": np.array([2**40])})
    options = {"function": lambda tree, x: x + 1, "inputs": ["int32[n]"]}
    with pytest.raises(tensorferry.MappingError, match="'table' is int64"):
        tensorferry.export(tmp_path / "c", tmp_path / "b", **options)
    tensorferry.export(tmp_path / "c", tmp_path / "b", **options, select="tokens_seen")
    for value in np.array([2**40]), np.int64(2**40):
        with pytest.raises(tensorferry.MappingError, match="int32 cannot hold"):
            tensorferry.load_exported(tmp_path / "b")(value)
