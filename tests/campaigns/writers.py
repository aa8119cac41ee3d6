"""A warm process that forks writers, each with a fault of its own. No JAX backend runs in it, so it may fork.

A line of input is a JSON list of writers, which start together. The line of output gives each one's outcome.
"""

import errno
import fcntl
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import traceback

import numpy as np
from safetensors.numpy import load_file

import tensorferry.stages.convert
import tensorferry.stages.save
from tensorferry.storage import commit

_AUDITED = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.scandir", "os.listdir"}
_READING = {"read", "preadv", "scandir", "listdir"}
_NEEDING_SPACE = {"create", "mkdir", "truncate", "pwritev", "fsync", "rename"}


def _fail(code):
    raise OSError(code, os.strerror(code))


class Faults:
    """Sees each call to the file system before it is made. A fault strikes at `moment`: a call's name and number."""

    def __init__(self, fault=None, moment=None, seed=0, source=None, other=None, exchange=True, locks=True):
        self.fault, self.moment, self.source, self.other = fault, moment, source, other
        self.random, self.calls, self.struck = random.Random(seed), {}, False
        self._lock = threading.RLock()
        sys.addaudithook(self._audit)
        for name in ("pwritev", "preadv"):
            setattr(os, name, self._vectored(name, getattr(os, name)))
        os.fsync = self._watched("fsync", os.fsync)
        commit._exchange = self._watched("rename", commit._exchange) if exchange else lambda a, b: False
        if not locks:
            fcntl.flock = lambda *arguments: _fail(errno.ENOLCK)
        if fault == "file size limit":  # the kernel itself writes short, and then refuses
            resource.setrlimit(resource.RLIMIT_FSIZE, (size := self.random.randrange(5000), size))

    def _audit(self, event, arguments):
        if event == "open" and not isinstance(arguments[0], int):
            self._before("create" if arguments[2] & os.O_CREAT else "read")
        elif event in _AUDITED and (event != "os.rename" or os.path.exists(arguments[0])):
            self._before(event.removeprefix("os."))

    def _watched(self, name, function):
        def call(*arguments):
            self._before(name)
            return function(*arguments)

        return call

    def _vectored(self, name, function):
        def call(descriptor, buffers, offset):
            if self.fault == "short writes" or (self.fault == "kill" and name == "pwritev" == self.moment[0]):
                data = buffers[0].reshape(-1).view(np.uint8)
                buffers = [data[: self.random.randint(1, len(data))]]
            self._before(name)
            return function(descriptor, buffers, offset)

        return call

    def _before(self, name):
        with self._lock:
            self.calls[name] = self.calls.get(name, 0) + 1
            is_now = [name, self.calls[name]] == self.moment
            self.struck |= is_now
            match self.fault:
                case "kill" if is_now:
                    os.kill(os.getpid(), signal.SIGKILL)
                case "I/O error" if is_now:
                    _fail(errno.EIO)
                case "full disk" if self.struck and name in _NEEDING_SPACE:
                    _fail(errno.ENOSPC)
                case "read-only" if (self.struck or not self.moment) and name not in _READING:
                    _fail(errno.EROFS)
                case "source vanishes" | "source replaced" if is_now:
                    shutil.rmtree(self.source)
                    if self.fault == "source replaced":
                        shutil.copytree(self.other, self.source, copy_function=shutil.copy)
                case "race" if self.random.random() < 0.15:
                    time.sleep(self.random.random() * 0.01)


def _write(verb, source, destination, options, faults):
    given = load_file(f"{source}/model.safetensors") if verb == "save" else source
    calls = Faults(source=source, **faults).calls
    try:
        if verb == "save":
            tensorferry.save(destination, given, **options)
        else:
            tensorferry.convert(given, destination, **options)
    except tensorferry.TensorferryError as error:
        return {"end": "refused", "error": f"{type(error).__name__}: {error}"}
    return {"end": "done", "calls": calls}


def _start(writer):
    answer, answering = os.pipe()
    if child := os.fork():
        os.close(answering)
        return child, answer
    signal.alarm(60)
    try:
        outcome = _write(**writer)
    except BaseException as error:
        outcome = {"end": "crashed", "error": "".join(traceback.format_exception(error))}
    os.write(answering, json.dumps(outcome).encode())
    os._exit(0)


def _finish(child, answer):
    with open(answer) as stream:
        text = stream.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return json.loads(text) if text else {"end": "killed" if status == -signal.SIGKILL else "crashed", "error": status}


if __name__ == "__main__":
    for line in sys.stdin:
        children = [_start(writer) for writer in json.loads(line)]
        print(json.dumps([_finish(*child) for child in children]), flush=True)
