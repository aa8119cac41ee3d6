"""Reading and writing gs:// paths, judged by the stock client, Orbax, safetensors and transformers."""

import json
import os
import threading
from contextlib import suppress

import google_crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorferry
from tensorferry import CorruptCheckpointError, DestinationError, RequestError, SourceNotFoundError, StorageError
from tensorferry.storage.gcs.objects import Object, joined_crc32c
from tests.support import assert_same_tensors, flatten, logits, read_orbax, read_safetensors, run_python
from tests.test_memory import PEAK

pytest_plugins = ["tests.gcs.fixtures"]


def weights(seed=0, size=300):
    random = np.random.default_rng(seed)
    return {"w": random.random((size, 7), np.float32), "b": random.integers(99, size=5, dtype=np.int8), "e": np.ones(0)}


def digests(path, **options):
    return {name: each["sha256"] for name, each in tensorferry.inspect(path, sha256=True, **options)["tensors"].items()}


@given(st.lists(st.binary(max_size=300), max_size=5))
def test_joined_checksums_are_the_checksum_of_the_joined_bytes(pieces):
    objects = [Object("", 0, len(piece), google_crc32c.value(piece)) for piece in pieces]
    assert joined_crc32c(objects) == google_crc32c.value(b"".join(pieces))


def test_a_saved_step_opens_in_orbax_and_safetensors(gcs, tmp_path):
    import orbax.checkpoint as ocp

    tree = weights()
    del tree["e"]  # Orbax has no empty arrays
    result = tensorferry.save(gcs / "run", tree, step=7, metadata={"a": 1})
    assert (result["uri"], result["step"]) == (gcs / "run/7/default", 7)
    assert not [name for name in gcs.names() if ".tensorferry" in name]
    folder = gcs.download("run", tmp_path / "run")
    assert_same_tensors(read_safetensors(folder / "7/default"), tree)
    assert_same_tensors(read_orbax(folder / "7/default"), tree)
    assert ocp.CheckpointManager(folder).latest_step() == 7 and (folder / "7/commit_success.txt").exists()
    assert_same_tensors(tensorferry.load(gcs / "run"), tree)
    assert tensorferry.verify(gcs / "run")["ok"] and tensorferry.diff(gcs / "run", folder)["same"]


@pytest.mark.parametrize("tree", [{}, {"e": np.ones(0)}, {"s": "text", "n": 3}], ids=["nothing", "empty", "scalars"])
def test_trees_with_little_or_no_data(gcs, tree):
    tensorferry.save(gcs / "c", tree)
    np.testing.assert_equal(tensorferry.load(gcs / "c"), tree)


def test_a_file_of_more_than_32_parts_is_joined_in_rounds(gcs, proxy, small_io, monkeypatch, tmp_path):
    from tensorferry.serializer import uploads
    from tensorferry.storage.gcs import file

    monkeypatch.setattr(uploads, "MIN_PART_BYTES", 400)
    monkeypatch.setattr(file, "RANGE_BYTES", 100)
    monkeypatch.setattr(file, "BLOCK_BYTES", 128)
    tree = weights(size=1000)
    tensorferry.save(gcs / "c", tree)
    assert sum(".parts/" in each.name for each in proxy.requests if each.kind == "compose") > 1
    assert not [each for each in proxy.requests if each.kind in ("delete", "batch") and ".journal" not in each.name]
    assert_same_tensors(read_safetensors(gcs.download("c", tmp_path)), tree)
    assert_same_tensors(tensorferry.load(gcs / "c"), tree)


def test_a_range_larger_than_a_part_goes_over_several_connections(gcs, proxy, monkeypatch, tmp_path):
    monkeypatch.setattr("tensorferry.serializer.uploads.MIN_PART_BYTES", 1000)
    monkeypatch.setattr("tensorferry.serializer.uploads.IO_BYTES", 1000)
    tensorferry.save(gcs / "c", weights())
    assert sum(".parts/" in each.name for each in proxy.requests) > 8
    assert_same_tensors(read_safetensors(gcs.download("c", tmp_path)), weights())


def test_the_emulator_variable_alone_is_enough(gcs, emulator_url, tmp_path):
    """No proxy, so no deleting compose either. A look for credentials would fail on the file that is named."""
    code = """
        import sys, numpy as np, tensorferry
        tensorferry.save(sys.argv[1], {"w": np.arange(5_000_000)})
        assert (tensorferry.load(sys.argv[1])["w"] == np.arange(5_000_000)).all()
    """
    host = {"STORAGE_EMULATOR_HOST": emulator_url.removeprefix("http://"), "GOOGLE_APPLICATION_CREDENTIALS": "absent"}
    run_python(code, gcs / "c", env=os.environ | host)
    assert not [name for name in gcs.names() if ".tensorferry" in name]


def test_local_work_imports_nothing_of_googles_cloud(tmp_path, llama):
    code = """
        import sys, tensorferry
        tensorferry.convert(sys.argv[1], sys.argv[2], to="maxtext")
        print([name for name in sys.modules if name.startswith(("google.cloud.", "google.auth", "google.api_core"))])
    """
    assert run_python(code, llama, tmp_path / "out").strip() == "[]"


def test_every_stock_format_is_read_or_refused_as_it_is_locally(gcs, fixtures):
    def outcome(path):
        try:
            return digests(path)
        except tensorferry.TensorferryError as error:
            return type(error)

    folders = [path for path in sorted((fixtures / "formats").iterdir()) if path.is_dir()]
    expected = {folder.name: outcome(folder) for folder in folders}
    assert {folder.name: outcome(gcs.upload(folder, folder.name)) for folder in folders} == expected
    assert sum(isinstance(each, dict) for each in expected.values()) > 10


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_long_compressed_chunk_is_fetched_in_ranges(gcs, proxy, tmp_path, monkeypatch, use_ocdbt):
    import orbax.checkpoint as ocp

    monkeypatch.setattr("tensorferry.storage.gcs.file.RANGE_BYTES", 100_000)
    tree = {name: weights(seed, 100_000)["w"] for seed, name in enumerate("ab")}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)).save(tmp_path / "c", tree)
    assert_same_tensors(tensorferry.load(gcs.upload(tmp_path / "c", "c")), tree)
    assert proxy.count("read") > 40


def test_far_more_requests_than_cores_are_under_way_at_once(gcs, proxy, small_io, monkeypatch):
    monkeypatch.setattr("tensorferry.serializer.uploads.MIN_PART_BYTES", 256)
    monkeypatch.setattr("tensorferry.storage.gcs.file.BLOCK_BYTES", 8)
    tree, lines, met = {"w": np.arange(2048)}, {kind: threading.Barrier(24) for kind in ("upload", "read")}, set()

    def intercept(request):
        is_data = ".parts/" in request.name or "bytes=0-" not in request.headers.get("Range", "bytes=0-")
        if is_data and request.kind in lines and ".safetensors" in request.name:
            with suppress(threading.BrokenBarrierError):
                lines[request.kind].wait(20)
                met.add(request.kind)
                lines[request.kind].abort()

    proxy.intercept = intercept
    tensorferry.save(gcs / "c", tree)
    assert_same_tensors(tensorferry.load(gcs / "c"), tree)
    assert met == lines.keys()


def test_maxtext_to_huggingface_with_every_path_in_the_bucket(gcs, models, tmp_path):
    source, base = (gcs.upload(models / "llama3.1" / name, name) for name in ("maxtext-scanned", "hf"))
    request = {"to": "huggingface", "base": base, "max_file_size": "20kB"}
    assert not tensorferry.convert(source, gcs / "out", **request)["skipped"]
    np.testing.assert_allclose(logits(gcs.download("out", tmp_path / "out")), logits(models / "llama3.1/hf"), atol=1e-4)
    before = gcs.generations()
    assert tensorferry.convert(source, gcs / "out", **request)["skipped"]
    assert gcs.generations() == before


def test_overwriting_with_another_shape_leaves_nothing_of_the_old(gcs, llama, tmp_path):
    for number, to in enumerate(["huggingface", "maxtext", "tunix", "huggingface"]):
        tensorferry.convert(llama, gcs / "out", to=to, overwrite=True)
        tensorferry.convert(llama, expected := tmp_path / f"local{number}", to=to)
        assert len(gcs.names("out")) == sum(path.is_file() for path in expected.rglob("*"))
        assert digests(gcs / "out") == digests(expected)


def test_a_dry_run_writes_nothing(gcs, llama):
    plan = tensorferry.convert(llama, gcs / "out", to="maxtext", memory="1GB", dry_run=True)["plan"]
    assert plan["obstacle"] is None and plan["peak_memory_bytes"] > 1e9 and gcs.names() == []


def test_items_are_added_and_replaced_one_at_a_time(gcs):
    tensorferry.save(gcs / "run", weights(0), step=1, item="params")
    tensorferry.save(gcs / "run", weights(1), step=1, item="opt")
    with pytest.raises(DestinationError, match="Use overwrite"):
        tensorferry.save(gcs / "run", weights(2), step=1, item="opt")
    tensorferry.save(gcs / "run", weights(2), step=1, item="opt", overwrite=True)
    for item, seed in (("params", 0), ("opt", 2)):
        assert_same_tensors(flatten(tensorferry.load(gcs / "run", item=item)), weights(seed))
    assert json.loads(gcs.get("run/1/_CHECKPOINT_METADATA"))["item_handlers"].keys() == {"params", "opt"}


def test_a_folder_is_not_a_bare_prefix(gcs):
    tensorferry.save(gcs / "run/10", weights(0))
    gcs.put("run/1.txt", b"notes")
    with pytest.raises(SourceNotFoundError, match="does not exist"):
        tensorferry.inspect(gcs / "run/1")
    before = gcs.generations()
    for seed in (1, 2):
        tensorferry.save(gcs / "run/1", weights(seed), overwrite=True)
    assert before.items() <= gcs.generations().items()


def test_overwrite_spares_a_folder_of_other_things_and_the_source(gcs):
    tensorferry.save(gcs / "c", weights())
    gcs.put("c/thesis.tex", b"draft")
    before = gcs.generations()
    with pytest.raises(DestinationError, match=r"thesis\.tex"):
        tensorferry.save(gcs / "c", weights(1), overwrite=True)
    with pytest.raises(DestinationError, match="is a file"):
        tensorferry.save(gcs / "c/thesis.tex", weights(1), overwrite=True)
    with pytest.raises(DestinationError, match="overlaps the source"):
        tensorferry.convert(gcs / "c", gcs / "c/inner", overwrite=True)
    assert gcs.generations() == before


def test_paths_as_people_type_them(gcs):
    for placeholder in ("a b/", "a b/é#?%20/", "a b/é#?%20/_$folder$"):
        gcs.put(placeholder)
    uri = gcs / "a b/é#?%20"
    assert tensorferry.save(f" {uri}/ ", weights())["uri"] == uri
    for typed in (uri.replace("gs://", "GS://"), uri.replace("gs://", "gs:/"), uri.replace("b/é", "b//./é")):
        assert tensorferry.inspect(typed)["uri"] == uri
    for bad in ("gs://", "gs://a bucket/c"):
        with pytest.raises(RequestError, match="gs://bucket/path"):
            tensorferry.inspect(bad)


def test_the_top_of_a_bucket_is_a_folder_too(gcs, emulator_url):
    tensorferry.save(gcs / "", weights())
    assert_same_tensors(flatten(tensorferry.load(gcs / "")), weights())


def test_the_latest_step_is_the_last_with_a_marker(gcs):
    for step in (9, 10, 11):
        tensorferry.save(gcs / "run", weights(step), step=step)
    gcs.delete("run/11/commit_success.txt")
    before = gcs.generations()
    assert tensorferry.inspect(gcs / "run")["step"] == 10
    with pytest.raises(SourceNotFoundError, match="no finished step 11"):
        tensorferry.inspect(gcs / "run", step=11)
    assert tensorferry.inspect(gcs / "run/11")["step"] == 11  # as after a copy from a disk, where Orbax needs no marker
    assert gcs.generations() == before


def test_the_latest_of_1000_steps_takes_few_requests(gcs, proxy):
    for step in range(999):
        gcs.put(f"run/{step}/commit_success.txt")
    tensorferry.save(gcs / "run", weights(), step=999)
    proxy.requests.clear()
    assert tensorferry.inspect(gcs / "run")["step"] == 999
    assert proxy.count() < 10


def test_20000_small_tensors_take_few_requests(gcs, proxy):
    tree = {f"t{number}": np.full(1024, number, np.float32) for number in range(20_000)}
    tensorferry.save(gcs / "c", tree)
    assert proxy.count() < 50
    proxy.requests.clear()
    assert_same_tensors(tensorferry.load(gcs / "c"), tree)
    assert proxy.count() < 50


def test_listings_are_paged(gcs, proxy):
    proxy.service.page_size = 2
    for seed in (0, 1):
        tensorferry.save(gcs / "run", weights(seed), step=3, overwrite=True)
    assert_same_tensors(flatten(tensorferry.load(gcs / "run")), weights(1))
    assert sum(name.endswith(".safetensors") for name in gcs.names()) == 1


@pytest.mark.parametrize("change", ["delete", "replace"])
def test_a_source_that_changes_in_mid_read_is_a_clear_error(gcs, proxy, change, tmp_path):
    tensorferry.save(gcs / "c", weights(size=100_000))
    [name] = [name for name in gcs.names() if name.endswith(".safetensors")]
    data, reads = gcs.get(name), []

    def intercept(request):
        if request.kind == "read" and request.name == name and (reads.append(request) or len(reads) == 2):
            gcs.delete(name) if change == "delete" else gcs.put(name, data)

    proxy.intercept = intercept
    with pytest.raises(StorageError, match=f"{name} was deleted or replaced while it was being read"):
        tensorferry.convert(gcs / "c", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damage_at_rest_is_found(gcs):
    tensorferry.save(gcs / "c", weights())
    [name] = [name for name in gcs.names() if name.endswith(".safetensors")]
    data = gcs.get(name)
    for damaged, message in ((data[:-1] + b"\xff", "does not match its checksum"), (data[:-100], "truncated")):
        gcs.put(name, damaged)
        with pytest.raises(CorruptCheckpointError, match=message):
            tensorferry.load(gcs / "c")


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="peak memory is read from Linux's /proc")
def test_the_memory_budget_holds_from_bucket_to_bucket(gcs, proxy, tmp_path):
    """On a slow network, where every thread has time to fill its buffers."""
    import orbax.checkpoint as ocp

    random = np.random.default_rng(0)
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {f"w{n}": random.random(2_500_000, np.float32) for n in range(32)})
    source, proxy.latency_seconds = gcs.upload(tmp_path / "c", "c"), 0.03
    code = """
        import tensorferry
        tensorferry.convert(sys.argv[1], sys.argv[2], memory="100MB")
        print(peak_bytes())
    """
    assert int(run_python(PEAK + code, source, gcs / "out")) < 350e6
    assert tensorferry.diff(tmp_path / "c", gcs / "out")["same"]
