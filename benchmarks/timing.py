"""Interleaved timing, and the table that reports it."""

import gc
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

# Google's libraries would otherwise look for credentials at the cloud metadata address.
OFFLINE = {"NO_GCE_CHECK": "true", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy", "TPU_SKIP_MDS_QUERY": "1"}


def describe_machine(folder: object) -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "orbax-checkpoint", "safetensors"))
    return f"{os.cpu_count()} cores, Python {platform.python_version()}, {packages}, files in {folder}"


def run(module: str, *arguments: object) -> dict:
    """Run a module in a fresh process. Returns its output, its peak resident memory and the bytes that it moved."""
    env = os.environ | OFFLINE | {"JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)], env=env, stdout=output, stderr=log
        )
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        counters = Path(f"/proc/{process.pid}/io").read_text().split()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0), log.seek(0)
        if process.returncode:
            sys.exit(log.read().decode())
        return {
            "output": output.read(),
            "peak_bytes": usage.ru_maxrss * 1024,
            "read_bytes": int(counters[1]),
            "written_bytes": int(counters[3]),
        }


def settle() -> None:
    """Touch some memory and free it, so that every contender starts with pages that the machine really has.

    A virtual machine may hand idle memory back to its host. Whoever touches it next then pays about half a second for
    each gigabyte, which would make the comparison a lottery.
    """
    import numpy as np

    np.ones(3 << 30, np.uint8)


def interleave(
    contenders: dict[str, Callable[[], object]],
    rounds: int,
    before: Callable[[str], None] = lambda _: None,
    settle: Callable[[], None] = lambda: None,
) -> dict[str, list[float]]:
    """Seconds for each round. The contenders take turns, and each round starts with a different one."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            before(name)
            os.sync()  # so that nobody pays for another's dirty pages
            gc.collect()
            settle()
            start = time.perf_counter()
            result = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
            del result
    return seconds


def report(title: str, seconds: dict[str, list[float]], notes: dict[str, str] | None = None) -> dict[str, float]:
    """Print each contender's median and range, and its time over the first's. Returns the medians."""
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ours = next(iter(medians.values()))
    print(f"\n{title}")
    for name, times in seconds.items():
        spread, note = f"({min(times):.3f} to {max(times):.3f})", (notes or {}).get(name, "")
        print(
            f"  {name:28}{medians[name]:8.3f} s  {spread:20}{medians[name] / ours:7.2f}x  {note}",
            flush=True,
        )
    return medians


def verdicts(goals: Sequence[tuple[str, float, str, float]]) -> None:
    """Each goal is a label, a measured value, ">=" or "<=", and a bound."""
    print("\nGoals")
    for label, value, relation, bound in goals:
        met = value >= bound if relation == ">=" else value <= bound
        print(f"  {'met ' if met else 'MISS'}  {label}: {value:.2f} (goal {relation} {bound:g})")
