"""Run a private Airflow with the example DAGs, on loopback only, until it is interrupted.

`airflow standalone` is not used, because its log servers listen on every interface.
"""

import argparse
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

HOST = "127.0.0.1"
DAGS = Path(__file__).resolve().parents[1] / "dags"
AIRFLOW = [sys.executable, "-P", "-m", "airflow"]
SERVERS = {
    "api-server": [],
    "dag-processor": [],
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}
STOP_S = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, help="where Airflow's database and logs go")
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()
    home, url = arguments.home.resolve(), f"http://{HOST}:{arguments.port}"
    try:
        socket.create_server((HOST, arguments.port)).close()
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {arguments.port}: {error}. Choose another with PORT=.")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (passwords := home / "passwords.json").exists():
        passwords.touch(mode=0o600)
        passwords.write_text(json.dumps({"admin": secrets.token_urlsafe(12)}))
    env = _environment(home, arguments.port, url, passwords)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print(f"Starting Airflow. Its logs are in {home}", flush=True)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        running: dict[str, subprocess.Popen[bytes]] = {}
        stack.callback(_stop, running)
        running["db"] = _start(["db", "migrate"], home, env)
        if running["db"].wait():
            sys.exit(f"{(home / 'db.log').read_text()}\nAirflow could not set up its database.")
        del running["db"]
        for name, options in SERVERS.items():
            running[name] = _start([name, *options], home, env)
        is_announced = False
        while not (ended := [name for name, process in running.items() if process.poll() is not None]):
            if not is_announced and (is_announced := _is_healthy(url)):
                print(f"Airflow is at {url}. Log in as admin, with the password in {passwords}", flush=True)
                print("Ctrl-C stops it.", flush=True)
            time.sleep(1)
        sys.exit(f"Airflow's {ended[0]} stopped. See {home / ended[0]}.log")


def _environment(home: Path, port: int, url: str, passwords: Path) -> dict[str, str]:
    """The user's own Airflow settings must not point this at a real database. Connections are kept."""
    settings = {
        "API__HOST": HOST,
        "API__PORT": port,
        "API__BASE_URL": url,
        "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "CORE__DAGS_FOLDER": DAGS,
        "CORE__LOAD_EXAMPLES": False,
        "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
        "CORE__PARALLELISM": 4,
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": passwords,
    }
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW__")}
    env.pop("AIRFLOW_CONFIG", None)
    return env | {f"AIRFLOW__{name}": str(value) for name, value in settings.items()} | {"AIRFLOW_HOME": str(home)}


def _start(command: list[str], home: Path, env: dict[str, str]) -> subprocess.Popen[bytes]:
    with (home / f"{command[0]}.log").open("wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return subprocess.Popen([*AIRFLOW, *command], env=env, cwd=home, start_new_session=True, **streams)


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/api/v2/monitor/health", timeout=5) as response:
            health = json.load(response)
    except OSError:
        return False
    return all(health[name]["status"] == "healthy" for name in ("scheduler", "triggerer", "dag_processor"))


def _stop(running: dict[str, subprocess.Popen[bytes]]) -> None:
    for process in running.values():
        process.terminate()
    deadline = time.monotonic() + STOP_S
    for process in running.values():
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
