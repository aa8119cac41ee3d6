"""The example DAG on real Airflow, from the checkout and from installed copies."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorferry
from tests.support import ROOT, logits, read_safetensors


def run_demo(folder, *options, python=sys.executable, dags=ROOT / "dags"):
    command = [python, "-P", dags / "llama_demo/run.py", folder / "demo", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def check(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_trains_saves_converts_and_exports_twice(tmp_path):
    for _ in range(2):
        done = run_demo(tmp_path)
        assert done.returncode == 0, done.stderr
    output = tmp_path / "demo/small-llama"
    assert "step 8 on 4 devices" in done.stdout and str(output / "exported") in done.stdout
    embedding = tensorferry.inspect(output / "checkpoints")["tensors"]["params/params/token_embedder/embedding"]
    assert embedding["sharding"]["mesh_shape"] == [4]
    assert not np.array_equal(*(read_safetensors(output / name)["lm_head.weight"] for name in ("base", "huggingface")))
    exported = tensorferry.load_exported(output / "exported")(np.arange(3, 115, 7)[None])
    np.testing.assert_allclose(exported, logits(output / "huggingface"), atol=1e-4)


def test_the_demo_fails_when_the_dag_does(tmp_path):
    (tmp_path / "empty").mkdir()
    done = run_demo(tmp_path, "--model", "empty")
    assert done.returncode == 1 and "is empty" in done.stderr and "The demo failed" in done.stderr


def test_the_jax_model_agrees_with_transformers_on_what_maxtext_wrote(models):
    from llama_demo import model

    params = tensorferry.load(models / "llama3.1/maxtext-scanned")["params"]["params"]
    found = model.logits(params, np.arange(3, 115, 7)[None], model.read_config(models / "llama3.1/hf"))
    np.testing.assert_allclose(found, logits(models / "llama3.1/hf"), atol=1e-4)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_it(tmp_path, origin):
    copy = tmp_path / "copy"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    if origin == "wheel":  # built from the sdist
        check([sys.executable, "-m", "build", "--no-isolation", copy], cwd=tmp_path)
        [requirement] = (copy / "dist").glob("*.whl")
        top_level = {name.partition("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert top_level == {"tensorferry", f"tensorferry-{tensorferry.__version__}.dist-info"}
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            check(["git", *command], cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    # A new environment that borrows the dependencies from this one. A path line does not activate an editable install.
    venv.create(tmp_path / "env")
    python, [packages] = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("*/site-packages")
    check(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            packages,
            requirement,
        ],
        cwd=tmp_path,
    )
    (packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))
    dags = shutil.copytree(ROOT / "dags", tmp_path / "dags")
    shutil.rmtree(copy)

    location = check([python, "-c", "import tensorferry.provider as p; print(p.__file__)"], cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(packages)
    done = run_demo(tmp_path, python=python, dags=dags)
    assert done.returncode == 0, done.stderr
    assert "Logits of the exported program and transformers differ" in done.stdout
