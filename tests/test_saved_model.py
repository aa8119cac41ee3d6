"""SavedModels, judged by plain TensorFlow."""

import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorferry
from tensorferry import DestinationError, JaxDataProcessor, MappingError, RequestError, TfDataProcessor
from tensorferry.serving import signature
from tests.support import ROOT, flip_byte, run_python, snapshot, unavailable

W = np.random.default_rng(0).random((4, 3), np.float32)
X = np.eye(2, 4, dtype=np.float32)

PLAIN_TENSORFLOW = """
    import json, sys
    sys.modules.update(jax=None, jaxlib=None, tensorferry=None)  # importing any of them now fails
    import tensorflow as tf
    model = tf.saved_model.load(sys.argv[1])
    outputs = []
    for name, inputs in json.loads(sys.argv[2]):
        tensors = model.signatures[name](**{key: tf.constant(value) for key, value in inputs.items()})
        outputs.append({key: tensor.numpy().tolist() for key, tensor in tensors.items()})
    print(json.dumps(outputs, default=bytes.decode))
"""


@pytest.fixture(autouse=True)
def tf():
    try:
        import tensorflow
    except ImportError as error:
        unavailable(f"TensorFlow cannot be imported: {error}")
    return tensorflow


@pytest.fixture
def export(tmp_path):
    tensorferry.save(tmp_path / "run", {"w": W, "key": jax.random.key(0), "scale": 2})

    def export(**options):
        defaults = {"function": linear, "inputs": "f32[batch, 4]", "format": "SavedModel", "validate": False}
        return tensorferry.export(tmp_path / "run", tmp_path / "model", **defaults | options)

    return export


def linear(tree, x, *, shift=0):
    return x @ tree["w"] + shift


def pooled(tree, tokens, mask):
    return (tree["w"][tokens] * mask[..., None]).sum(1)


def tokenizer(tf, file, words):
    file.write_text("\n".join(words))
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(str(file), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    table = tf.lookup.StaticVocabularyTable(lines, 1)

    def tokenize(text):
        tokens = table.lookup(tf.strings.split(text))
        return tokens.to_tensor(), tf.ones_like(tokens, tf.float32).to_tensor()

    return TfDataProcessor(tokenize)


def test_the_example_dag(tmp_path):
    env = os.environ | {
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    conf = json.dumps({"output": str(tmp_path)})
    for command in (["db", "migrate"], ["dags", "test", "tensorferry_sentiment", "--conf", conf]):
        done = subprocess.run([sys.executable, "-m", "airflow", *command], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    shutil.rmtree(tmp_path / "sentiment-training")
    assert os.listdir(tmp_path / "sentiment") == ["1"]
    texts = [["A GREAT, calm trip.", "Rude crew; slow boat", "clean"], [""]]
    calls = json.dumps([("serving_default", {"text": batch}) for batch in texts])
    moved = (tmp_path / "sentiment/1").rename(tmp_path / "moved")
    reviews, empty = json.loads(run_python(PLAIN_TENSORFLOW, moved, calls))
    assert reviews["label"] == ["positive", "negative", "positive"] and min(reviews["score"]) > 0.9
    assert empty["score"] == [0.5]


def test_tables_assets_variables_and_several_signatures(tmp_path, export, tf):
    (files := tmp_path / "files").mkdir()
    (files / "suffix.txt").write_text("!")
    suffix, bias = tf.saved_model.Asset(str(files / "suffix.txt")), tf.Variable([0.0, 0.0, 9.0])

    def label(scores):
        if tf.size(scores) > 0:  # for AutoGraph
            scores += bias
        return {"label": tf.strings.as_string(tf.argmax(scores, -1)) + tf.io.read_file(suffix), "scores": scores}

    def noisy(tree, features, shift):
        return features["z"] @ tree["w"] * tree["scale"] + features["a"] + shift, jax.random.normal(tree["key"])

    result = export(
        inputs="string[n]",
        preprocessors=tokenizer(tf, files / "words.txt", ["a", "b", "c"]),
        function=pooled,
        postprocessors=TfDataProcessor(label),
        constraints="n <= 64",
        signatures={"raw": {"function": noisy, "inputs": [{"z": "f32[n, 4]", "a": "f32[]"}, "f32[3]"]}},
        platforms=["tpu", "cuda"],
        validate=True,
    )
    assert result["validation"]["max_difference"] < 1e-5
    assert (result["inputs"], result["outputs"]["label"]) == ({"text": "string[n]"}, "string[n]")
    assert sorted(os.listdir(tmp_path / "model/1/assets")) == ["suffix.txt", "words.txt"]
    shutil.rmtree(files)
    raw = {"z": X.tolist(), "a": 1.0, "shift": [0.0, 0.0, 1.0]}
    calls = json.dumps([("serving_default", {"text": ["a c", "other"]}), ("raw", raw)])
    env = os.environ | {"TF_XLA_FLAGS": "--tf_xla_call_module_disabled_checks=platform"}
    text, raw = json.loads(run_python(PLAIN_TENSORFLOW, result["uri"], calls, env=env))
    assert text["label"] == ["2!", "2!"]
    np.testing.assert_allclose(text["scores"], np.array([W[0] + W[2], W[3]]) + np.array([0, 0, 9]), rtol=1e-6)
    np.testing.assert_allclose(raw["output_0"], 2 * W[:2] + [1, 1, 2], rtol=1e-6)
    assert raw["output_1"] == pytest.approx(float(jax.random.normal(jax.random.key(0))))


def test_a_prepared_processor_composes_with_jax(tmp_path, tf):
    tokenize = tokenizer(tf, tmp_path / "words.txt", ["a", "b"]).prepare(tf.TensorSpec([None], tf.string))
    assert signature.describe(tokenize.input_signature) == ("string[batch]",)
    assert signature.describe(tokenize.output_signature) == ("int64[batch, unknown1]", "float32[batch, unknown2]")
    count = JaxDataProcessor(lambda tokens, mask: tokens.max(1) + mask.sum(1)).prepare(tokenize.output_signature)
    as_text = TfDataProcessor(lambda n: tf.strings.as_string(n, precision=0)).prepare(count.output_signature)
    assert as_text(count(*tokenize(["b a b", "a"]))).numpy().tolist() == [b"4", b"1"]


def test_unknown_sizes_stay_apart_and_integers_are_never_wrapped(export, tf):
    def numbers(left, right):
        return tuple(tf.strings.to_number(tf.strings.split(text), tf.int64).to_tensor() for text in (left, right))

    options = {"function": lambda tree, a, b: a.sum(1) - b.sum(1), "preprocessors": TfDataProcessor(numbers)}
    model = tf.saved_model.load(export(inputs=["string[n]", "string[n]"], **options)["uri"])
    serve = model.signatures["serving_default"]
    assert serve(left=tf.constant(["1 2 3"]), right=tf.constant(["4"]))["output_0"].numpy().tolist() == [2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit in int32"):
        serve(left=tf.constant([str(2**32)]), right=tf.constant(["4"]))
    with pytest.raises(RequestError, match=r"numbers fails on an example.*Give `examples`"):
        export(inputs=["string[n]", "string[n]"], validate=True, **options)


def test_declared_outputs_take_constraints(export, tf):
    processor = TfDataProcessor(lambda x: tf.boolean_mask(x, x > 0), outputs="f32[kept]")
    options = {"function": lambda tree, x: jax.lax.top_k(x, 2)[0], "constraints": "kept >= 2"}
    model = tf.saved_model.load(export(inputs="f32[n]", preprocessors=processor, **options)["uri"])
    assert model.signatures["serving_default"](tf.constant([1.0, -5, 3, 2]))["output_0"].numpy().tolist() == [3, 2]


def test_what_a_saved_model_cannot_hold(tmp_path, export, tf):
    def table(x):
        pairs = tf.lookup.KeyValueTensorInitializer([1], [1.0])
        return tf.lookup.StaticHashTable(pairs, 0.0).lookup(tf.cast(x, tf.int32))

    def reads(x):
        return x + tf.cast(tf.strings.length(tf.io.read_file(__file__)), tf.float32)

    cases = {
        r"linear cannot be exported on \['string\[batch, 4\]'\], which as_string returns": tf.strings.as_string,
        "ragged or sparse": tf.RaggedTensor.from_tensor,
        "calls Python": lambda x: tf.ensure_shape(tf.numpy_function(np.sin, [x], tf.float32), x.shape),
        "Build the table outside": table,
        "tf.saved_model.Asset": reads,
    }
    for message, function in cases.items():
        with pytest.raises(RequestError, match=message):
            export(preprocessors=TfDataProcessor(function))
    with pytest.raises(RequestError, match=r"`outputs` say float32\[n, 5\]"):
        export(preprocessors=TfDataProcessor(tf.sin, outputs="float32[n, 5]"))
    with pytest.raises(RequestError, match=r"sin is a TensorFlow processor.*format='saved_model'"):
        export(preprocessors=TfDataProcessor(tf.sin), format="stablehlo")
    with pytest.raises(RequestError, match="runs on one device"):
        export(mesh="data=2")
    assert os.listdir(tmp_path) == ["run"]


def test_the_result_gives_the_input_names_that_tensorflow_serves(export, tf):
    def total(tree, inputs):
        return sum(inputs.values())

    result = export(function=total, inputs=[dict.fromkeys(["1st", "_x", "class", "self", "IDs"], "f32[batch]")])
    served = tf.saved_model.load(result["uri"]).signatures["serving_default"].structured_input_signature[1]
    assert set(served) == set(result["inputs"]) == {"arg_1st", "arg__x", "arg_class", "arg_self", "IDs"}
    with pytest.raises(RequestError, match="both be named 'a'"):
        export(function=total, inputs=[dict.fromkeys("aA", "f32[batch]")])


def test_versions(tmp_path, export, tf):
    def version(**options):
        result = export(**options)
        return result["version"], result["skipped"]

    assert [version(), version(), version(arguments={"shift": 1})] == [(1, False), (1, True), (2, False)]
    first = snapshot(tmp_path / "model/1")
    with pytest.raises(DestinationError, match="use overwrite"):
        version(version=2)
    assert version(version=2, overwrite=True) == (2, False)
    flip_byte(next(tmp_path.glob("model/2/variables/*.data*")), 3)
    assert version() == (3, False)
    tensorferry.save(tmp_path / "run", {"w": W + 1, "key": jax.random.key(0), "scale": 2}, overwrite=True)
    assert version(overwrite=True) == (4, False)
    (tmp_path / "model/4/notes.txt").write_text("mine")
    with pytest.raises(DestinationError, match="not just a SavedModel"):
        version(version=4, overwrite=True, arguments={"shift": 1})
    assert sorted(os.listdir(tmp_path / "model")) == ["1", "2", "3", "4"] and snapshot(tmp_path / "model/1") == first
    model = tf.saved_model.load(str(tmp_path / "model/4"))
    np.testing.assert_allclose(model.signatures["serving_default"](tf.constant(X))["output_0"], W[:2] + 1, rtol=1e-6)


def test_another_vocabulary_is_another_version(tmp_path, export, tf):
    def version(words):
        processor = tokenizer(tf, tmp_path / "words.txt", words)
        return export(inputs="string[n]", preprocessors=processor, function=pooled)["version"]

    assert [version(words) for words in ("ab", "ab", "ba")] == [1, 1, 2]


def test_folders_that_are_not_for_versions(tmp_path, export):
    export()
    tensorferry.save(tmp_path / "steps", {"w": W}, step=3)
    for name, message in {"steps": "is a checkpoint", "model/1": "itself a SavedModel", "run/x": "overlaps"}.items():
        with pytest.raises(DestinationError, match=message):
            options = {"function": linear, "inputs": "f32[n, 4]", "format": "saved_model", "overwrite": True}
            tensorferry.export(tmp_path / "run", tmp_path / name, **options)
    for path in ("model", "model/1"):
        with pytest.raises(RequestError, match=r"tf\.saved_model\.load"):
            tensorferry.load_exported(tmp_path / path)


def test_no_number_appears_until_the_check_has_passed(tmp_path, export):
    seen = []

    def drifting(tree, x):
        if jax.export.is_symbolic_dim(x.shape[0]):
            return linear(tree, x)
        seen.extend(tmp_path.glob("model/*/saved_model.pb"))  # validation is running
        return linear(tree, x) + 1

    with pytest.raises(MappingError, match="serving_default/output_0 has"):
        export(function=drifting, validate=True)
    assert seen and not any(path.parent.name.isdigit() for path in seen)
    assert os.listdir(tmp_path) == ["run"]


def test_weights_are_variables_in_their_own_dtype(tmp_path, tf):
    big = np.random.default_rng(0).standard_normal((4096, 2048), np.float32)
    tensorferry.save(tmp_path / "run", {"layer one": {"w:0": big}})
    result = tensorferry.export(
        tmp_path / "run",
        tmp_path / "model",
        function=lambda tree, x: jnp.tanh(x @ tree["layer one"]["w:0"] / 64),
        inputs="bf16[n, 4096]",
        format="saved_model",
        dtype="bf16",
    )
    assert (tmp_path / "model/1/saved_model.pb").stat().st_size < 50_000
    [variable] = tf.saved_model.load(result["uri"]).weights.values()
    np.testing.assert_array_equal(variable.numpy(), big.astype(jnp.bfloat16))


def test_a_tensorflow_that_is_too_old(export, tf, monkeypatch):
    from tensorflow.compiler.tf2xla.python import xla

    monkeypatch.setattr(xla, "call_module_maximum_supported_version", lambda: 8)
    with pytest.raises(
        RequestError, match=f"JAX {jax.__version__} writes .* TensorFlow {tf.__version__} reads up to 8"
    ):
        export()


def test_without_the_extra(export, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for use in (export, lambda: TfDataProcessor(abs)):
        with pytest.raises(RequestError, match=r"pip install 'tensorferry\[tensorflow\]'"):
            use()


def test_large_weights_of_eight_bits(tmp_path, tf):
    tensorferry.save(tmp_path / "c", {"w": jnp.full(2**20, 2, jnp.float8_e4m3fn)})
    options = {"function": lambda tree, x: x * tree["w"][7].astype(x.dtype), "inputs": "f32[]", "validate": False}
    model = tf.saved_model.load(
        tensorferry.export(tmp_path / "c", tmp_path / "m", format="saved_model", **options)["uri"]
    )
    assert model.signatures["serving_default"](x=tf.constant(3.0))["output_0"] == 6
