"""What an operator on the local pool adds to the CLI's time: `python -m benchmarks.local_stage`.

Both convert the same 32 MB. Airflow is imported beforehand, as it is in a task that has begun.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.timing import OFFLINE, describe_machine, interleave, report, verdicts


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(OFFLINE, AIRFLOW_HOME=folder, AIRFLOW__LOGGING__LOGGING_LEVEL="ERROR")
        from tensorferry.operators import ConvertCheckpointOperator

        source, out = Path(folder, "model.safetensors"), Path(folder, "out")
        save_file({f"w{index}": np.ones(1_000_000, "float32") for index in range(8)}, source)
        command = [sys.executable, "-P", "-m", "tensorferry", "convert", source, out]
        contenders = {
            "CLI": lambda: subprocess.run(command, check=True, capture_output=True),
            "operator": lambda: ConvertCheckpointOperator(task_id="c", source=source, destination=out).execute({}),
        }
        print(describe_machine(folder))
        medians = report("Convert", interleave(contenders, 11, lambda _: shutil.rmtree(out, ignore_errors=True)))
        verdicts([("seconds added", medians["operator"] - medians["CLI"], "<=", 0.5)])


if __name__ == "__main__":
    main()
