"""Failing requests, killed writers, stale writers and racing writers."""

import itertools
import json
import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import tensorferry
from tensorferry import CorruptCheckpointError, DestinationError, RequestError, SourceNotFoundError, StorageError
from tests.gcs.proxy import FAULTS
from tests.gcs.service import Reply
from tests.support import (
    assert_same_tensors,
    flatten,
    logits,
    read_config,
    read_orbax,
    read_safetensors,
    write_safetensors,
)

pytest_plugins = ["tests.gcs.fixtures"]

CAMPAIGN_RUNS = int(os.environ.get("TENSORFERRY_FAULT_RUNS", 6))
_WRITES = ("upload", "compose", "delete", "batch", "rewrite")


def version(number, size=64):
    return {name: np.random.default_rng([number, ord(name)]).random(size, np.float32) for name in "abc"}


def which(tensors, size=64):
    """The version that `tensors` is, all of it."""
    [number] = [n for n in range(10) if np.array_equal(tensors["a"], version(n, size)["a"])]
    assert_same_tensors(tensors, version(number, size))
    return number


def loaded(uri, size=64):
    with suppress(SourceNotFoundError):
        return which(flatten(tensorferry.load(uri)), size)


def assert_only(gcs, folder, number, tmp_path, size=64):
    """The bucket holds that version under `folder`, for every reader, and no stray object."""
    copy = gcs.download(folder, tmp_path / f"copy-{random.random()}")
    [item] = [path.parent for path in copy.rglob("tensorferry.json")]
    assert which(read_safetensors(item), size) == which(read_orbax(item), size) == number == loaded(gcs / folder, size)
    assert sum(path.stat().st_size for path in copy.rglob("*.safetensors")) < 12 * size + 1000
    assert len(list(copy.rglob("d/*"))) == 1 and not list(copy.rglob(".tensorferry*"))
    assert (item / "commit_success.txt").exists()


def at_write(number, action):
    """An interceptor that calls `action(request, is_first)` from the `number`th write on."""
    counter = itertools.count()

    def intercept(request):
        if request.kind in _WRITES and (position := next(counter)) >= number:
            return action(request, position == number)

    return intercept


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_try_of_every_request_fails(gcs, proxy, fault, monkeypatch, tmp_path):
    from tensorferry.storage.gcs import client

    monkeypatch.setattr(client, "STALL_SECONDS", 0.1 if fault == "stall" else 30)
    tensorferry.save(gcs / "run", version(0), step=1)
    seen = set()

    def intercept(request):
        if (key := (request.kind, request.name)) not in seen:
            seen.add(key)
            return fault

    proxy.intercept = intercept
    tensorferry.save(gcs / "run", version(1), step=1, overwrite=True)
    assert_only(gcs, "run", 1, tmp_path)
    assert {kind for kind, _ in seen} >= {"list", "read", "upload", "compose", "delete"}


@pytest.mark.parametrize("fault", [503, "reset", "lost reply"])
def test_each_step_of_a_large_upload_is_tried_again(gcs, proxy, fault, tmp_path):
    counts = {"POST": itertools.count(), "PUT": itertools.count()}
    proxy.intercept = lambda r: (
        fault if ".parts/" in r.name and r.kind == "upload" and not next(counts[r.method]) else None
    )
    tensorferry.save(gcs / "c", version(1, 2_000_000))
    assert next(counts["PUT"]) > 1
    assert_only(gcs, "c", 1, tmp_path, 2_000_000)


@pytest.mark.parametrize("status", [308, 404, 410])
def test_an_upload_session_that_breaks_is_started_again(gcs, proxy, status, tmp_path):
    answer, puts = proxy.answer, itertools.count()
    broken = Reply(status, headers={"range": "bytes=0-262143"})
    proxy.answer = lambda request: broken if request.method == "PUT" and not next(puts) else answer(request)
    tensorferry.save(gcs / "c", version(1, 100_000))
    assert next(puts) == 2
    assert_only(gcs, "c", 1, tmp_path, 100_000)


def test_damage_in_transit_is_sent_again_but_not_for_ever(gcs, proxy, tmp_path):
    coin = itertools.count()
    proxy.intercept = lambda r: "damage" if r.name.endswith(".safetensors") and next(coin) % 2 == 0 else None
    tensorferry.save(gcs / "c", version(1))
    assert 400 in [each.status for each in proxy.requests]
    assert_only(gcs, "c", 1, tmp_path)
    proxy.intercept = lambda request: "damage" if request.name.endswith(".safetensors") else None
    for attempt in (lambda: tensorferry.save(gcs / "d", version(2)), lambda: tensorferry.load(gcs / "c")):
        with pytest.raises(StorageError, match=r"\.safetensors does not match its CRC32C"):
            attempt()
    assert gcs.names("d") == []


def test_retries_back_off_and_end(gcs, proxy, monkeypatch):
    from tensorferry.storage.gcs import faults

    waits = []
    clock = type("Clock", (), {"sleep": waits.append, "monotonic": lambda: sum(waits)})
    monkeypatch.setattr(faults, "time", clock)
    proxy.intercept = lambda request: 503
    with pytest.raises(StorageError, match=f"{gcs / 'c'}/ keep failing with status 503") as caught:
        tensorferry.inspect(gcs / "c")
    assert caught.value.retryable and waits[-1] > 100 * waits[0] and len(waits) < 40


@pytest.mark.parametrize(("kind", "permission"), [("list", "list"), ("read", "get"), ("upload", "create")])
def test_a_refusal_fails_at_once_and_names_the_permission(gcs, proxy, kind, permission):
    tensorferry.save(gcs / "c", version(0))
    proxy.requests.clear()
    proxy.intercept = lambda request: 403 if request.kind == kind else None
    with pytest.raises(RequestError, match=rf"Access to {gcs / ''}\S+ is denied.*storage\.objects\.{permission}"):
        tensorferry.convert(gcs / "c", gcs / "d")
    assert proxy.count(kind) == 1


def test_a_result_that_cannot_be_read_is_not_taken_for_another(gcs, proxy, llama):
    tensorferry.convert(llama, gcs / "out")
    proxy.intercept = lambda request: 403 if request.kind == "read" and request.name.endswith(".safetensors") else None
    with pytest.raises(RequestError, match="is denied"):
        tensorferry.convert(llama, gcs / "out")


def test_rights_on_the_checkpoints_own_folder_are_enough(gcs, proxy):
    proxy.intercept = lambda request: None if request.name.startswith("mine/c/") else 403
    tensorferry.save(gcs / "mine/c", version(1))
    assert loaded(gcs / "mine/c") == 1


def test_a_missing_bucket_is_named(proxy):
    for attempt in (tensorferry.inspect, lambda uri: tensorferry.save(uri, version(0))):
        with pytest.raises(RequestError, match="there is no bucket 'absent'"):
            attempt("gs://absent/c")
    assert proxy.count() == 2


@pytest.mark.parametrize("earlier", [None, 0], ids=["fresh", "overwrite"])
def test_a_writer_cut_off_at_any_request_leaves_the_old_or_the_new(gcs, proxy, earlier, tmp_path):
    outcomes = set()
    for moment in itertools.count():
        root, proxy.intercept = f"run{moment}", lambda request: None
        if earlier is not None:
            tensorferry.save(gcs / root, version(earlier), step=1)
        proxy.intercept = at_write(moment, lambda request, is_first: 403)
        with suppress(RequestError):
            tensorferry.save(gcs / root, version(1), step=1, overwrite=True)
            break
        proxy.intercept = lambda request: None
        before = gcs.generations(root)
        outcomes.add(loaded(gcs / root))
        assert gcs.generations(root) == before
        if "1/default/_METADATA" in before and "1/default/manifest.ocdbt" in before:
            copy = gcs.download(f"{root}/1/default", tmp_path / root)
            assert which(read_orbax(copy)) == which(read_safetensors(copy))
        tensorferry.save(gcs / root, version(2), step=1, overwrite=True)
        assert_only(gcs, root, 2, tmp_path)
    assert outcomes == {earlier, 1} and moment > 15


def test_transformers_loads_the_old_or_the_new_or_refuses(gcs, proxy, llama, tmp_path):
    other = write_safetensors(tmp_path / "other", {k: 2 * v for k, v in read_safetensors(llama).items()})
    (other / "config.json").write_text(json.dumps(read_config(llama) | {"rope_theta": 5.0}))
    expected, outcomes = {"old": logits(llama), "new": logits(other)}, []
    request = {"to": "huggingface", "max_file_size": "400kB", "overwrite": True}
    while "new" not in outcomes:
        name, proxy.intercept = f"out{len(outcomes)}", lambda request: None
        tensorferry.convert(llama, gcs / name, **request)
        proxy.intercept = at_write(7 + len(outcomes), lambda request, is_first: 403)
        with pytest.raises(RequestError):
            tensorferry.convert(other, gcs / name, **request)
        try:
            found = logits(gcs.download(name, tmp_path / name))
        except (OSError, ValueError):
            outcomes.append("refused")
        else:
            [outcome] = [which for which, each in expected.items() if np.array_equal(each, found)]
            outcomes.append(outcome)
    assert {"old", "refused"} < set(outcomes)


def test_a_write_settles_nothing_outside_its_destination(gcs, proxy):
    proxy.intercept = lambda request: 403 if request.name == "run/1/commit_success.txt" else None
    with pytest.raises(RequestError):
        tensorferry.save(gcs / "run", version(1), step=1)
    proxy.intercept, before = lambda request: None, gcs.generations()
    with pytest.raises(DestinationError, match=f"interrupted write to {gcs / 'run/1'}. Run that again"):
        tensorferry.save(gcs / "run/1/default", version(2), overwrite=True)
    assert gcs.generations() == before


def test_a_stale_writer_that_wakes_at_any_request_cannot_mix_its_files_in(gcs, proxy, tmp_path):
    for moment in itertools.count():
        asleep, wake, uri = threading.Event(), threading.Event(), gcs / f"c{moment}"
        proxy.intercept = lambda request: None
        tensorferry.save(uri, version(0))

        def sleep(request, is_first, asleep=asleep, wake=wake):
            if is_first:
                asleep.set()
                wake.wait()

        proxy.intercept = at_write(moment, sleep)
        with ThreadPoolExecutor(1) as pool:
            stale = pool.submit(tensorferry.save, uri, version(1), overwrite=True)
            while not (asleep.wait(0.01) or stale.done()):
                pass
            if not asleep.is_set():
                break
            try:
                time.sleep(0.05)  # for its requests that were already under way
                tensorferry.save(uri, version(2), overwrite=True)
            finally:
                wake.set()
        assert stale.exception() is None or "Another process wrote" in str(stale.exception())
        assert_only(gcs, f"c{moment}", 2, tmp_path)
    assert moment > 15


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_8_racing_writers_one_wins(gcs, proxy, overwrite, tmp_path):
    if overwrite:
        tensorferry.save(gcs / "c", version(9))
    line = threading.Barrier(8, timeout=60)

    def intercept(request):
        if request.kind == "compose" and request.name == "c/tensorferry.json":
            line.wait()

    proxy.intercept = intercept
    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(tensorferry.save, gcs / "c", version(n), overwrite=overwrite) for n in range(8)]
    [winner] = [number for number, writer in enumerate(writers) if not writer.exception()]
    assert sum("Another process wrote" in str(writer.exception()) for writer in writers) == 7
    assert_only(gcs, "c", winner, tmp_path)


def test_a_write_of_another_shape_that_commits_first_wins(gcs, proxy, llama):
    def overtake(request, is_first):
        if is_first:
            tensorferry.convert(llama, gcs / "out", to="tunix")

    proxy.intercept = at_write(1, overtake)
    with pytest.raises(StorageError, match="Another process wrote"):
        tensorferry.convert(llama, gcs / "out", to="huggingface")
    assert all(name.startswith("0/") for name in gcs.names("out")) and tensorferry.verify(gcs / "out")["ok"]


@pytest.mark.parametrize("same_source", [True, False])
def test_a_retried_convert_keeps_the_finished_files_of_the_same_source(gcs, proxy, same_source, tmp_path):
    source, finished = write_safetensors(tmp_path / "source", version(0)), threading.Semaphore(0)

    def intercept(request):
        if ".finished/" in request.name:
            finished.release()
        elif request.name.endswith("00003-of-00003.safetensors"):
            assert finished.acquire(timeout=30) and finished.acquire(timeout=30)
            proxy.intercept = lambda request: 403
            return 403

    proxy.intercept = intercept
    with pytest.raises(RequestError):
        tensorferry.convert(source, gcs / "out", max_file_size=300)
    if not same_source:
        write_safetensors(source, version(1))
    proxy.intercept = lambda request: None
    proxy.requests.clear()
    tensorferry.convert(source, gcs / "out", max_file_size=300)
    sent = [each.name for each in proxy.requests if each.kind == "upload" and each.name.endswith(".safetensors")]
    assert len(sent) == (1 if same_source else 3)
    assert_only(gcs, "out", 0 if same_source else 1, tmp_path)


def test_a_convert_that_fails_leaves_nothing(gcs, tmp_path):
    tensorferry.save(tmp_path / "c", version(0))
    [data] = (tmp_path / "c").glob("*.safetensors")
    data.write_bytes(data.read_bytes()[:-1] + b"\xff")
    with pytest.raises(CorruptCheckpointError):
        tensorferry.convert(tmp_path / "c", gcs / "out", max_file_size=300)
    assert gcs.names() == []


def convert_in_small_parts(endpoint, source, destination, overwrite):
    from tensorferry.serializer import grouping, manifest, schedule, uploads
    from tensorferry.storage.gcs import client, faults

    os.environ["STORAGE_EMULATOR_HOST"] = endpoint
    faults.FIRST_WAIT_SECONDS, client.STALL_SECONDS = 0.005, 0.5
    grouping.IO_BYTES = schedule.IO_BYTES = manifest.BLOCK_BYTES = uploads.MIN_PART_BYTES = 2048
    tensorferry.convert(source, destination, max_file_size=7000, overwrite=overwrite)


@pytest.mark.parametrize("seed", range(CAMPAIGN_RUNS))
def test_campaign_of_faults_and_kills(gcs, proxy, seed, tmp_path):
    """A tenth of the requests fail, and the process is killed at a random one, up to three times."""
    import orbax.checkpoint as ocp

    dice, size, earlier = random.Random(seed), 1500, 0 if seed % 2 else None
    ocp.PyTreeCheckpointer().save(tmp_path / "source", version(1, size))
    source = gcs.upload(tmp_path / "source", "source")
    if earlier is not None:
        tensorferry.save(gcs / "out", version(earlier, size))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorferry.stages.convert", "tensorferry.storage.gcs.client", "pytest"])

    def run(kill_at):
        arguments, counter = (proxy.url, source, gcs / "out", earlier is not None), itertools.count()
        process = context.Process(target=convert_in_small_parts, args=arguments)

        def intercept(request):
            if next(counter) == kill_at:
                process.kill()
            return dice.choice(FAULTS) if dice.random() < 0.1 else None

        proxy.intercept = intercept
        process.start()
        process.join()
        proxy.intercept = lambda request: None
        return process.exitcode

    assert run(dice.randrange(45)) == -9
    for _ in range(dice.randrange(3)):
        assert loaded(gcs / "out", size) in (earlier, 1)
        assert run(dice.randrange(70)) in (0, -9)
    assert loaded(gcs / "out", size) in (earlier, 1)
    assert run(None) == 0
    assert_only(gcs, "out", 1, tmp_path, size)
