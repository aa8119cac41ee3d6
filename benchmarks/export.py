"""Whole-process SavedModel exports of one Orbax checkpoint, beside orbax-export, which must be importable.

Each result is then run in plain TensorFlow or JAX and compared with NumPy. `--large` exports over 2 GB in both formats.
"""

import argparse
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.conversion import run
from benchmarks.timing import describe_machine, interleave, report, verdicts

OURS, PEER, CHECKED = "Tensorferry, no validation", "orbax-export", "Tensorferry, validated"
WIDTH, LAYER_BYTES = 2048, 4 * 2048 * 2048
LARGE_LAYERS = 144  # 2.4 GB


def predict(tree, x):
    for name in sorted(tree):
        x = x + (x @ tree[name]).clip(0)
    return x


def layers(count: int) -> dict:
    import numpy as np

    pool = np.random.default_rng(0).standard_normal(WIDTH * WIDTH + count, np.float32) / WIDTH
    return {f"layer{n:03}": pool[n : n + WIDTH * WIDTH].reshape(WIDTH, WIDTH) for n in range(count)}


def make(source: str, count: str) -> None:
    import jax
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(source, jax.device_put(layers(int(count))))


def peer(source: str, destination: str) -> None:
    import orbax.checkpoint as ocp
    import tensorflow as tf
    from orbax.export import ExportManager, JaxModule, ServingConfig

    module = JaxModule(ocp.StandardCheckpointer().restore(source), predict, input_polymorphic_shape="batch, _")
    config = ServingConfig("serving_default", [tf.TensorSpec([None, WIDTH], tf.float32, "x")])
    ExportManager(module, [config]).save(f"{destination}/1")


def judge(folder: str, count: str) -> None:
    import numpy as np

    x = np.random.default_rng(1).random((3, WIDTH), np.float32)
    if Path(folder, "1").exists():
        import tensorflow as tf

        model = tf.saved_model.load(f"{folder}/1")
        [found] = model.signatures["serving_default"](x=tf.constant(x)).values()
    else:
        import tensorferry

        found = tensorferry.load_exported(folder)(x)
    np.testing.assert_allclose(found, predict(layers(int(count)), x), rtol=1e-3)


def step(function, *arguments: object) -> dict:
    return run("benchmarks.export", "--step", function.__name__, *arguments)


def ours(source: Path, destination: Path, *options: str) -> dict:
    model = ["--function", "benchmarks.export:predict", "--input", f"float32[batch, {WIDTH}]", "--json"]
    return run("tensorferry", "export", source, destination, *model, *options)


def compare(folder: Path, count: int, rounds: int, *, validated: bool) -> None:
    source, usage = folder / "source", {}
    contenders = {
        OURS: lambda output: ours(source, output, "--format", "saved_model", "--no-validate"),
        PEER: partial(step, peer, source),
    }
    if validated:
        contenders[CHECKED] = lambda output: ours(source, output, "--format", "saved_model")
    seconds = interleave(
        {name: lambda name=name: usage.update({name: contenders[name](folder / name)}) for name in contenders},
        rounds,
        lambda name: shutil.rmtree(folder / name, ignore_errors=True),
    )
    for name in (OURS, PEER):
        step(judge, folder / name, count)
    notes = {name: f"peak {each['peak_bytes'] / 1e6:.0f} MB" for name, each in usage.items()}
    medians = report(f"SavedModel of {count * LAYER_BYTES / 1e6:.0f} MB", seconds, notes)
    memory = usage[OURS]["peak_bytes"] / usage[PEER]["peak_bytes"]
    verdicts([("our time over the peer's", medians[OURS] / medians[PEER], "<=", 1), ("and memory", memory, "<=", 1)])


def large(folder: Path, count: int) -> None:
    print(f"\n{count * LAYER_BYTES / 1e6:.0f} MB of weights. The peak is that of the largest process.")
    for options in (["stablehlo", "--no-validate"], ["stablehlo"], ["saved_model"]):
        usage = ours(folder / "source", folder / "output", "--format", *options)
        step(judge, folder / "output", count)
        shutil.rmtree(folder / "output")
        result = json.loads(usage["output"])
        print(
            f"  {' '.join(options):26}{result['seconds']:6.1f} s  peak {usage['peak_bytes'] / 1e6:5.0f} MB  "
            f"{result['validation'] or ''}",
            flush=True,
        )


def main() -> None:
    if sys.argv[1:2] == ["--step"]:
        return {each.__name__: each for each in (make, peer, judge)}[sys.argv[2]](*sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="each is 17 MB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--validated", action="store_true", help="also time an export with validation")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(describe_machine(Path(folder).parent))
        count = LARGE_LAYERS if options.large else options.layers
        step(make, Path(folder, "source"), count)
        if options.large:
            large(Path(folder), count)
        else:
            compare(Path(folder), count, options.rounds, validated=options.validated)


if __name__ == "__main__":
    main()
