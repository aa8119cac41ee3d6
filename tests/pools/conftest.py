"""The three pools."""

from types import SimpleNamespace

import pytest

from tests.pools.harness import Harness, LocalMachine
from tests.pools.sshd import SSHHosts


@pytest.fixture(scope="package")
def local_servers():
    return LocalMachine()


@pytest.fixture(scope="package")
def ssh_servers(tmp_path_factory):
    yield (hosts := SSHHosts(tmp_path_factory.mktemp("sshd")))
    hosts.close()


@pytest.fixture(scope="package")
def kubernetes_servers(tmp_path_factory):
    from tests.pools.cluster import Cluster

    yield (cluster := Cluster(tmp_path_factory.mktemp("cluster")))
    cluster.close()


@pytest.fixture
def log(monkeypatch):
    """The lines that the hook sends to the task log."""
    from tensorferry.hooks import AcceleratorPoolHook

    def record(text, *values):
        lines.append(text % values)

    lines = []
    monkeypatch.setattr(AcceleratorPoolHook, "log", SimpleNamespace(info=record, warning=record))
    return lines


@pytest.fixture(params=["local", "ssh", "kubernetes"])
def pool(request, tmp_path, monkeypatch, log):
    """Whatever the test does, no process or object may be left on the pool afterwards."""
    harness = Harness(request.param, request.getfixturevalue(f"{request.param}_servers"), tmp_path, monkeypatch, log)
    yield harness
    harness.close()
