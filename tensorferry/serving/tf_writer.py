"""Write a SavedModel, with the weights as variables, which are stored outside the graph and its 2 GB limit."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from tensorferry.dtypes import FLOATING, NDArray
from tensorferry.errors import RequestError, StorageError, TensorferryError
from tensorferry.loaders import direct
from tensorferry.serving.extra import tensorflow
from tensorferry.serving.saved_model import Program
from tensorferry.serving.weights import Weights
from tensorferry.storage import local
from tensorferry.types import Progress
from tensorferry.units import MiB

_WAVE_BYTES = 256 * MiB  # TensorFlow copies small tensors, so up to this much is held twice
_FLUSH_INTERVAL_S = 0.05


def write(programs: Sequence[Program], weights: Weights, folder: Path, progress: Progress | None) -> None:
    """Holds the weights once, as TensorFlow's variables."""
    tf = tensorflow()
    try:
        root = tf.Module()
        root.weights = variables = _variables(weights, progress)
        root.processors = [each for program in programs for each in program.saved]
        signatures = {each.chain.definition.name: each.concrete(list(variables.values())) for each in programs}
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with _flushing(folder):
            tf.saved_model.save(root, str(folder), signatures, options)
    except (TensorferryError, OSError):
        raise
    except Exception as error:
        is_io = isinstance(error, tf.errors.ResourceExhaustedError | tf.errors.UnknownError)
        raise (StorageError if is_io else RequestError)(
            f"TensorFlow {tf.__version__} cannot save the program of JAX {jax.__version__}: "
            f"{type(error).__name__}: {error}"
        ) from error


def _variables(weights: Weights, progress: Progress | None) -> dict[str, Any]:
    tf, targets = tensorflow(), weights.targets()
    total_bytes, done_bytes, variables = sum(target.tensor.nbytes for target in targets), 0, {}
    for target, array in zip(targets, direct.stream(targets, _WAVE_BYTES), strict=True):
        name = "weights/" + re.sub(r"[^\w./-]", "_", target.name, flags=re.ASCII)
        with tf.device("CPU"):
            variables[target.name] = tf.Variable(_adopted(array), trainable=False, name=name)
        done_bytes += target.tensor.nbytes
        if progress:
            progress(done_bytes, total_bytes)
    return variables


def _adopted(array: NDArray) -> Any:
    """A tensor on the memory of `array`, which TensorFlow would otherwise copy. NumPy cannot share bfloat16 as such."""
    tf = tensorflow()
    if array.dtype not in FLOATING or array.itemsize == 1 or array.nbytes < MiB:  # it cannot bitcast to 8-bit floats
        return array
    bits = tf.experimental.dlpack.from_dlpack(array.view(f"u{array.itemsize}").__dlpack__())
    return tf.bitcast(bits, tf.as_dtype(array.dtype))


@contextmanager
def _flushing(folder: Path) -> Iterator[None]:
    """Send files to the disk while TensorFlow writes them, so that the commit has little to wait for."""
    finished = threading.Event()

    def flush() -> None:
        while not finished.wait(_FLUSH_INTERVAL_S):
            for root, _, names in os.walk(folder):
                for name in names:
                    with suppress(FileNotFoundError):  # TensorFlow renames what it has finished
                        local.sync(Path(root, name))

    with ThreadPoolExecutor(1) as pool:
        flushed = pool.submit(flush)
        try:
            yield
        finally:
            finished.set()
        flushed.result()
