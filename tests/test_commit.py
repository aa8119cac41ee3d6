"""All or nothing: occupied destinations, syncing and locks. tests/campaigns/ has kills, races and other faults."""

import errno
import os

import numpy as np
import orbax.checkpoint as ocp
import pytest

import tensorferry
from tensorferry import DestinationError, StorageError
from tensorferry.storage import commit
from tests.support import read_orbax, read_safetensors, snapshot, write_safetensors


def tree(value):
    return {"a": np.full(3, value), "b": np.full(400_000, value)}


def value_in(folder):
    """The one value that every reader finds in every tensor."""
    trees = [tensorferry.load(folder), read_safetensors(folder), read_orbax(folder)]
    [value] = {value for each in trees for name in "ab" for value in np.unique(each[name])}
    return value


@pytest.mark.parametrize("step", [None, 3])
def test_replacing_needs_overwrite_and_leaves_nothing_stale(tmp_path, step):
    folder = tmp_path / "c"
    tensorferry.save(folder, tree(1) | {"text": "old"}, step=step)
    before = snapshot(tmp_path)
    with pytest.raises(DestinationError, match=r"already exists.*overwrite"):
        tensorferry.save(folder, tree(2), step=step)
    assert snapshot(tmp_path) == before
    result = tensorferry.save(folder, tree(2), step=step, overwrite=True)
    assert value_in(tmp_path / result["uri"]) == 2
    assert not [path for path in tmp_path.rglob("*") if path.name.startswith(".") or path.name == "_strings.json"]


@pytest.mark.parametrize("ocdbt", [True, False])
def test_overwrite_replaces_an_orbax_checkpoint(tmp_path, ocdbt):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt)).save(tmp_path / "c", tree(1))
    tensorferry.save(tmp_path / "c", tree(2), overwrite=True)
    assert value_in(tmp_path / "c") == 2


def other_files(folder):
    folder.mkdir()
    (folder / "thesis.tex").write_text("mine")


def only_a_config(folder):
    folder.mkdir()
    (folder / "config.json").write_text("{}")


def checkpoint_and_notes(folder):
    tensorferry.save(folder, tree(1))
    (folder / "notes.txt").write_text("mine")


def checkpoint_and_data_folder(folder):
    tensorferry.save(folder / "copy", tree(1))


def several_steps(folder):
    for step in (1, 2):
        tensorferry.save(folder, tree(step), step=step)


def one_step(folder):
    tensorferry.save(folder, tree(1), step=1)


def model_and_code(folder):
    write_safetensors(folder, tree(1), {})
    (folder / "modeling_mine.py").write_text("mine")


def a_file(path):
    path.write_text("mine")


@pytest.mark.parametrize(
    "fill",
    [
        other_files,
        only_a_config,
        checkpoint_and_notes,
        checkpoint_and_data_folder,
        several_steps,
        one_step,
        model_and_code,
        a_file,
    ],
)
def test_overwrite_never_removes_anything_but_one_checkpoint(tmp_path, fill):
    fill(tmp_path / "c")
    before = snapshot(tmp_path)
    with pytest.raises(DestinationError, match="already exists"):
        tensorferry.save(tmp_path / "c", tree(3), overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_checkpoint_cannot_become_a_root(tmp_path):
    tensorferry.save(tmp_path / "c", tree(1))
    with pytest.raises(DestinationError, match="cannot hold steps"):
        tensorferry.save(tmp_path / "c", tree(2), step=1)


def test_an_empty_folder_and_a_link_are_fine(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    for value in (1, 2):
        tensorferry.save(tmp_path / "link", tree(value), overwrite=True)
    assert (tmp_path / "link").is_symlink() and value_in(tmp_path / "real") == 2


def test_everything_is_synced_before_it_is_published_and_the_parent_after(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append((os.fstat(fd).st_ino, (tmp_path / "c").exists())), fsync(fd))
    )
    tensorferry.save(tmp_path / "c", tree(1))
    assert {(path.stat().st_ino, False) for path in (tmp_path / "c", *(tmp_path / "c").rglob("*"))} <= set(synced)
    assert synced[-1] == (tmp_path.stat().st_ino, True)


@pytest.mark.parametrize("call", ["pwritev", "fsync"])
def test_a_full_disk_keeps_the_old_checkpoint(tmp_path, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tensorferry.save(tmp_path / "c", tree(1))
    before = snapshot(tmp_path)
    monkeypatch.setattr(os, call, full)
    with pytest.raises(StorageError, match="No space left"):
        tensorferry.save(tmp_path / "c", tree(2), overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_failed_background_flush_fails_the_save(tmp_path, monkeypatch):
    """The kernel reports a lost write to one fsync only, so the final one would succeed."""
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fails_once(descriptor):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", fails_once)
    with pytest.raises(StorageError, match="Input/output error"):
        tensorferry.save(tmp_path / "c", {"w": np.zeros(40 << 20, np.uint8)})
    assert not os.listdir(tmp_path)


def test_a_second_writer_is_turned_away(tmp_path):
    with commit.transaction(tmp_path / "c"), pytest.raises(StorageError, match="Another process is writing"):
        tensorferry.save(tmp_path / "c", tree(1))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("moment", ["first", "last"])
def test_without_locks_an_overtaken_writer_fails_and_the_other_is_whole(tmp_path, monkeypatch, moment):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    def overtake(done_bytes, total_bytes):
        if done_bytes == (0 if moment == "first" else total_bytes):
            tensorferry.save(tmp_path / "c", tree(2))

    tensorferry.save(tmp_path / "source", tree(1))
    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(StorageError):
        tensorferry.convert(tmp_path / "source", tmp_path / "c", progress=overtake)
    assert value_in(tmp_path / "c") == 2
