"""Settings for a process that Tensorferry owns: the CLI or a pool's worker. The library never applies them."""

import os
import signal
import sys


def unwind_on_sigterm() -> None:
    """Exit through the `finally` blocks, which remove an unfinished write."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def single_threaded_blas() -> None:
    """Call before NumPy is imported. Our own threads already fill the cores, and OpenBLAS's spin when idle."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
