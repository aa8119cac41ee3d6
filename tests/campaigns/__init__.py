"""Seeded campaigns of faults and of bad input.

They are short by default. `TENSORFERRY_FAULT_RUNS=1000` makes them long, and `TENSORFERRY_SEED` is the first trial's
number: a failure names its trial, which `TENSORFERRY_SEED=<number> TENSORFERRY_FAULT_RUNS=1` runs again.
"""

import os

_FIRST = int(os.environ.get("TENSORFERRY_SEED", 0))
SEEDS = range(_FIRST, _FIRST + int(os.environ.get("TENSORFERRY_FAULT_RUNS", 40)))
