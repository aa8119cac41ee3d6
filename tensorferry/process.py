"""Settings for a process that Tensorferry owns: the CLI, a worker or an export's check. Never the caller's."""

import atexit
import gc
import os
import signal
import sys


def unwind_on_sigterm() -> None:
    """Exit through the `finally` blocks, which remove an unfinished write."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def single_threaded_blas() -> None:
    """Call before NumPy is imported. Our own threads already fill the cores, and OpenBLAS's spin when idle."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def quick_exit() -> None:
    """Skip the last search for cycles, which takes most of a second once JAX and TensorFlow are imported."""
    atexit.register(gc.freeze)
