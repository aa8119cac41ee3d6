"""Save and load, beside Orbax, safetensors and a bare write with fsync."""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import OFFLINE, describe_machine, interleave, report, settle, verdicts

os.environ.update(OFFLINE)

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax

import tensorferry

OURS, ORBAX, RAW_ORBAX, SAFETENSORS, BARE = (
    "Tensorferry",
    "Orbax",
    "Orbax, uncompressed",
    "safetensors",
    "bare write + fsync",
)
TMPFS = Path("/dev/shm")


def random_tree(count: int, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    random = np.random.default_rng(0)
    arrays = (random.standard_normal(shape, np.float32).astype(jnp.bfloat16) for _ in range(count))
    return jax.block_until_ready({f"tensor_{number}": jnp.array(array) for number, array in enumerate(arrays)})


def orbax_checkpointer(name: str) -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=name == ORBAX))


def save(name: str, path: Path, tree: dict[str, jax.Array], buffers: list[np.ndarray]) -> None:
    if name == OURS:
        tensorferry.save(path, tree)
    elif name in (ORBAX, RAW_ORBAX):
        orbax_checkpointer(name).save(path, tree)
    else:
        path.mkdir()
        if name == SAFETENSORS:
            safetensors.flax.save_file(dict(tree), path / "data")  # it replaces the values of its argument
        with open(path / "data", "ab") as file:
            file.writelines(buffers if name == BARE else ())
            file.flush()
            os.fsync(file.fileno())


def load(name: str, path: Path, like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    if name == OURS:
        tree = tensorferry.load(path)
    elif name == SAFETENSORS:
        tree = safetensors.flax.load_file(path / "data")
    else:
        tree = orbax_checkpointer(name).restore(path, restore_args=ocp.checkpoint_utils.construct_restore_args(like))
    return jax.block_until_ready(tree)


def measure(title: str, tree: dict[str, jax.Array], names: list[str], folder: Path, rounds: int) -> list[dict]:
    """The medians for saving and for loading."""
    paths = {name: folder / f"contender{number}" for number, name in enumerate(names)}
    buffers = [np.asarray(array).view(np.uint8) for array in tree.values()]
    like = {key: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding) for key, array in tree.items()}

    def clear(name: str) -> None:
        shutil.rmtree(paths[name], ignore_errors=True)

    saves = interleave({name: partial(save, name, paths[name], tree, buffers) for name in names}, rounds, clear, settle)
    loaders = {name: partial(load, name, paths[name], like) for name in names if name != BARE}
    loaded = loaders[OURS]()
    if not all(
        np.array_equal(np.asarray(loaded[key]).view(np.uint8), data) for key, data in zip(tree, buffers, strict=True)
    ):
        raise AssertionError("Tensorferry did not load what it saved.")
    del loaded
    medians = [report(f"Save {title}", saves), report(f"Load {title}", interleave(loaders, rounds, settle=settle))]
    for name in names:
        clear(name)
    return medians


def large_goals(where: str, tree: dict[str, jax.Array], names: list[str], folder: Path, rounds: int) -> list[tuple]:
    saved, loaded = measure(f"1 GB in 100 bfloat16 tensors{where}", tree, names, folder, rounds)
    return [
        (f"save 1 GB{where}, times faster than Orbax", saved[ORBAX] / saved[OURS], ">=", 3),
        (f"save 1 GB{where}, time over the bare write", saved[OURS] / saved[BARE], "<=", 1.3),
        (f"load 1 GB{where}, times faster than Orbax", loaded[ORBAX] / loaded[OURS], ">=", 4),
        (f"load 1 GB{where}, time over safetensors", loaded[OURS] / loaded[SAFETENSORS], "<=", 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the file system to measure")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["large", "small"])
    arguments = parser.parse_args()
    everyone, goals = [OURS, ORBAX, RAW_ORBAX, SAFETENSORS, BARE], []
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as name:
        folder = Path(name).resolve()
        print(describe_machine(folder.parent))
        if arguments.only != "small":
            tree = random_tree(100, (2000, 2500))
            goals += large_goals("", tree, everyone, folder, arguments.rounds)
            # On a slow disk every contender waits for the same flush. This shows what the code itself costs.
            if TMPFS.is_dir() and shutil.disk_usage(TMPFS).free > 6e9:
                with tempfile.TemporaryDirectory(dir=TMPFS) as in_memory:
                    goals += large_goals(", on tmpfs", tree, everyone, Path(in_memory), arguments.rounds)
        if arguments.only != "large":
            tree = random_tree(20_000, (2048,))
            few = measure("20,000 tensors of 4 KB", tree, everyone, folder, min(arguments.rounds, 3))
            tree = random_tree(200_000, (2048,))
            many = measure("200,000 tensors of 4 KB", tree, [OURS, SAFETENSORS, BARE], folder, min(arguments.rounds, 3))
            for verb, bound, small, large in zip(("save", "load"), (25, 20), few, many, strict=True):
                goals.append((f"{verb} 20,000, times faster than Orbax", small[ORBAX] / small[OURS], ">=", bound))
                goals.append((f"{verb} 200,000, time over 20,000", large[OURS] / small[OURS], "<=", 12))
    verdicts(goals)


if __name__ == "__main__":
    main()
