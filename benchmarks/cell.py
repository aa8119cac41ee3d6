"""Time one verb through one interface, or its bare I/O, and print the seconds. `benchmarks.wide` runs this."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tensorferry
from benchmarks.timing import interleave, settle

MODEL, INPUT = "benchmarks.odd_trees:model", "float32[batch]"
TINY_TENSORS = 20_000
_PIECE_BYTES = 4 << 20


def through_python(verb: str, source: str, other: str, shape: str, scale: int) -> Callable[[], object]:
    call = getattr(tensorferry, verb)
    if source.startswith("gs://"):
        importlib.import_module("tensorferry.storage.gcs.client")
    if verb in ("save", "load", "export"):
        import jax

        from benchmarks import odd_trees

        jax.config.update("jax_num_cpu_devices", 8 if shape == "column shards" else 1)
        jax.devices()
        if verb == "save":
            return partial(call, other, odd_trees.tree(shape, scale))
    if verb == "export":
        return partial(call, source, other, function=MODEL, inputs=[INPUT])
    return partial(call, source, *[other] * (verb in ("convert", "diff")))


def through_cli(verb: str, source: str, other: str, shape: str, scale: int) -> Callable[[], object]:
    command = [sys.executable, "-m", "tensorferry", verb, source, *[other] * (verb in ("convert", "diff", "export"))]
    command += ["--function", MODEL, "--input", INPUT] * (verb == "export")
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


def through_operator(verb: str, source: str, other: str, shape: str, scale: int) -> Callable[[], object]:
    from tensorferry import operators

    tree = {"function": "benchmarks.odd_trees:tree", "arguments": {"shape": shape, "scale": scale}}
    kind, options = {
        "save": ("SaveCheckpointOperator", {"destination": other, **tree}),
        "convert": ("ConvertCheckpointOperator", {"source": source, "destination": other}),
        "verify": ("VerifyCheckpointOperator", {"source": source}),
        "diff": ("VerifyCheckpointOperator", {"source": source, "reference": other}),
        "export": (
            "ExportModelOperator",
            {"source": source, "destination": other, "function": MODEL, "inputs": [INPUT]},
        ),
    }[verb]
    return partial(getattr(operators, kind)(task_id=verb, **options).execute, {})


def bare(verb: str, source: str, other: str, shape: str, scale: int) -> Callable[[], object]:
    """One thread moves the same bytes, with plain file calls or with the stock client."""
    read, write, manifest = (_bucket_io if source.startswith("gs://") else _disk_io)(source, other)
    steps = {
        "save": [write],
        "load": [partial(read, keep=True)],
        "inspect": [lambda: json.loads(manifest())],
        "verify": [read],
        "diff": [read, read],
        "convert": [read, write],
        "export": [read, write, partial(read, keep=True), partial(read, keep=True)],  # validation runs both sides
    }[verb]
    return lambda: [step() is None for step in steps]


def _disk_io(source: str, other: str) -> tuple[Callable, Callable, Callable]:
    import numpy as np

    files, piece = [path for path in Path(source).rglob("*") if path.is_file()], bytearray(os.urandom(_PIECE_BYTES))

    def read(keep: bool = False) -> list:
        kept = []
        for path in files:
            with open(path, "rb", 0) as file:
                while not keep and file.readinto(piece):
                    pass
                kept.append(np.fromfile(file, np.uint8))
        return kept

    def write() -> None:
        os.mkdir(other)
        with open(Path(other, "data"), "wb", 0) as file:
            for _ in range(0, sum(path.stat().st_size for path in files), _PIECE_BYTES):
                file.write(piece)
            os.fsync(file.fileno())

    return read, write, Path(source, "tensorferry.json").read_bytes


def _bucket_io(source: str, other: str) -> tuple[Callable, Callable, Callable]:
    from tests.gcs.fixtures import stock_client

    name, _, prefix = source.removeprefix("gs://").partition("/")
    bucket = stock_client(os.environ["STORAGE_EMULATOR_HOST"]).bucket(name)
    blobs = list(bucket.list_blobs(prefix=f"{prefix}/"))
    data = bytes(sum(blob.size for blob in blobs))
    return (
        lambda keep=False: [blob.download_as_bytes(checksum="crc32c") for blob in blobs],
        lambda: bucket.blob(f"{other.split('/', 3)[3]}/data").upload_from_string(data, checksum="crc32c"),
        bucket.blob(f"{prefix}/tensorferry.json").download_as_bytes,
    )


def start_afresh() -> None:
    settle()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of resident memory


INTERFACES = {"Python": through_python, "CLI": through_cli, "operator": through_operator, "bare": bare}

if __name__ == "__main__":
    interface, *arguments, scale = sys.argv[1:]
    work = INTERFACES[interface](*arguments, int(scale))
    [seconds] = interleave({interface: work}, 1, settle=start_afresh)[interface]
    print(f"\n{seconds}")
