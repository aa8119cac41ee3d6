"""The fixtures `gcs`, `proxy` and `accounts`. A test module gets them with `pytest_plugins = ["tests.gcs.fixtures"]`.

TENSORFERRY_TEST_GCS points them at another emulator (`http://host:port`) or at a real bucket (`gs://bucket/folder`).
"""

import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from tests.gcs import emulator
from tests.gcs.accounts import Accounts, loopback_tls
from tests.gcs.proxy import Proxy, serving

_CHOSEN = os.environ.get("TENSORFERRY_TEST_GCS", "")
_IS_REAL = _CHOSEN.startswith("gs://")


class Folder:
    """An empty `gs://` folder, seen through the stock client. `folder / name` is a URI."""

    def __init__(self, bucket, prefix):
        self.bucket, self.prefix = bucket, prefix

    def __truediv__(self, name):
        return f"gs://{self.bucket.name}/{self.prefix}{name}"

    def blobs(self, folder=""):
        prefix = f"{self.prefix}{folder}/" if folder else self.prefix
        return {blob.name.removeprefix(prefix): blob for blob in self.bucket.list_blobs(prefix=prefix)}

    def names(self, folder=""):
        return sorted(self.blobs(folder))

    def generations(self, folder=""):
        return {name: blob.generation for name, blob in self.blobs(folder).items()}

    def put(self, name, data=b""):
        self.bucket.blob(self.prefix + name).upload_from_string(data)

    def get(self, name):
        return self.bucket.blob(self.prefix + name).download_as_bytes()

    def delete(self, name):
        self.bucket.blob(self.prefix + name).delete()

    def upload(self, source, folder):
        files = [path for path in source.rglob("*") if path.is_file()]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda path: self.put(f"{folder}/{path.relative_to(source)}", path.read_bytes()), files))
        return self / folder

    def download(self, folder, target):
        for name in self.names(folder):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(self.get(f"{folder}/{name}"))
        return target


def stock_client(endpoint):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    client = storage.Client("test", AnonymousCredentials(), client_options={"api_endpoint": endpoint})
    client._bucket_metadata_cache = None  # whose requests in the background would outlive a test's servers
    return client


def new_bucket(endpoint):
    bucket = stock_client(endpoint).bucket(f"test-{secrets.token_hex(6)}")
    bucket.create()
    return bucket


@pytest.fixture(scope="session")
def emulator_url():
    if _IS_REAL:
        pytest.skip("this test needs an emulator")
    with nullcontext(_CHOSEN) if _CHOSEN else emulator.running() as url:
        yield url


@pytest.fixture
def proxy(emulator_url, monkeypatch):
    """What the product talks to, in this process and its children. The `gcs` fixture's own requests go around it."""
    from tensorferry.storage.gcs import faults

    monkeypatch.setattr(faults, "FIRST_WAIT_SECONDS", 0.005)
    with serving(Proxy(emulator_url)) as served:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", served.url)
        yield served


@pytest.fixture
def gcs(request):
    if _IS_REAL:
        from google.cloud import storage

        name, _, parent = _CHOSEN.removeprefix("gs://").partition("/")
        folder = Folder(storage.Client(None).bucket(name), f"{parent.strip('/')}/{secrets.token_hex(6)}/".lstrip("/"))
        yield folder
        folder.bucket.delete_blobs(list(folder.blobs().values()))
        return
    side_door = Proxy(request.getfixturevalue("emulator_url"))
    side_door.service = request.getfixturevalue("proxy").service
    with serving(side_door):
        folder = Folder(new_bucket(side_door.url), "")
        yield folder
        for blob in folder.blobs().values():
            if (blob.size or 0) > 100_000:  # the emulator holds it in memory
                folder.bucket.delete_blobs([blob], on_error=lambda _: None)


@pytest.fixture
def accounts(proxy, tmp_path, monkeypatch):
    """Makes `proxy` demand tokens. The machine's own identity is machine@test, and `accounts.key` makes others."""
    with serving(Accounts(), loopback_tls(tmp_path / "loopback.pem")) as served:
        (tmp_path / "machine.json").write_text(json.dumps(served.key("machine@test")))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "machine.json"))
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS", served.url)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "loopback.pem"))
        proxy.accounts = served
        yield served
