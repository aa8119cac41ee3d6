"""Functions for the pool's worker to call."""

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
