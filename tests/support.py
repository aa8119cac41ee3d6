"""Independent readers, and other helpers that several test files use."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_same_tensors(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for name in expected:
        if tolerance:
            assert (actual[name].dtype, actual[name].shape) == (expected[name].dtype, expected[name].shape), name
            np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert_same_bits(actual[name], expected[name])


def read_safetensors(folder):
    """Every tensor of a folder, through the safetensors library."""
    import ml_dtypes  # noqa: F401 (registers bfloat16)
    from safetensors.numpy import load_file

    return {name: array for path in Path(folder).glob("*.safetensors") for name, array in load_file(path).items()}


def write_safetensors(folder, tensors, config=None):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    save_file({k: np.asarray(v, order="C") for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def restore_with_orbax(item):
    """An item's tree as NumPy arrays, through stock Orbax."""
    import jax
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(item).item_metadata.tree
    return checkpointer.restore(
        item, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    )


def read_orbax(item):
    return flatten(restore_with_orbax(item))


def flatten(tree):
    import jax

    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf) for path, leaf in pairs}


def logits(folder, adapter=None):
    """transformers' float32 logits on 16 tokens. Loading must report nothing missing and nothing unexpected."""
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model(torch.arange(3, 115, 7)[None]).logits.numpy()


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edited_base(source, folder, **changes):
    """A folder with only `source`'s config, changed."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(read_config(source) | changes))
    return folder


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x01
    path.write_bytes(data)


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, **options):
    """What a fresh interpreter prints. It must succeed."""
    done = subprocess.run(python_command(code, *arguments), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
