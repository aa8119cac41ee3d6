"""Processors, several signatures, meshes, and the check before the commit, on StableHLO bundles."""

import collections
import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorferry
from tensorferry import DataProcessor, JaxDataProcessor, MappingError, RequestError
from tensorferry.serving import bundle, comparison, examples, signature
from tensorferry.storage.identity import Identity, acting_as
from tests.support import ROOT, read_orbax, run_python

pytest_plugins = ["tests.gcs.fixtures"]

W = np.random.default_rng(0).random((8, 4), np.float32)
X = np.random.default_rng(1).random((6, 8), np.float32)


def linear(tree, x):
    return x @ tree["w"]


def scaled(x, *, by):
    return x * by


@pytest.fixture
def export(tmp_path):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))
    tensorferry.save(tmp_path / "run", {"w": jax.device_put(W, NamedSharding(mesh, P("data", "model"))), "b": W[0]})

    def export(**options):
        defaults = {"function": linear, "inputs": "f32[batch, 8]"}
        return tensorferry.export(tmp_path / "run", tmp_path / "out", **defaults | options)

    return export


def test_a_processor_is_prepared_once_and_composes():
    split = JaxDataProcessor(lambda x: (x[:, :2], x.sum(1)), name="split")
    for use in (lambda: split.input_signature, lambda: split.output_signature, lambda: split.function, split):
        with pytest.raises(RequestError, match="split is not prepared"):
            use()
    split.prepare(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), np.float32))
    assert signature.describe(split.output_signature) == ("float32[n, 2]", "float32[n]")
    join = JaxDataProcessor(lambda a, b: a + b[:, None]).prepare(split.output_signature)
    np.testing.assert_allclose(join.function(*split.function(X)), X[:, :2] + X.sum(1)[:, None], rtol=1e-6)
    with pytest.raises(RequestError, match=r"split is already prepared, for \['float32\[n, 8\]'\]"):
        split.prepare("f32[3, 8]")
    with pytest.raises(RequestError, match="JAX has no strings"):
        JaxDataProcessor(jnp.sin).prepare("string[n]")
    with pytest.raises(TypeError, match="abstract"):
        DataProcessor()


def test_signatures_share_the_weights_and_the_processors(tmp_path, export):
    Scores = collections.namedtuple("Scores", "logits total")

    class Best(DataProcessor):
        def trace(self, *inputs):
            def best(scores):
                return {"best": scores.logits.argmax(-1), "total": scores.total}

            return best, jax.eval_shape(best, *inputs)

    pixels = JaxDataProcessor(lambda image: image / 255).prepare(["uint8[n, 8]"])
    classify = {
        "function": lambda tree, x: Scores(x @ tree["w"], x.sum(1)),
        "preprocessors": [pixels, {"function": f"{__name__}:scaled", "arguments": {"by": -1}}],
        "postprocessors": Best(),
    }
    result = export(inputs=None, preprocessors=pixels, postprocessors=[jax.nn.relu], signatures={"classify": classify})
    assert result["signatures"]["classify"]["outputs"] == {"best": "int32[n]", "total": "float32[n]"}
    assert result["validation"]["examples"] == 4 and result["validation"]["max_difference"] < 1e-5
    model, image = tensorferry.load_exported(tmp_path / "out"), (X * 255).astype(np.uint8)
    np.testing.assert_allclose(model(image), image / 255 @ W, rtol=1e-5)
    assert model.signatures["classify"](image)["best"].tolist() == (image @ W).argmin(-1).tolist()


def narrow(x):
    return x[:, :3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessors": narrow}, r"linear cannot be exported on \['float32\[batch, 3\]'\], which narrow returns"),
        (
            {"postprocessors": JaxDataProcessor(jnp.exp).prepare("f32[b, 5]")},
            r"exp cannot .* \['float32\[batch, 4\]'\], which linear returns.*prepared for \['float32\[b, 5\]'\]",
        ),
        ({"inputs": "string[n]"}, "JAX has no strings"),
        ({"inputs": None}, "needs `inputs`"),
        ({"function": None}, "needs `function`"),
        ({"preprocessors": [3]}, "must be a DataProcessor"),
        ({"preprocessors": lambda: 3}, "must return a DataProcessor"),
        ({"signatures": {"../x": {}}}, "name must be a letter"),
        ({"signatures": {"x": {"input": []}}}, "Did you mean 'inputs'"),
        ({"signatures": {"serving_default": {}}}, "given twice"),
        ({"constraints": "length <= 4"}, "not among the inputs': 'batch'"),
        ({"constraints": "batch < 4"}, "must be written like"),
        ({"constraints": ["batch >= 9", "batch <= 4"]}, "batch"),
        ({"examples": [X[:, :3]]}, r"Example 1 .* it is \['float32\[6, 3\]'\]"),
        ({"examples": [X], "constraints": "batch <= 4"}, "Example 1 .*'batch': 6.* breaks 'batch <= 4'"),
        ({"examples": []}, "one or more calls"),
        ({"format": "onnx"}, "stablehlo or saved_model"),
        ({"version": 1}, "needs format='saved_model'"),
        ({"atol": float("nan")}, "atol must be"),
        ({"mesh": "data"}, "name each axis once"),
        ({"mesh": "model=3"}, r"'w', of shape \(8, 4\), cannot be split"),
        ({"mesh": "model=2", "shardings": {"w": "modle"}}, "modle"),
        ({"mesh": "model=2", "shardings": {"v": "model"}}, "matches nothing"),
        ({"shardings": {"w": "model"}}, "need `mesh`"),
    ],
)
def test_a_mismatch_is_reported_before_anything_is_written(tmp_path, export, options, message):
    with pytest.raises(RequestError, match=message):
        export(**options)
    assert os.listdir(tmp_path) == ["run"]


def test_more_arguments_than_jax_can_store_are_refused_before_tracing(tmp_path):
    tensorferry.save(tmp_path / "run", {"w": W, "unused": [W[0]] * (2**16 - 1)})
    with pytest.raises(RequestError, match=r"65,537 arguments.* at most 65,536"):
        tensorferry.export(tmp_path / "run", tmp_path / "out", function=pytest.fail, inputs="f32[batch, 8]")
    result = tensorferry.export(tmp_path / "run", tmp_path / "out", function=linear, inputs="f32[batch, 8]", select="w")
    assert result["tensors"] == 1


def test_a_program_that_differs_from_its_function_is_not_published(tmp_path, export):
    def drifting(tree, x):
        return linear(tree, x) + 0.25 * jax.export.is_symbolic_dim(x.shape[0])

    export(validate=False)
    with pytest.raises(MappingError, match=r"does not match its function.*largest difference is 0\.25"):
        export(function=drifting, overwrite=True)
    np.testing.assert_allclose(tensorferry.load_exported(tmp_path / "out")(X), X @ W, rtol=1e-6)
    assert export(function=drifting, overwrite=True, validate=False)["validation"] is None
    result = export(function=drifting, atol=0.3, examples=[X])  # what was written unchecked is checked now
    assert result["skipped"] and result["validation"]["max_difference"] == pytest.approx(0.25, abs=1e-5)


def test_constraints_and_platforms_that_are_absent(export):
    def head(tree, tokens, pairs):
        return jnp.log(tree["w"][: tokens.shape[1] - 5].sum() - 99) + tokens + pairs.reshape(-1, 2).sum()

    inputs, constraints = ["int32[None, length]", "f32[2*n]"], ["length >= 7", "length <= 9"]
    result = export(function=head, inputs=inputs, constraints=constraints, platforms="TPU, cuda")
    assert (result["platforms"], result["outputs"]) == (["tpu", "cuda"], "float32[batch, length]")
    assert "NaN" in result["notes"][0] and result["notes"][1] == "The program for tpu was checked on a CPU."


def test_a_kernel_that_cannot_be_checked_here(tmp_path, export):
    with pytest.raises(RequestError, match="add cpu to the platforms"):
        export(
            function=lambda tree, x: jnp.linalg.qr(x)[1] + jnp.linalg.eigh(x)[0], inputs="f32[4, 4]", platforms="cuda"
        )
    assert os.listdir(tmp_path) == ["run"]


def constrained(tree, x):
    return jax.lax.with_sharding_constraint(x @ tree["w"] + tree["b"], P(None, "model"))


def test_the_saved_sharding(tmp_path, export):
    export(function=constrained, mesh="saved")
    program = jax.export.deserialize(bytearray((tmp_path / "out/program.jax_export").read_bytes()))
    assert program.nr_devices == 8
    assert tensorferry.load(tmp_path / "out")["w"].addressable_shards[0].data.shape == (4, 1)
    np.testing.assert_array_equal(read_orbax(tmp_path / "out")["w"], W)
    output = tensorferry.load_exported(tmp_path / "out")(X)
    assert len(output.sharding.device_set) == 8
    np.testing.assert_allclose(output, X @ W + W[0], rtol=1e-6)


def test_the_command_exports_for_more_devices_than_it_has(tmp_path, export):
    (tmp_path / "mine.py").write_text(f"print('imported')\nfrom {__name__} import constrained, scaled")
    (tmp_path / "calls.json").write_text(json.dumps([[X.tolist()]]), "utf-8-sig")
    post = json.dumps({"function": "mine:scaled", "arguments": {"by": 2}})
    options = (
        "--function mine:constrained --input f32[b,8] --mesh model=2 --sharding w=model,none --examples calls.json"
    )
    command = [sys.executable, "-P", "-m", "tensorferry", "export", "run", "out", "--postprocessor", post]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    first, second = (
        subprocess.run([*command, *options.split(), *more], cwd=tmp_path, env=env, capture_output=True, text=True)
        for more in ([], ["--json", "--no-validate"])
    )
    assert "The largest difference is" in first.stdout, first.stderr
    assert json.loads(second.stdout)["skipped"]
    assert tensorferry.inspect(tmp_path / "out")["tensors"]["w"]["sharding"]["spec"][0] == "model"
    np.testing.assert_allclose(tensorferry.load_exported(tmp_path / "out")(X), 2 * (X @ W + W[0]), rtol=1e-6)


def test_too_few_devices_to_run_it(tmp_path, export):
    export(mesh=jax.sharding.AbstractMesh((16,), ("wide",)), shardings={"b": P()}, validate=False)
    with pytest.raises(RequestError, match=r"sharded over 16 devices.*JAX has 8"):
        tensorferry.load_exported(tmp_path / "out")


@pytest.mark.parametrize("change", [{"calling_convention_version": 5}, {"mlir_module_serialized": b"ML\xefR retired"}])
def test_an_expired_program(tmp_path, export, monkeypatch, change):
    serialize = jax.export.Exported.serialize
    with monkeypatch.context() as patch:
        patch.setattr(jax, "__version__", "0.4.1")
        patch.setattr(jax.export.Exported, "serialize", lambda self: serialize(dataclasses.replace(self, **change)))
        export(validate=False)
    with pytest.raises(tensorferry.CorruptCheckpointError, match=rf"JAX 0\.4\.1, and JAX {jax.__version__}.*again"):
        tensorferry.load_exported(tmp_path / "out")


def test_a_description_with_no_list_of_signatures(tmp_path, export, monkeypatch):
    fields = {"format": "stablehlo", "function": "f", "inputs": ["float32[batch, 8]"], "outputs": "float32[batch, 4]"}
    document = json.dumps(fields | {"platforms": ["cpu"], "jax_version": "0.10.2"}).encode()
    monkeypatch.setattr(bundle.Description, "encode", lambda _: document)
    export(validate=False)
    model = tensorferry.load_exported(tmp_path / "out")
    assert (list(model.signatures), model.inputs) == (["serving_default"], fields["inputs"])
    np.testing.assert_allclose(model(X), X @ W, rtol=1e-6)


def test_the_weights_are_never_held(tmp_path):
    tensorferry.save(tmp_path / "big", {"w": np.ones((20_000, 8192), np.float32)})
    code = """
        import re, sys, pathlib, jax, tensorferry
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
        before = peak()
        options = {"function": lambda tree, x: tree["w"] @ x, "inputs": "f32[8192, n]", "memory": "32MB"}
        tensorferry.export("big", "out", validate=False, **options)
        print(peak() - before)
        assert "tensorflow" not in sys.modules
    """
    assert int(run_python(code, cwd=tmp_path)) < 200_000_000


@pytest.mark.parametrize(
    ("found", "expected", "agrees"),
    [
        ([np.nan, np.inf, 1.00001], [np.nan, np.inf, 1], True),
        ([np.nan, 1], [0, 1], False),
        ([0, 1], [np.nan, 1], False),
        ([5, 1], [np.inf, 1], False),
        ([-1e30, 1.1], [-1e30, 1], False),
        ([2e-9], [1e-9], False),
        ([1, 1], [1], False),
    ],
)
def test_what_counts_as_a_match(found, expected, agrees):
    arrays = np.float32(found), np.float32(expected)
    if agrees:
        assert comparison.difference(*arrays, 1e-4, None) == pytest.approx(1e-5, rel=0.01)
    else:
        with pytest.raises(ValueError, match="the function gives"):
            comparison.difference(*arrays, 1e-4, None)


@given(st.integers(1, 300), st.integers(0, 300), st.integers(1, 9))
def test_generated_sizes_meet_their_constraints(low, room, multiple):
    constraints = [f"a >= {low}", f"a <= {low + room}", f"mod(b, {multiple}) == 0", "c >= a + 1"]
    sizes = examples._sizes({"a": 2, "b": 3, "c": 4}, constraints)
    assert low <= sizes["a"] <= low + room and sizes["b"] % multiple == 0 and sizes["c"] > sizes["a"]


def test_sparse_and_ragged_weights(tmp_path):
    import scipy.sparse
    from jax.experimental import sparse

    rows = tensorferry.Ragged(jnp.arange(3.0), jnp.array([0, 1, 3]))
    tensorferry.save(tmp_path / "c", {"w": sparse.BCOO.fromdense(W), "s": scipy.sparse.csr_array(W), "rows": rows})

    def function(tree, x):
        return x @ tree["w"] + x @ tree["s"].toarray() + tree["rows"].values.sum()

    tensorferry.export(tmp_path / "c", tmp_path / "out", function=function, inputs="f32[6, 8]")
    np.testing.assert_allclose(tensorferry.load_exported(tmp_path / "out")(X), 2 * X @ W + 3, rtol=1e-6)


def test_a_bundle_in_a_bucket_is_checked_as_the_caller(gcs, accounts, tmp_path):
    (tmp_path / "machine.json").unlink()  # leaves no default credentials
    with acting_as(Identity(key=json.dumps(accounts.key("exporter@test")))):
        tensorferry.save(gcs / "run", {"w": W})
        results = [tensorferry.export(gcs / "run", gcs / "out", function=linear, inputs="f32[n, 8]") for _ in range(2)]
        np.testing.assert_allclose(tensorferry.load_exported(gcs / "out")(X), X @ W, rtol=1e-6)
    assert [(each["skipped"], each["validation"]["examples"]) for each in results] == [(False, 2), (True, 2)]
