"""Load a checkpoint that stock Orbax wrote with its defaults, beside Orbax itself."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks.serializer import ORBAX, OURS, load, orbax_checkpointer, random_tree
from benchmarks.timing import describe_machine, interleave, report, settle, verdicts

CASES = {
    "large": ("1 GB in 100 bfloat16 tensors", 100, (2000, 2500), 1.3),
    "small": ("20,000 tensors of 4 KB", 20_000, (2048,), 5),
}


def speedup(title: str, tree: dict[str, jax.Array], path: Path, rounds: int) -> float:
    """Orbax is given a target tree, and Tensorferry is not."""
    orbax_checkpointer(ORBAX).save(path, tree)
    like = {key: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding) for key, array in tree.items()}
    loaded = load(OURS, path, like)
    if any(np.asarray(loaded[key]).tobytes() != np.asarray(array).tobytes() for key, array in tree.items()):
        raise AssertionError("Tensorferry did not load what Orbax saved.")
    del loaded
    seconds = interleave({name: partial(load, name, path, like) for name in (OURS, ORBAX)}, rounds, settle=settle)
    medians = report(f"Load Orbax's {title}", seconds)
    return medians[ORBAX] / medians[OURS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the file system to measure")
    parser.add_argument("--rounds", type=int, default=9, help="the small tensors get at most 3")
    parser.add_argument("--only", choices=CASES)
    arguments = parser.parse_args()
    goals = []
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as name:
        folder = Path(name).resolve()
        print(describe_machine(folder.parent))
        for case in [arguments.only] if arguments.only else CASES:
            title, count, shape, goal = CASES[case]
            rounds = arguments.rounds if case == "large" else min(arguments.rounds, 3)
            times = speedup(title, random_tree(count, shape), folder / case, rounds)
            goals.append((f"load Orbax's {title}, times faster than Orbax", times, ">=", goal))
    verdicts(goals)


if __name__ == "__main__":
    main()
