"""Run the example DAG on a private Airflow with SQLite, and say where the results are."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tensorferry.storage.paths import source_path

RESULTS = {"Checkpoint": "checkpoints", "Hugging Face folder": "huggingface", "Exported program": "exported"}
TASK_START = re.compile(r"\[DAG TEST\] starting task_id=(\w+)")
STAGE_LINE = re.compile(r"\[info *\] (.*?) *\[airflow\.task\.hooks\.tensorferry")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where Airflow's files and the results go")
    parser.add_argument("--model", default="", help="a Llama on the Hugging Face Hub, or in a folder")
    parser.add_argument("--output", help="another place for the results, such as gs://bucket/demo")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    output = source_path(
        arguments.output or folder / (re.sub(r"\W+", "-", arguments.model).strip("-") or "small-llama")
    )

    # The user's own Airflow settings must not point this at a real database.
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(folder / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(Path(__file__).resolve().parents[1]),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "JAX_PLATFORMS": "cpu",
    }
    conf = json.dumps({"output": str(output), "model": arguments.model})
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "airflow.log"
    log.write_text("")
    print(f"Running the DAG on Airflow. Its full log is {log}", flush=True)
    _airflow(["db", "migrate"], env, log)
    _airflow(["dags", "test", "tensorferry_llama", "--conf", conf], env, log)

    print(f"\n{(output / 'report.txt').read_bytes().decode()}")
    for label, name in RESULTS.items():
        print(f"{label + ':':21}{output / name}")


def _airflow(command: list[str], env: dict[str, str], log: Path) -> None:
    """Show the tasks and what their stages print. If Airflow fails, show everything, and fail too."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with (
        log.open("a") as file,
        subprocess.Popen([sys.executable, "-Pum", "airflow", *command], env=env, **output) as run,
    ):
        for line in run.stdout:
            file.write(line)
            if started := TASK_START.search(line):
                print(started[1], flush=True)
            elif printed := STAGE_LINE.search(line):
                print(f"  {printed[1]}", flush=True)
    if run.returncode:
        sys.exit(
            f"{log.read_text()}\nThe demo failed in `airflow {' '.join(command[:2])}`. The log above has the cause."
        )


if __name__ == "__main__":
    main()
