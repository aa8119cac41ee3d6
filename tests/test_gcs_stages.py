"""The example DAG, exports and multi-process saves, with every path in a bucket."""

import json

import numpy as np
import pytest

import tensorferry
from tensorferry import DestinationError, RequestError
from tensorferry.storage.identity import Identity, acting_as
from tests.distributed import run_distributed
from tests.support import assert_same_tensors, logits, read_orbax, read_safetensors
from tests.test_example_dag import run_demo
from tests.test_split_convert import convert_on

pytest_plugins = ["tests.gcs.fixtures"]

X = np.ones((2, 3), np.float32)


def multiply(tree, x):
    return x @ tree["w"]


def test_the_example_dag_runs_from_bucket_to_bucket(gcs, llama, tmp_path):
    done = run_demo(tmp_path, "--model", gcs.upload(llama, "model"), "--output", gcs / "demo")
    assert done.returncode == 0, done.stderr
    assert "Logits of the exported program and transformers differ" in done.stdout
    assert not [name for name in gcs.names() if ".tensorferry" in name]
    output = gcs.download("demo", tmp_path / "downloaded")
    trained = read_orbax(output / "checkpoints/8/items")["params/params/token_embedder/embedding"]
    assert np.array_equal(trained, read_safetensors(output / "huggingface")["model.embed_tokens.weight"])
    assert not np.array_equal(trained, read_safetensors(llama)["model.embed_tokens.weight"])
    exported = tensorferry.load_exported(gcs / "demo/exported")(np.arange(3, 115, 7)[None])
    np.testing.assert_allclose(exported, logits(output / "huggingface"), atol=1e-4)


def test_a_bundle_is_checked_and_published_under_the_callers_identity(gcs, proxy, accounts):
    with acting_as(Identity(key=json.dumps(accounts.key("key@test")))):
        tensorferry.save(gcs / "c", {"w": 2 * X.T})
        result = tensorferry.export(gcs / "c", gcs / "out", function=multiply, inputs=["float32[n, 3]"])
        assert result["validation"]["examples"] and (tensorferry.load_exported(gcs / "out")(X) == 6).all()
    assert {each.caller for each in proxy.requests} == {"key@test"}


def test_saved_models_become_versions_in_a_bucket(gcs, proxy, tmp_path):
    tf = pytest.importorskip("tensorflow")

    def export(scale, **options):
        source = tmp_path / f"c{scale}"
        if not source.exists():
            tensorferry.save(source, {"w": scale * X.T})
        request = {"function": multiply, "inputs": ["float32[n, 3]"], "format": "saved_model", "validate": False}
        result = tensorferry.export(source, gcs / "served", **request | options)
        return result["version"], result["skipped"]

    assert [export(1, validate=True), export(1), export(2)] == [(1, False), (1, True), (2, False)]
    with pytest.raises(DestinationError, match="already holds another export"):
        export(3, version=1)
    proxy.intercept = lambda r: 403 if r.kind == "compose" and r.name == "served/1/saved_model.pb" else None
    with pytest.raises(RequestError):
        export(3, version=1, overwrite=True)
    assert "saved_model.pb" not in gcs.names("served/1")
    proxy.intercept = lambda request: None
    assert export(3, version=1, overwrite=True) == (1, True)
    assert {name.partition("/")[0] for name in gcs.names("served")} == {"1", "2", ".tensorferry-commit"}
    for version, scale in ((1, 3), (2, 2)):
        model = tf.saved_model.load(gcs.download(f"served/{version}", tmp_path / f"v{version}"))
        [(name, _)] = (serve := model.signatures["serving_default"]).structured_input_signature[1].items()
        [output] = serve(**{name: tf.constant(X)}).values()
        assert (output.numpy() == 3 * scale).all()


def test_two_processes_save_one_checkpoint(gcs, tmp_path):
    code = """
        values = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
        tensorferry.save_async(arguments[0], {"w": sharded(values, (4,), "x")}, step=3).result()
    """
    run_distributed(code, 2, 2, gcs / "run")
    assert sum(name.endswith(".safetensors") for name in gcs.names()) == 2
    assert not [name for name in gcs.names() if ".tensorferry" in name]
    expected = {"w": np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)}
    assert_same_tensors(read_orbax(gcs.download("run/3/default", tmp_path)), expected)
    assert_same_tensors(tensorferry.load(gcs / "run"), expected)


def test_two_hosts_convert_one_checkpoint(gcs, llama, tmp_path):
    tensorferry.convert(llama, gcs / "maxtext", to="maxtext")
    convert_on(2, gcs / "maxtext", gcs / "out", to="huggingface")
    assert not [name for name in gcs.names() if ".tensorferry" in name]
    np.testing.assert_allclose(logits(gcs.download("out", tmp_path / "out")), logits(llama), atol=1e-5)
