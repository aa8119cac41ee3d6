"""Save, load and save_async from the first device, beside Orbax. It needs JAX and Orbax, and no Airflow."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

import tensorferry
from benchmarks.serializer import ORBAX, OURS, RAW_ORBAX, load, ocp, save
from benchmarks.timing import describe_machine, interleave, report, verdicts

SHAPE = (4096, 12288)  # 100 MB


def blocked_seconds(tree: dict[str, jax.Array], paths: dict[str, Path], rounds: int) -> dict[str, list[float]]:
    """How long each asynchronous save keeps its caller."""
    checkpointer, waits = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler()), []

    def clear(name: str) -> None:
        checkpointer.wait_until_finished()
        while waits:
            waits.pop()()
        shutil.rmtree(paths[name], ignore_errors=True)

    starters = {
        OURS: lambda: waits.append(tensorferry.save_async(paths[OURS], tree).result),
        ORBAX: lambda: checkpointer.save(paths[ORBAX], tree),
    }
    seconds = interleave(starters, rounds, clear)
    clear(OURS)
    return seconds


def save_on_a_full_device(tree: dict[str, jax.Array], path: Path) -> None:
    """Leave room for a quarter of a copy, and use it while the save runs."""
    if not (stats := jax.devices()[0].memory_stats()):
        print("\nThis device does not report its memory, so save_async was not tried on a full one.")
        return
    size = next(iter(tree.values())).nbytes
    free = (stats["bytes_limit"] - stats["bytes_in_use"]) // size
    ballast = jax.block_until_ready([jnp.zeros(SHAPE, jnp.bfloat16) for _ in range(free - len(tree) // 4)])
    handle = tensorferry.save_async(path, tree)
    ballast += jax.block_until_ready([jnp.zeros(SHAPE, jnp.bfloat16) for _ in range(len(tree) // 16)])
    handle.result()
    print("\nsave_async finished on a device with no room for a copy.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="/dev/shm", help="a folder on the file system to measure")
    parser.add_argument("--gigabytes", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    keys = jax.random.split(jax.random.key(0), 10 * arguments.gigabytes)
    tree = jax.block_until_ready({f"w{n}": jax.random.normal(key, SHAPE, jnp.bfloat16) for n, key in enumerate(keys)})
    like = {key: jax.ShapeDtypeStruct(SHAPE, array.dtype, sharding=array.sharding) for key, array in tree.items()}
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as name:
        print(f"{jax.devices()[0].device_kind}, {describe_machine(arguments.folder)}")
        paths = {each: Path(name, str(number)).resolve() for number, each in enumerate((OURS, ORBAX, RAW_ORBAX))}

        def clear(name: str) -> None:
            shutil.rmtree(paths[name], ignore_errors=True)
            tree.update(jax.block_until_ready(jax.tree.map(jnp.copy, tree)))  # JAX remembers an array's host copy

        saves = interleave({n: partial(save, n, path, tree, []) for n, path in paths.items()}, arguments.rounds, clear)
        if not all(jnp.array_equal(array, tree[key]) for key, array in load(OURS, paths[OURS], like).items()):
            raise AssertionError("Tensorferry did not load what it saved.")
        loads = interleave({n: partial(load, n, path, like) for n, path in paths.items()}, arguments.rounds)
        goals = []
        for verb, seconds in ("Save", saves), ("Load", loads):
            medians = report(f"{verb} {arguments.gigabytes} GB", seconds)
            for peer, bound in (ORBAX, 4), (RAW_ORBAX, 2.5):
                goals.append((f"{verb}, times faster than {peer}", medians[peer] / medians[OURS], ">=", bound))
        blocked = report("An asynchronous save blocks for", blocked_seconds(tree, paths, arguments.rounds))
        save_on_a_full_device(tree, paths[OURS])
    verdicts([*goals, ("save_async blocks, over Orbax", blocked[OURS] / blocked[ORBAX], "<=", 0.2)])


if __name__ == "__main__":
    main()
