"""GCSCheckpointHook, the engine's functions under it, and whose identity each request bears."""

import json
import logging
import shutil
import traceback
from datetime import UTC, datetime

import numpy as np
import pytest

import tensorferry
from tensorferry import CorruptCheckpointError, DestinationError, RequestError, SourceNotFoundError
from tests.support import assert_same_tensors, read_orbax, snapshot

pytest_plugins = ["tests.gcs.fixtures"]

TREE = {"w": np.arange(2000, dtype=np.float32)}


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """Makes a hook on a connection with the given extras."""
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))
    from tensorferry.hooks import GCSCheckpointHook

    def make(chain=None, **extra):
        monkeypatch.setenv("AIRFLOW_CONN_GCP", json.dumps({"conn_type": "google_cloud_platform", "extra": extra}))
        return GCSCheckpointHook("gcp", chain)

    return make


@pytest.fixture
def hook(connect):
    return connect()


@pytest.fixture
def orbax_run(tmp_path):
    """Two steps of two items, as an Orbax that writes no markers leaves them on a disk."""
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (1, 2):
            items = {"params": ocp.args.StandardSave(TREE), "notes": ocp.args.JsonSave({"step": step})}
            manager.save(step, args=ocp.args.Composite(**items))
    for marker in (tmp_path / "run").rglob("commit_success.txt"):
        marker.unlink()
    return tmp_path / "run"


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    return str(tmp_path / "root") if request.param == "disk" else request.getfixturevalue("gcs") / "root"


def test_steps_are_listed_with_whether_and_when_they_finished(hook, root):
    from tensorferry.storage import paths

    assert hook.list_steps(root) == [] and hook.latest_step(root) is None
    before = datetime.now(UTC)
    for step in (10, 9):
        tensorferry.save(root, TREE, step=step)
    for name in ("11/_CHECKPOINT_METADATA", "12.orbax-checkpoint-tmp/x", "logs/x", "latest.json"):
        paths.replace_file(paths.source_path(f"{root}/{name}"), b'{"commit_timestamp_nsecs": null}')
    steps = hook.list_steps(root)
    assert [(each.step, each.is_finished) for each in steps] == [(9, True), (10, True), (11, False)]
    assert before < steps[1].finished_at < steps[0].finished_at < datetime.now(UTC)
    assert hook.latest_step(root) == steps[1] and steps[1].uri == f"{root}/10"
    assert hook.inspect(root)["step"] == 10


def test_only_one_checkpoint_is_deleted_at_a_time(hook, root):
    from tensorferry.storage import paths

    for step in (1, 10, 11):
        tensorferry.save(root, TREE, step=step)
    paths.replace_file(notes := paths.source_path(f"{root}/notes/draft.txt"), b"mine")
    for path, message in ((root, "holds steps"), (f"{root}/notes", "draft.txt"), (str(notes), "not a checkpoint")):
        with pytest.raises(tensorferry.TensorferryError, match=message):
            hook.delete(path)
    assert [hook.delete(root, step=1), hook.delete(root, step=1), hook.delete(f"{root}/11/")] == [True, False, True]
    assert {name.partition("/")[0] for name in paths.files_under(paths.source_path(root))} == {"10", "notes"}
    assert tensorferry.verify(root)["ok"]


def test_a_deletion_takes_the_marker_first_and_can_be_run_again(hook, gcs, proxy):
    for step in (1, 2):
        tensorferry.save(gcs / "run", TREE, step=step)
    for allowed in range(1, 20):
        proxy.requests.clear()
        proxy.intercept = lambda r, allowed=allowed: (
            403 if r.kind == "delete" and proxy.count("delete") > allowed else None
        )
        try:
            hook.delete(gcs / "run/2")
            break
        except RequestError:
            assert "commit_success.txt" not in gcs.names("run/2") and tensorferry.inspect(gcs / "run")["step"] == 1
    assert allowed > 2 and gcs.names("run/2") == []


def test_a_copy_into_a_bucket_gains_markers_which_come_last(hook, gcs, proxy, orbax_run, tmp_path):
    result = hook.copy(orbax_run, gcs / "run/2")
    assert (result["step"], result["skipped"]) == (2, False)
    published = [each.name for each in proxy.requests if each.kind == "compose"]
    assert published[-2:] == ["run/2/params/commit_success.txt", "run/2/commit_success.txt"]
    copy = gcs.download("run/2", tmp_path / "copy")
    assert snapshot(orbax_run / "2").items() <= snapshot(copy).items()
    assert_same_tensors(read_orbax(copy / "params"), TREE)
    assert hook.latest_step(gcs / "run").step == 2 and hook.copy(orbax_run, gcs / "run/2")["skipped"]
    with pytest.raises(DestinationError, match="already exists"):
        hook.copy(orbax_run, gcs / "run/2", step=1)


def test_a_run_that_was_uploaded_without_markers_can_be_read_but_is_not_finished(hook, gcs, orbax_run):
    uri, before = gcs.upload(orbax_run, "run"), gcs.generations()
    assert tensorferry.inspect(uri)["step"] == 2 and hook.latest_step(uri) is None
    assert gcs.generations() == before


def test_a_copy_between_buckets_follows_the_token_and_reads_no_data(hook, gcs, proxy, tmp_path):
    tensorferry.save(gcs / "a", {"w": np.arange(200_000)}, step=1)
    tensorferry.save(gcs / "b/1", TREE)
    proxy.service.rewrite_calls = 3
    proxy.requests.clear()
    result = hook.copy(gcs / "a", gcs / "b/1", overwrite=True)
    assert proxy.count("rewrite") == 3 * result["files"]
    hook.copy(gcs / "b", tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(gcs.download("a/1", tmp_path / "a"))
    assert gcs.names("a/1") == gcs.names("b/1")


def test_large_and_empty_files_are_copied_both_ways(hook, gcs, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorferry.stages.copy.MAX_PART_BYTES", 20_000)
    (llama / "LICENSE").write_bytes(b"")
    hook.copy(llama, gcs / "m")
    hook.copy(gcs / "m", tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(llama)
    gcs.delete("m/LICENSE")
    assert hook.delete(gcs / "m") and gcs.names() == []


def test_what_is_incomplete_is_not_copied(hook, gcs, orbax_run, tmp_path):
    shutil.rmtree(orbax_run / "2/params/ocdbt.process_0")
    with pytest.raises(CorruptCheckpointError, match="missing"):
        hook.copy(orbax_run, gcs / "c")
    with pytest.raises(SourceNotFoundError):
        hook.copy(orbax_run / "2/notes", gcs / "c")
    assert gcs.names() == []


def test_links_out_of_a_checkpoint_are_neither_followed_nor_dropped(hook, gcs, orbax_run, tmp_path):
    (tmp_path / "secret").write_text("mine")
    (orbax_run / "1/notes/link").symlink_to(tmp_path / "secret")
    with pytest.raises(RequestError, match="link to a file outside"):
        hook.copy(orbax_run / "1", gcs / "c")
    (orbax_run / "2/params").rename(tmp_path / "moved")
    (orbax_run / "2/params").symlink_to(tmp_path / "moved")
    with pytest.raises(SourceNotFoundError, match="params"):
        hook.copy(orbax_run / "2", gcs / "c")
    assert gcs.names() == []


def test_what_a_killed_writer_left_can_be_deleted(hook, gcs, proxy):
    proxy.intercept = lambda request: 403 if proxy.count("upload") > 2 else None
    with pytest.raises(RequestError):
        tensorferry.save(gcs / "c", TREE)
    proxy.intercept = lambda request: None
    assert gcs.names() and hook.delete(gcs / "c") and gcs.names() == []


def test_an_anonymous_caller_is_told_so(connect, gcs, accounts):
    with pytest.raises(RequestError, match="not open to anonymous callers"):
        connect(is_anonymous=True).inspect(gcs / "c")


@pytest.mark.parametrize("way", ["keyfile_dict", "key_path", "chain", "chain from the machine"])
def test_every_request_bears_the_connections_identity(connect, gcs, proxy, accounts, orbax_run, tmp_path, way):
    source, key = gcs.upload(orbax_run, "run"), json.dumps(accounts.key("key@test"))
    (tmp_path / "key.json").write_text(key)
    extra, chain = {
        "keyfile_dict": ({"keyfile_dict": key}, ["key@test"]),
        "key_path": ({"key_path": str(tmp_path / "key.json")}, ["key@test"]),
        "chain": ({"keyfile_dict": key, "impersonation_chain": "a@test, b@test"}, ["key@test", "a@test", "b@test"]),
        "chain from the machine": ({"impersonation_chain": "b@test"}, ["machine@test", "b@test"]),
    }[way]
    with connect(**extra).acting():
        tensorferry.convert(source, gcs / "out")
        assert_same_tensors(tensorferry.load(gcs / "out"), TREE)
    assert {each.caller for each in proxy.requests} == {chain[-1]}
    assert accounts.chains == [chain] * (len(chain) > 1)


@pytest.mark.parametrize("chain", [None, "b@test"])
def test_a_token_that_expires_in_mid_run_is_renewed(connect, gcs, proxy, accounts, chain):
    proxy.intercept = lambda request: accounts.valid.difference_update(
        [token for token, email in list(accounts.issued.items()) if email == (chain or "key@test")]
        if proxy.count() == 5
        else []
    )
    with connect(chain, keyfile_dict=accounts.key("key@test")).acting():
        tensorferry.save(gcs / "c", TREE)
        assert_same_tensors(tensorferry.load(gcs / "c"), TREE)
    assert 401 in [each.status for each in proxy.requests]


@pytest.mark.parametrize("chain", [None, "b@test"])
def test_a_token_service_that_stumbles_is_asked_again(connect, gcs, accounts, chain):
    accounts.intercept = lambda request: 503 if accounts.count() == 1 + bool(chain) else None
    assert connect(chain, keyfile_dict=accounts.key("key@test")).list_steps(gcs / "run") == []


@pytest.mark.parametrize(
    ("refused", "message"), [("key@test", "invalid_grant"), ("b@test", "TokenCreator"), (None, "b@test must have")]
)
def test_a_refused_identity_fails_with_no_fallback_and_no_secret(
    connect, gcs, proxy, accounts, caplog, refused, message
):
    caplog.set_level(logging.DEBUG)
    accounts.refused, key = {refused}, accounts.key("key@test")
    proxy.intercept = lambda request: 403
    with pytest.raises(RequestError, match=message) as caught:
        connect("b@test", keyfile_dict=key).inspect(gcs / "c")
    assert "machine@test" not in accounts.issued.values() and proxy.count() == (refused is None)
    shown = caplog.text + "".join(traceback.format_exception(caught.value))
    assert not any(secret in shown for secret in (key["private_key"].splitlines()[3], "ya29."))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"key_path": "/absent.json"}, "names the key file /absent.json"),
        ({"keyfile_dict": '{"private_key": "s3cret"'}, "not a JSON object"),
        ({"keyfile_dict": {"type": "service_account", "private_key": "s3cret"}}, "not a service account's key"),
        ({"key_secret_name": "key"}, "key_secret_name, which is not supported"),
    ],
)
def test_a_bad_connection_is_never_taken_for_the_default_credentials(connect, gcs, proxy, extra, message):
    with pytest.raises(RequestError, match=message) as caught:
        connect(**extra).list_steps(gcs / "run")
    assert "s3cret" not in str(caught.value) and proxy.count() == 0
