"""Functions for the pool's worker to call."""

import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def describe(**arguments):
    print("from Python")
    os.write(1, b'{"result": "from C, not an event"}\nbad bytes \xff\n')
    return {"pid": os.getpid(), "flavour": os.environ.get("FLAVOUR", ""), **arguments}


def count_calls(file):
    with open(file, "a") as calls:
        calls.write("x")
    return {"calls": len(Path(file).read_text())}


def fail():
    raise ZeroDivisionError("the loss diverged")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang(file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    Path(f"{file}.part").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{file}.part", file)
    print("hanging")
    time.sleep(300)


def leave_a_child():
    return {"child": subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid}


def gated(folder, failing_host=None):
    """Say that it runs, and wait until the test lets it end."""
    index = int(os.environ["TENSORFERRY_HOST_INDEX"])
    Path(folder, f"{index}.{os.getpid()}").touch()
    print("at the gate")
    while not Path(folder, "go").exists() or failing_host not in (None, index):
        time.sleep(0.05)
    if failing_host == index:
        fail()
    return {"opened": True}


def sharded():
    """Each host makes only its own rows, and the total needs a collective."""
    import jax
    import numpy as np

    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    weights = jax.make_array_from_callback((8, 3), rows, lambda box: np.arange(24, dtype="float32").reshape(8, 3)[box])
    return {"weights": weights, "total": jax.jit(lambda x: x.sum())(weights), "hosts": jax.process_count()}


def digest_of_secrets():
    from tensorferry.storage import identity

    secrets = [identity.current().key, *identity.current().impersonation_chain, os.environ["PASSPHRASE"]]
    return {"digest": hashlib.sha256(repr(secrets).encode()).hexdigest()}


def wait_with_secrets(folder):
    return gated(folder) | digest_of_secrets()


def chatter(lines, pause_s):
    for number in range(lines):
        print(f"line {number}\nagain")
        time.sleep(pause_s)
    print("no newline", end="")
    return {"lines": lines}


def hog():
    held = b"x" * 600_000_000
    time.sleep(300)
    return held


def needs_a_package():
    import a_package_that_is_not_installed  # noqa: F401
