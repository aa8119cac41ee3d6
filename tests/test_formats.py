"""Checkpoints that real releases wrote, sound and broken."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest

import tensorferry
from tensorferry import CorruptCheckpointError, RequestError, SourceNotFoundError
from tests.support import run_python

GOOD = """
    flax-0.7.0-training-checkpoints flax-0.12.12-to-bytes orbax-0.2.6-aggregate orbax-0.2.6-dirs orbax-0.4.8-ocdbt
    orbax-0.4.8-ocdbt-no-metadata orbax-0.5.10-manager-prefix orbax-0.6.4-composite-linen orbax-0.6.4-dirs-zarr2
    orbax-0.6.4-dirs-zero-chunks orbax-0.6.4-zarr3-8dev orbax-0.11.5-two-process orbax-0.11.25-nnx orbax-0.12.13-dtypes
    orbax-0.12.13-leaf-kinds orbax-0.12.13-manager-8dev orbax-0.12.13-odd-keys orbax-0.12.13-v1
    orbax-0.12.13-zarr3-dirs-raw safetensors-0.3.1-single safetensors-0.4.5-sharded safetensors-0.8.0-dtypes
    safetensors-0.8.0-hf-cache
""".split()  # noqa: SIM905


@pytest.fixture
def case(fixtures, tmp_path):
    def find(name, copy=False):
        folder = fixtures / "formats" / name
        if copy:
            folder = shutil.copytree(folder, tmp_path / name, copy_function=shutil.copyfile)
            for each in (folder, *folder.rglob("*")):
                each.chmod(0o755)
        expected = json.loads((folder / "expected.json").read_text())
        return folder / expected["open"], expected

    return find


def digests(tree):
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, str):
            is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
            data = np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()
            found[jax.tree_util.keystr(path, simple=True, separator="/")] = hashlib.sha256(data).hexdigest()
    return found


@pytest.mark.parametrize("name", GOOD)
def test_names_and_bytes(tmp_path, case, name):
    source, expected = case(name)
    converted = tensorferry.convert(source, tmp_path / "c")["uri"]
    for path in (source, converted):
        found = tensorferry.inspect(path, sha256=True)
        tensors = {name: {k: each[k] for k in ("dtype", "shape", "sha256")} for name, each in found["tensors"].items()}
        assert tensors == expected["tensors"]
        assert found["other"].keys() == expected["other"].keys()
        assert all(found["other"][n].get("text", "") == each.get("value", "") for n, each in expected["other"].items())
        assert digests(tensorferry.load(path)) == {name: each["sha256"] for name, each in tensors.items()}
        assert tensorferry.verify(path)["tensors"] == len(tensors)
    assert tensorferry.inspect(source)["step"] == expected.get("step")
    assert tensorferry.diff(source, converted)["same"]
    assert tensorferry.convert(source, tmp_path / "c")["skipped"]


def test_none_needs_jax_orbax_or_flax(case):
    code = """
        import sys, tensorferry
        for path in sys.argv[1:]:
            tensorferry.inspect(path, sha256=True), tensorferry.verify(path)
        print({"jax", "orbax", "flax"} & set(sys.modules))
    """
    assert run_python(code, *(case(name)[0] for name in GOOD)).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("chunk-deleted", "'w'.*chunk w/1.0 is missing"),
        ("dotted-key-collision", "collide"),
        ("ocdbt-data-file-deleted", "'a'.*ocdbt.process_0/d/.* is missing"),
        ("safetensors-lfs-pointer", "Git LFS pointer"),
        ("safetensors-missing-shard", "model-00002-of-00003.safetensors is missing"),
        ("safetensors-truncated", "truncated: tensor 'model.norm.weight'"),
        ("unfinished-save", "no finished step"),
    ],
)
def test_broken_checkpoints(tmp_path, case, name, message):
    for read in (tensorferry.load, tensorferry.verify, lambda path: tensorferry.convert(path, tmp_path / "c")):
        with pytest.raises(tensorferry.TensorferryError, match=message):
            read(case(f"broken-{name}")[0])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("orbax-0.2.6-dirs", "params.w/0.0", "'params/w'.*chunk .* is missing"),
        ("orbax-0.2.6-dirs", "params.w/.zarray", "'params/w'.*metadata is missing"),
        ("orbax-0.4.8-ocdbt", "checkpoint", "'params/tiny' should be in its msgpack file"),
        ("orbax-0.4.8-ocdbt-no-metadata", "checkpoint", "neither _METADATA nor"),
        ("orbax-0.4.8-ocdbt-no-metadata", "manifest.ocdbt", "did not finish"),
    ],
)
def test_an_early_orbax_checkpoint_that_lost_a_file(case, name, lost, message):
    source, _ = case(name, copy=True)
    (source / lost).unlink()
    with pytest.raises(CorruptCheckpointError, match=message):
        tensorferry.verify(source)


def test_the_msgpack_file_stands_in_for_lost_metadata_and_for_its_folder(case):
    source, _ = case("orbax-0.4.8-ocdbt", copy=True)
    (source / "_METADATA").unlink()
    assert tensorferry.diff(source / "checkpoint", case("orbax-0.4.8-ocdbt")[0])["same"]
    with pytest.raises(CorruptCheckpointError, match="only part of an Orbax checkpoint"):
        tensorferry.load(shutil.copy(source / "checkpoint", source.parent / "alone"))


def test_the_hub_cache(case):
    model, expected = case("safetensors-0.8.0-hf-cache", copy=True)
    assert tensorferry.inspect(model.parent)["uri"].endswith(expected["item_path"])
    (model / "refs/main").write_text("0" * 40 + "\n")
    with pytest.raises(SourceNotFoundError, match="has not been downloaded"):
        tensorferry.inspect(model)
    (model / "refs/main").write_text("../..")
    with pytest.raises(CorruptCheckpointError, match="outside"):
        tensorferry.inspect(model)
    (model / "refs/main").unlink()
    with pytest.raises(RequestError, match="no refs/main"):
        tensorferry.inspect(model)
    shutil.rmtree(min((model / "snapshots").iterdir()))
    assert tensorferry.inspect(model)["uri"].endswith(expected["item_path"])
