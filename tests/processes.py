"""Start real servers for a test, and wait for things to happen."""

import os
import shutil
import subprocess
import time
from contextlib import suppress

import psutil

from tensorferry.hooks.keeper import free_port
from tests.support import ROOT, unavailable

__all__ = ["Server", "free_port", "is_gone", "program", "wait_until", "worker_environment"]


def wait_until(condition, *, timeout_s=180, interval_s=0.05, explain=lambda: ""):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"It did not happen.\n{explain()}"
        time.sleep(interval_s)
    return value


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def program(name):
    """`.ci/install` puts those that Debian lacks in .servers/."""
    folders = [str(ROOT / ".servers/bin"), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or unavailable(f"{name} is absent; run .ci/install")


def worker_environment():
    """For a process that does not inherit ours: this checkout, and what keeps Google's libraries on this machine."""
    prefixes = ("GCE_METADATA_", "NO_GCE_CHECK", "GOOGLE_AUTH_TOKEN_FOR_TESTING", "TPU_SKIP_MDS_QUERY", "JAX_PLATFORMS")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)} | {"PYTHONPATH": str(ROOT)}


class Server:
    def __init__(self, command, log, env=None):
        self.log = log
        with open(log, "ab") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
            self.process = subprocess.Popen(list(map(str, command)), env=env, cwd=log.parent, **options)

    def output(self):
        return f"--- {self.log}\n{self.log.read_text(errors='replace')[-4000:]}"

    def stop(self):
        """Kill it and all that descends from it."""
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self.process.wait()
