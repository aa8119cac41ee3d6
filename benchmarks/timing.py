"""Interleaved timing, and the table that reports it."""

import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version

# Google's libraries would otherwise look for credentials at the cloud metadata address.
OFFLINE = {"NO_GCE_CHECK": "true", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy", "TPU_SKIP_MDS_QUERY": "1"}


def describe_machine(folder: object) -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "orbax-checkpoint", "safetensors"))
    return f"{os.cpu_count()} cores, Python {platform.python_version()}, {packages}, files in {folder}"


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
