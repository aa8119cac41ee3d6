"""What `make airflow` runs."""

import json
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil

from tests.processes import Server, free_port, is_gone, wait_until
from tests.support import ROOT

COMMAND = [sys.executable, ROOT / "scripts/local_airflow.py"]


def test_it_has_the_examples_behind_a_login_on_loopback_and_stops_cleanly(tmp_path):
    port = free_port()
    server = Server([*COMMAND, tmp_path / "home", "--port", port], tmp_path / "log")
    try:
        wait_until(lambda: "Airflow is at" in server.output() or server.process.poll(), explain=server.output)
        processes, listening = psutil.Process(server.process.pid).children(recursive=True), set()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                listening |= {tuple(each.laddr) for each in process.net_connections() if each.status == "LISTEN"}
        assert listening == {("127.0.0.1", port)}, server.output()

        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            assert client.get("/api/v2/dags").status_code == 401
            login = {
                "username": "admin",
                "password": json.loads((tmp_path / "home/passwords.json").read_text())["admin"],
            }
            client.headers["Authorization"] = f"Bearer {client.post('/auth/token', json=login).json()['access_token']}"
            wait_until(lambda: client.get("/api/v2/dags/tensorferry_convert").is_success, interval_s=0.5)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: all(is_gone(process.pid) for process in processes), timeout_s=30)
    finally:
        server.stop()


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = subprocess.run([*COMMAND, tmp_path, "--port", port], capture_output=True, text=True)
    assert done.returncode == 1 and f"port {port}" in done.stderr and "PORT=" in done.stderr
