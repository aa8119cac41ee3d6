import json
import shutil

import numpy as np
import pytest

import tensorferry
from tests.gcs.fixtures import accounts, emulator_url, gcs, proxy  # noqa: F401


class Disk:
    """The part of `tests.gcs.fixtures.Folder` that these tests use, for a local folder."""

    def __init__(self, folder):
        self.folder = folder

    def __truediv__(self, name):
        return str(self.folder / name)

    def names(self, folder=""):
        root = self.folder / folder
        return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())

    def put(self, name, data=b""):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def get(self, name):
        return (self.folder / name).read_bytes()

    def delete(self, name):
        (self.folder / name).unlink()

    def upload(self, source, folder):
        return str(shutil.copytree(source, self.folder / folder, dirs_exist_ok=True))


@pytest.fixture(params=["disk", "gcs"])
def store(request, tmp_path):
    return request.getfixturevalue("gcs") if request.param == "gcs" else Disk(tmp_path / "store")


def save_steps(root, *steps):
    for step in steps:
        tensorferry.save(root, {"w": np.full(4, step, np.float32)}, step=step)


def unfinish(store, step):
    """As Orbax leaves a step that it writes in place, before the commit."""
    store.delete(f"{step}/commit_success.txt")
    metadata = json.loads(store.get(f"{step}/_CHECKPOINT_METADATA")) | {"commit_timestamp_nsecs": None}
    store.put(f"{step}/_CHECKPOINT_METADATA", json.dumps(metadata).encode())


def data_file(store, folder):
    return f"{folder}/" + next(name for name in store.names(folder) if name.endswith(".safetensors"))


def entries(store, folder):
    return {name.partition("/")[0] for name in store.names(folder)}
