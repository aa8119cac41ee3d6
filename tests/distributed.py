"""Run a script in several real processes under jax.distributed."""

import subprocess
import textwrap

from tests.processes import free_port
from tests.support import python_command

_START = """
import os, sys
import jax, numpy as np
index, count, devices, port, *arguments = sys.argv[1:]
index, count = int(index), int(count)
jax.config.update("jax_num_cpu_devices", int(devices))
jax.distributed.initialize(f"127.0.0.1:{port}", count, index, coordinator_bind_address=f"127.0.0.1:{port}")
import tensorferry
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def sharded(values, shape, *spec):
    mesh = Mesh(np.array(jax.devices()).reshape(shape), tuple("xy"[: len(shape)]))
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P(*spec)), lambda where: values[where])

def error_of(call):
    try:
        call()
    except tensorferry.TensorferryError as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was raised")
"""


def run_all(commands, statuses=None):
    """What each process prints."""
    processes = [subprocess.Popen(each, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for each in commands]
    try:
        outputs = [process.communicate(timeout=180) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [p.returncode for p in processes] == (statuses or [0] * len(processes)), "\n".join(e for _, e in outputs)
    # Gloo's threads write their lines and their line ends in any order.
    return ["".join(x for x in out.splitlines(True) if x.strip() and "[Gloo]" not in x) for out, _ in outputs]


def run_distributed(code, count, devices, *arguments, statuses=None):
    script, port = _START + textwrap.dedent(code), free_port()
    return run_all([python_command(script, i, count, devices, port, *arguments) for i in range(count)], statuses)
