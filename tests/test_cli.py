import hashlib
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import tensorferry
from tests.support import read_safetensors

COMMAND = [sys.executable, "-m", "tensorferry"]


def cli(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_inspect(tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensorferry.save(tmp_path, {"a": {"w": values}, "\x1b[2J": "text"}, step=3)
    described = json.loads(cli("inspect", tmp_path, "--json", "--sha256").stdout)
    assert (described["format"], described["step"], described["item"]) == ("tensorferry", 3, "default")
    expected = {"dtype": "float32", "shape": [2, 3], "sha256": hashlib.sha256(values.tobytes()).hexdigest()}
    assert described["tensors"]["a/w"].items() >= expected.items()
    text = cli("inspect", tmp_path).stdout
    assert ["a/w", "float32", "(2,", "3)", "24", "B"] in [line.split() for line in text.splitlines()]
    assert "\x1b" not in text


def test_convert(tmp_path, llama):
    arguments = ["convert", llama, tmp_path / "out dir", "--to", "maxtext", "--dtype", "BF16", "--memory", "2 GiB"]
    plan = cli(*arguments, "--dry-run").stdout
    assert all(
        part in plan
        for part in ("from model.layers.0.mlp.up_proj.weight and 2 more", "Read:", "Write:", "Peak memory:")
    )
    done = cli(*arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        read_safetensors(json.loads(done.stdout)["uri"])["params/params/token_embedder/embedding"].dtype == "bfloat16"
    )
    assert "Already up to date" in cli(*arguments).stdout


def test_select_rename_and_mapping(tmp_path, llama):
    cli(
        "convert",
        llama,
        tmp_path / "a",
        "--select",
        "lm_*",
        "--select",
        "*.norm.*",
        "--rename",
        "lm_head.weight=head/w",
    )
    assert read_safetensors(tmp_path / "a").keys() == {"head/w", "model.norm.weight"}
    rule = {"huggingface": "lm_head.weight", "name": "head", "axes": "vocab hidden"}
    (tmp_path / "table.json").write_text(json.dumps({"extends": "llama", "rules": [rule]}))
    cli("convert", llama, tmp_path / "b", "--to", "tunix", "--mapping", tmp_path / "table.json")
    assert "head/value" in read_safetensors(tmp_path / "b/0/model_params")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["inspect", "nowhere"], 1, "does not exist"),
        (["convert", "nowhere"], 2, "DESTINATION"),
        (["convert", "a", "b", "--to", "onnx"], 2, "must be one of"),
        (["convert", "a", "b", "--rename", "x"], 2, "OLD=NEW"),
        ([], 2, "COMMAND"),
    ],
)
def test_failures(arguments, status, message):
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_terminal_gets_a_progress_bar(tmp_path, llama):
    ours, theirs = pty.openpty()
    command, env = (
        [*COMMAND, "convert", llama, tmp_path / "out", "--json"],
        os.environ | {"TERM": "xterm", "COLUMNS": "100"},
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                drawn += data
        assert json.loads(process.stdout.read())["bytes"] == 685_824
    assert b"Converting" in drawn and b"685.8/685.8 kB" in drawn
