"""Save and load through a slow network, beside the stock client.

    python -m benchmarks.gcs [--megabytes 256] [--rounds 3]

The service is the test suite's emulator and proxy, each in a process of its own on this machine.
"""

import argparse
import multiprocessing
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from google.cloud.storage import transfer_manager
from safetensors.numpy import load_file, save_file

import tensorferry
from benchmarks.timing import OFFLINE, describe_machine, interleave, report, verdicts
from tests.gcs import emulator
from tests.gcs.fixtures import new_bucket
from tests.gcs.proxy import Proxy, serving

LATENCY_SECONDS, BYTES_PER_SECOND = 0.03, 25e6


def _serve(pipe: Connection) -> None:
    """Sends the address, then answers each message with the number of requests since the last."""
    with emulator.running() as upstream, serving(Proxy(upstream)) as proxy:
        pipe.send(proxy.url)
        while (is_slow := pipe.recv()) is not None:
            proxy.latency_seconds, proxy.bytes_per_second = (
                (LATENCY_SECONDS, BYTES_PER_SECOND) if is_slow else (0, None)
            )
            pipe.send(proxy.count())
            proxy.requests.clear()


@contextmanager
def served() -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
    process.start()
    try:
        yield ours
    finally:
        ours.send(None)
        process.join()


def _count(service: Connection, *, is_slow: bool = True) -> int:
    service.send(is_slow)
    return service.recv()


def _compare(title: str, tree: dict[str, Any], bucket: Any, folder: Path, rounds: int) -> list[Any]:
    uri, file = f"gs://{bucket.name}/ours", folder / "model.safetensors"
    threads = {"worker_type": transfer_manager.THREAD}  # its default, processes, adds their start

    def upload(send: Any) -> None:
        save_file(tree, file)
        send(bucket.blob("theirs/model.safetensors"))

    def download(fetch: Any) -> Any:
        fetch(bucket.blob("theirs/model.safetensors"))
        return load_file(file)

    def clear(contender: str) -> None:
        for blob in bucket.list_blobs(prefix="ours/" if contender == "tensorferry" else "theirs/"):
            blob.delete()

    saves = {
        "tensorferry": partial(tensorferry.save, uri, tree),
        "stock client": partial(upload, lambda blob: blob.upload_from_filename(file)),
        "transfer_manager": partial(upload, partial(transfer_manager.upload_chunks_concurrently, str(file), **threads)),
    }
    loads = {
        "tensorferry": partial(tensorferry.load, uri),
        "stock client": partial(download, lambda blob: blob.download_to_filename(file)),
        "transfer_manager": partial(
            download, partial(transfer_manager.download_chunks_concurrently, filename=str(file), **threads)
        ),
    }
    goals = []
    for verb, seconds in (("save", interleave(saves, rounds, clear)), ("load", interleave(loads, rounds))):
        medians = report(f"{verb} {title}", seconds)
        for peer, bound in (("stock client", 4), ("transfer_manager", 1)):
            goals.append(
                (f"{verb} {title}, speed over the {peer}", medians[peer] / medians["tensorferry"], ">=", bound)
            )
    for loaded in (loads["tensorferry"](), loads["transfer_manager"]()):
        assert all(np.array_equal(loaded[name], tree[name]) for name in tree)
    return goals


def _count_requests(service: Connection, bucket: Any) -> list[Any]:
    root = f"gs://{bucket.name}/{secrets.token_hex(4)}"
    _count(service, is_slow=False)
    tensorferry.save(root, {f"t{number}": np.ones(1024, np.float32) for number in range(20_000)}, step=999)
    saving = _count(service, is_slow=False)
    for step in range(999):
        bucket.blob(f"{root.rpartition('/')[2]}/{step}/commit_success.txt").upload_from_string(b"")
    _count(service, is_slow=False)
    assert tensorferry.inspect(root)["step"] == 999
    return [
        ("requests to save 20,000 tensors of 4 KB as a step", saving, "<=", 49),
        ("requests to find and inspect the latest of 1,000 steps", _count(service), "<=", 9),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["one", "many", "requests"])
    options = parser.parse_args()
    values = np.random.default_rng(0).random(options.megabytes * 250_000, np.float32)
    trees = {"one": {"w": values}, "many": {f"t{n}": part for n, part in enumerate(np.array_split(values, 500))}}
    with served() as service, tempfile.TemporaryDirectory() as folder:
        os.environ.update(OFFLINE, STORAGE_EMULATOR_HOST=service.recv())
        bucket, goals = new_bucket(os.environ["STORAGE_EMULATOR_HOST"]), []
        print(
            f"{describe_machine(folder)}; {LATENCY_SECONDS} s a request, {BYTES_PER_SECOND / 1e6:g} MB/s a connection"
        )
        tensorferry.load(tensorferry.save(f"gs://{bucket.name}/warm", {"w": values[:9]})["uri"])
        if options.only in (None, "requests"):
            goals += _count_requests(service, bucket)
        _count(service)
        for name, tree in trees.items():
            if options.only in (None, name):
                title = f"{options.megabytes} MB in {len(tree)} tensor{'s' * (len(tree) > 1)}"
                goals += _compare(title, tree, bucket, Path(folder), options.rounds)
        verdicts(goals)


if __name__ == "__main__":
    main()
