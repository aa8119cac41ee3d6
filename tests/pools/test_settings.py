"""A connection's extras, accelerators and shipped code, as people give them."""

import io
import os
import zipfile

import pytest

from tensorferry import RequestError
from tensorferry.hooks import shipping
from tensorferry.hooks.accelerators import machines_of
from tensorferry.hooks.pool_settings import PoolSettings, form_fields, parse


def test_values_as_they_are_typed():
    typed = {"kind": " SSH ", "hosts": "a, me@b:22\n\n c ", "env": '{"N": 4}', "poll_interval": "5", "cpu": 8}
    assert parse(dict.fromkeys(form_fields(), "") | typed, "It") == PoolSettings(
        kind="ssh", hosts=["a", "me@b:22", "c"], env={"N": "4"}, poll_interval=5, cpu="8"
    )
    assert parse(None, "It") == parse(dict.fromkeys(form_fields()), "It") == PoolSettings()


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ('{"kind": "ssh", "env": {"A": "sesame"}', "not a JSON object"),
        ({"env": "A=sesame"}, "env, that is not a JSON object"),
        ({"kind": "ssh", "host": "a"}, "unknown extra 'host'. Did you mean 'hosts'"),
        ({"hosts": ["a"]}, "its kind is local. Set kind to ssh"),
        ({"image": "worker"}, "Set kind to kubernetes"),
        ({"processes": -1}, "processes"),
    ],
)
def test_bad_extras_are_refused_rather_than_run_on_this_machine(extras, message):
    with pytest.raises(RequestError, match=message) as raised:
        parse(extras, "It")
    assert "sesame" not in str(raised.value)


def machines(**extras):
    return machines_of(parse({"kind": "gke", **extras}, "It"))


@pytest.mark.parametrize(
    ("extras", "label", "hosts", "chips"),
    [
        ({"accelerator": "v5e", "topology": "1x1"}, "tpu-v5-lite-podslice", 1, 1),
        ({"accelerator": "TPU v6e", "topology": "2 X 4"}, "tpu-v6e-slice", 1, 8),
        ({"accelerator": "v6e", "topology": "2x4", "accelerators_per_host": 4}, "tpu-v6e-slice", 2, 4),
        ({"accelerator": "tpu-v5p-slice", "topology": "2x2x2"}, "tpu-v5p-slice", 2, 4),
        ({"accelerator": "tpu-v4", "topology": "4x4x8"}, "tpu-v4-podslice", 32, 4),
    ],
)
def test_tpu_slices(extras, label, hosts, chips):
    found = machines(**extras)
    assert found.selectors["cloud.google.com/gke-tpu-accelerator"] == label
    assert (found.host_count, found.limits) == (hosts, {"google.com/tpu": str(chips)})


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"accelerator": "v5e"}, "needs a topology"),
        ({"accelerator": "v5e-16"}, "size goes in topology"),
        ({"accelerator": "v5e", "topology": "4x4", "processes": 3}, "do not fit"),
        ({"accelerator": "nvidia-l4", "topology": "2x2"}, "only to a TPU"),
    ],
)
def test_impossible_machines(extras, message):
    with pytest.raises(RequestError, match=message):
        machines(**extras)


def test_shipping_leaves_hidden_files_behind_and_has_a_limit(tmp_path):
    for name in ("pkg/__init__.py", "pkg/data/vocab.txt", "pkg/.env", "pkg/.git/config", "pkg/__pycache__/a.pyc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    names = zipfile.ZipFile(io.BytesIO(shipping.pack([f"{tmp_path}/pkg/"]))).namelist()
    assert names == ["pkg/__init__.py", "pkg/data/vocab.txt"]
    (tmp_path / "pkg/weights.bin").write_bytes(os.urandom(shipping.MAX_BYTES))
    with pytest.raises(RequestError, match=r"passes 600 kB.*weights\.bin"):
        shipping.pack([tmp_path / "pkg"])
    with pytest.raises(RequestError, match=r"Cannot ship the code at .*absent"):
        shipping.pack([tmp_path / "absent"])


def test_what_an_exports_functions_need_is_shipped_and_nothing_else(tmp_path):
    sources = {"model": "def f():\n    import layers.dense", "layers/dense": "from . import x", "text": "", "post": "("}
    for name, text in (sources | {"other_dag": "", "unused": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text(text)
    signature = {"function": "installed:f", "postprocessors": [{"function": "post.top", "arguments": {"a": "unused"}}]}
    fields = {"function": "model:f", "preprocessors": "text:split", "signatures": {"other_dag": signature}}
    names = zipfile.ZipFile(io.BytesIO(shipping.pack_needed(fields, [tmp_path]))).namelist()
    assert sorted(names) == sorted(f"{name}.py" for name in sources)
    assert shipping.pack_needed({"function": "installed:f"}, [tmp_path]) is None
