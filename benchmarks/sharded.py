"""Save and load over 8 CPU devices, beside default Orbax and a bare write with fsync."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorferry
from benchmarks.serializer import BARE, ORBAX, OURS, load, random_tree, save
from benchmarks.timing import describe_machine, interleave, report, settle, verdicts

SPECS = {"rows": ("x",), "columns": (None, "x")}
SHAPE = (2048, 2560)


def load_like(name: str, path: Path, like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    return tensorferry.load(path, like) if name == OURS else load(name, path, like)


def measure(folder: Path, rounds: int) -> list[tuple]:
    shardings = {way: NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec(*SPECS[way])) for way in SPECS}
    values, paths, goals = random_tree(96, SHAPE), {name: folder / name for name in (OURS, ORBAX, BARE)}, []
    buffers = [np.asarray(array).view(np.uint8) for array in values.values()]

    def compare(title: str, seconds: dict[str, list[float]]) -> None:
        medians = report(title, seconds)
        goals.append((f"{title}, times faster than Orbax", medians[ORBAX] / medians[OURS], ">=", 2))

    for saved_way in SPECS:
        tree = jax.block_until_ready(jax.device_put(values, shardings[saved_way]))
        savers = {name: partial(save, name, path, tree, buffers) for name, path in paths.items()}
        saves = interleave(savers, rounds, lambda name: shutil.rmtree(paths[name], ignore_errors=True), settle)
        compare(f"Save 1 GB sharded by {saved_way}", saves)
        for way, sharding in shardings.items():
            like = {key: jax.ShapeDtypeStruct(SHAPE, array.dtype, sharding=sharding) for key, array in tree.items()}
            loaders = {name: partial(load_like, name, paths[name], like) for name in (OURS, ORBAX)}
            if any(np.asarray(a).tobytes() != np.asarray(values[key]).tobytes() for key, a in loaders[OURS]().items()):
                raise AssertionError("Tensorferry did not load what it saved.")
            compare(f"Load {saved_way} onto {way}", interleave(loaders, rounds, settle=settle))
    return goals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the file system to measure")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as name:
        print(describe_machine(Path(name).resolve().parent))
        verdicts(measure(Path(name).resolve(), arguments.rounds))


if __name__ == "__main__":
    main()
