"""Host keys, dropped connections and hosts that vanish."""

import sys

import numpy as np
import pytest

import tensorferry
from tensorferry import StageError
from tests.pools.harness import no_retry
from tests.processes import free_port, is_gone, wait_until

pytestmark = pytest.mark.parametrize("pool", ["ssh"], indirect=True)


def test_an_unknown_or_changed_host_key_is_refused(pool):
    ports, keys = pool.servers.ports, pool.servers.keys
    for known_hosts in ([], [f"[127.0.0.1]:{ports[0]} {keys[1]}"]):
        pool.connect(known_hosts=known_hosts)
        with no_retry(f"host key of 127.0.0.1:{ports[0]} is not the expected one"):
            pool.run(pool.gated())
        assert pool.test_connection()[0] is False
    assert not pool.pids()


def test_the_host_and_its_key_may_come_from_the_ssh_connection(pool):
    connection = pool.servers.connections()["test_ssh"] | {"host": "127.0.0.1", "port": pool.servers.ports[0]}
    connection["extra"]["host_key"] = pool.servers.keys[0]
    pool.define("test_ssh", connection)
    pool.connect(hosts=[], known_hosts=[])
    assert pool.test_connection() == (True, f"1 host(s) have Tensorferry {tensorferry.__version__}.")


def test_a_refused_key_is_not_retried_and_a_host_that_is_down_is(pool):
    pool.connect(hosts=f"127.0.0.1:{free_port()}")
    with pytest.raises(StageError, match="Cannot reach"):
        pool.run(pool.gated())
    pool.connect(2)
    with no_retry("workers is 3, but the pool has 2"):
        pool.run(pool.convert("a", "b", workers=3))
    connection = pool.servers.connections()["test_ssh"]
    connection["extra"]["private_key"] = (pool.servers.folder / "host0").read_text()
    pool.define("test_ssh", connection)
    with no_retry("Authentication failed"):
        pool.run(pool.gated())


def test_the_job_outlives_a_dropped_connection(pool):
    task = pool.start(pool.gated())
    pool.wait_for_log("at the gate")
    pool.servers.stop(0)
    try:
        pool.wait_for_log("No contact")
        pool.release()
        wait_until(lambda: is_gone(pool.pids()[0]))
    finally:
        pool.servers.start(0)
    assert tensorferry.load(task.result(60)["uri"]) == {"opened": True}
    assert pool.log.count("at the gate") == 1


def test_a_host_that_stays_out_of_reach_fails_the_try_and_the_others_stop(pool):
    pool.connect(2, unreachable_after=1)
    task = pool.start(pool.gated())
    first, _ = pool.pids(2)
    pool.servers.stop(1)
    try:
        with pytest.raises(StageError, match=r"Host 1 of 2 .* out of reach for 1 s, perhaps preempted"):
            task.result(60)
        assert is_gone(first)
    finally:
        pool.servers.start(1)
    assert len(pool.servers.leftovers()) == 1  # which the next try clears away
    pool.run(pool.convert(tensorferry.save(pool.folder / "w", {"w": np.ones(2)})["uri"], pool.out), try_number=2)


def test_a_python_in_the_home_folder_and_a_talkative_shell(pool):
    (folder := pool.servers.folder / "home0/my env $x").mkdir()
    (folder / "python").write_text(f'#!/bin/sh\nprintf "Welcome"; echo "a warning" >&2; exec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    pool.connect(python="~/my env $x/python")
    works, message = pool.test_connection()
    assert works, message
