"""Run an export in a fresh process, which has neither the model's code nor its source.

The job, which may hold a Google key, goes to its standard input. A SavedModel's process cannot import JAX.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorferry import process
from tensorferry.errors import RequestError, StageError, StorageError, TensorferryError
from tensorferry.machine import gc_paused
from tensorferry.storage import identity

_LOG_CHARACTERS = 1500


def run(
    format: str, folder: object, calls: list[tuple[str, Any]], platform: str, environment: Mapping[str, str]
) -> list[Any]:
    """The outputs of each call, which is a signature's name and its inputs."""
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    with tempfile.TemporaryDirectory() as private:
        answer = Path(private, "answer")
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, answer],
            env={**os.environ, **environment, "PYTHONPATH": python_path},
            input=pickle.dumps((format, str(folder), calls, platform, identity.current())),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode:
            cause = ", most likely for running out of memory" * (done.returncode == -signal.SIGKILL)
            log = done.stdout.decode(errors="replace")[-_LOG_CHARACTERS:]
            raise StageError(f"The process that checks the export ended with status {done.returncode}{cause}. {log}")
        outputs = pickle.loads(answer.read_bytes())
    if isinstance(outputs, TensorferryError):
        raise outputs
    return outputs


def on_host(tree: Any) -> Any:
    """JAX's arrays as NumPy's. A PRNG key becomes its data."""
    import jax

    from tensorferry.schema.prng_key import is_key

    return jax.tree.map(lambda array: np.array(jax.random.key_data(array) if is_key(array) else array), tree)


def _stablehlo(folder: str, platform: str) -> Callable[[str, Any], Any]:
    from tensorferry.serving import bundle

    model = bundle.load(folder, run_on=platform)
    return lambda name, inputs: on_host(model.signatures[name](*inputs))


def _saved_model(folder: str, _: str) -> Callable[[str, Any], Any]:
    sys.modules["jax"] = None  # type: ignore[assignment]
    import tensorflow as tf

    model = tf.saved_model.load(folder)

    def call(name: str, inputs: dict[str, Any]) -> Any:
        outputs = model.signatures[name](**{key: tf.constant(value) for key, value in inputs.items()})
        return {key: tensor.numpy() for key, tensor in outputs.items()}

    return call


@gc_paused()
def _main(answer: str) -> None:
    format, folder, calls, platform, caller = pickle.load(sys.stdin.buffer)
    outputs: list[Any] | TensorferryError
    try:
        with identity.acting_as(caller):
            call = {"stablehlo": _stablehlo, "saved_model": _saved_model}[format](folder, platform)
        outputs = [call(name, inputs) for name, inputs in calls]
    except Exception as error:
        # A failure to read the export may pass, and says nothing of the export.
        kind = StorageError if isinstance(error, StorageError) else RequestError
        outputs = kind(f"{type(error).__name__}: {str(error)[-_LOG_CHARACTERS:]}")
    Path(answer).write_bytes(pickle.dumps(outputs))


if __name__ == "__main__":
    process.quick_exit()
    _main(*sys.argv[1:])
