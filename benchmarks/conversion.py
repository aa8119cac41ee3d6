"""Whole-process conversions between scanned MaxText and Hugging Face, beside a plain script."""

import argparse
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.models import CONFIGS
from benchmarks.timing import describe_machine, interleave, report, run, verdicts

OURS, PLAIN, BOUNDED = "Tensorferry", "plain script", "Tensorferry --memory 256MB"
LARGE, PLANNING = "llama3.2-3b", "planning"


def digests(path: Path) -> dict[str, str]:
    tensors = json.loads(run("tensorferry", "inspect", path, "--json", "--sha256")["output"])["tensors"]
    return {name: each["sha256"] for name, each in tensors.items() if name != "step"}


def compare(model: str, to: str, source: Path, base: Path, folder: Path, rounds: int) -> tuple[dict, dict]:
    """The median seconds and the last run's usage, for each contender. Their tensors must be identical."""
    names = [OURS, BOUNDED] if model == LARGE else [OURS, PLAIN]
    outputs, usage = {name: folder / f"output{number}" for number, name in enumerate(names)}, {}

    def convert(name: str) -> None:
        if name == PLAIN:
            usage[name] = run("benchmarks.plain_script", to, source, outputs[name], base / "config.json", "bfloat16")
        else:
            options = ["--to", to, "--base", base, "--dtype", "bfloat16", *(["--memory", "256MB"] * (name == BOUNDED))]
            usage[name] = run("tensorferry", "convert", source, outputs[name], *options)

    def clear(name: str) -> None:
        shutil.rmtree(outputs[name], ignore_errors=True)

    seconds = interleave({name: partial(convert, name) for name in names}, rounds, clear)
    if digests(outputs[names[0]]) != digests(outputs[names[1]]):
        sys.exit(f"The two conversions of {model} to {to} differ.")
    if model == LARGE:
        # What is written beyond the output is scratch, and that is read back once.
        scratch_bytes = usage[BOUNDED]["written_bytes"] - size_of(outputs[BOUNDED])
        usage[BOUNDED]["source_reads"] = (usage[BOUNDED]["read_bytes"] - scratch_bytes) / size_of(source)
    notes = {
        name: f"peak {each['peak_bytes'] / 1e6:.0f} MB, read {each['read_bytes'] / 1e9:.2f} GB"
        for name, each in usage.items()
    }
    medians = report(f"{model} to {to}, from {size_of(source) / 1e9:.2f} GB", seconds, notes)
    for name in names:
        clear(name)
    return medians, usage


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measure(model: str, folder: Path, rounds: int) -> list[tuple]:
    base, scanned, goals = folder / "huggingface", folder / "maxtext", []
    run("benchmarks.models", model, base)
    if model == PLANNING:
        run("tensorferry", "convert", base, scanned, "--to", "maxtext")
        plans = {
            f"to {to}": partial(run, "tensorferry", "convert", source, folder / "output", "--to", to, "--dry-run")
            for to, source in (("maxtext", base), ("huggingface", scanned))
        }
        report("--dry-run on 101,000 tensors", interleave(plans, rounds))
        return goals
    run("benchmarks.plain_script", "maxtext", base, scanned, base / "config.json", CONFIGS[model]["dtype"])
    for to, source in (("huggingface", scanned), ("maxtext", base)):
        medians, usage = compare(model, to, source, base, folder, rounds)
        if model == "qwen3-0.6b":
            goals.append((f"{model} to {to}, times faster than the script", medians[PLAIN] / medians[OURS], ">=", 3.5))
        if model == LARGE:
            goals += [
                (f"256MB to {to}, peak MB", usage[BOUNDED]["peak_bytes"] / 1e6, "<=", 506),
                (f"256MB to {to}, time over unconstrained", medians[BOUNDED] / medians[OURS], "<=", 2),
                (f"256MB to {to}, reads of each source byte", usage[BOUNDED]["source_reads"], "<=", 1.05),
            ]
    return goals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the file system to measure, with 30 GB free")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*CONFIGS, PLANNING], default=[*CONFIGS, PLANNING])
    arguments = parser.parse_args()
    print(describe_machine(Path(arguments.folder).resolve()))
    goals = []
    for model in arguments.only:
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as folder:
            goals += measure(model, Path(folder).resolve(), arguments.rounds)
    verdicts(goals)


if __name__ == "__main__":
    main()
